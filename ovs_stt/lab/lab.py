"""The lab: hosts, the links between them, and their removal."""

import os
import secrets
import signal
import string
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar, Self, TypeVar

from ovs_stt.errors import SttError
from ovs_stt.lab.host import Host
from ovs_stt.lab.janitor import Janitor
from ovs_stt.lab.middle import Middle
from ovs_stt.lab.namespace import Namespace, add_veth
from ovs_stt.lab.process import CommandError, run_command
from ovs_stt.lab.profiles import find_profile
from ovs_stt.lab.tools import find_tool, require_tools
from ovs_stt.lab.waiting import wait_until

T = TypeVar("T")

MAX_HOSTS = 254
# Not $TMPDIR: the path of a Unix socket must fit in 108 bytes.
_SCRATCH_FOLDER = Path("/tmp")


class Lab:
    """Hosts on one underlay, 192.0.2.0/24 and 2001:db8::/64. Use it in a `with` statement.

    Two hosts share a veth. More, or `middle=True`, meet at a bridge in a namespace of its own.
    `nics` lends the hosts existing devices instead, one each, whose offloads stay as they are.
    """

    open_labs: ClassVar[list["Lab"]] = []

    def __init__(
        self,
        hosts: int = 2,
        profile: str = "tso",
        mtu: int = 1500,
        middle: bool = False,
        nics: Sequence[str] = (),
    ) -> None:
        if not 1 <= hosts <= MAX_HOSTS:
            raise SttError(f"a lab has 1 to {MAX_HOSTS} hosts, not {hosts}")
        if nics and (len(nics) != hosts or middle):
            raise SttError("a lab on existing NICs needs one for each host, and has no middle")
        find_profile(profile)
        self.profile = profile
        self.mtu = mtu
        self.directory = _SCRATCH_FOLDER / f"stt-lab-{secrets.token_hex(4)}"
        self.hosts: list[Host] = []
        self._host_count = hosts
        self._wants_middle = (middle or hosts != 2) and not nics
        self._nics = nics
        self._middle: Middle | None = None
        self._others: list[Namespace] = []
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        if os.geteuid():
            raise SttError("the lab makes network namespaces, which needs root; run it with sudo")
        require_tools("ip", "ethtool")
        try:
            self._prepare_removal()
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process in the lab and remove its namespaces and files."""
        self._undo.close()

    @property
    def middle(self) -> Middle:
        if self._middle is None:
            raise SttError("this lab's hosts are joined directly; make it with middle=True")
        return self._middle

    @property
    def namespaces(self) -> list[Namespace]:
        return [*self.hosts, *(tenant for host in self.hosts for tenant in host.tenants), *self._others]

    def each(self, action: Callable[[Host], T]) -> list[T]:
        """Do something on all hosts at once, and return the results in their order."""
        with ThreadPoolExecutor(len(self.hosts)) as pool:
            return list(pool.map(action, self.hosts))

    def add_namespace(self, name: str) -> Namespace:
        """An empty namespace that goes with the lab."""
        self._others.append(Namespace(name, self.directory))
        return self._others[-1]

    def connect(self, one: Namespace, one_device: str, other: Namespace, other_device: str) -> None:
        """Join two namespaces by a further veth, with both ends up."""
        add_veth(one, one_device, other, other_device, self.mtu)
        one.ip(f"link set dev {one_device} up")
        other.ip(f"link set dev {other_device} up")

    def lend(self, nic: str, host: Host, device: str) -> None:
        """Move a NIC of this machine into a host, under the name `device`, until the lab closes."""
        mtu = Path("/sys/class/net", nic, "mtu").read_text().strip()

        def take_back() -> None:
            # If this fails, the kernel returns the NIC when the namespace goes, under another name.
            with suppress(CommandError):
                host.ip(
                    f"link set dev {device} down mtu {mtu}",
                    f"link set dev {device} netns {os.getpid()} name {nic}",
                )

        run_command([find_tool("ip"), "link", "set", "dev", nic, "netns", host.netns, "name", device])
        self._undo.callback(take_back)

    def set_profile(self, name: str) -> None:
        """Change the offloads of the live underlay."""
        profile = find_profile(name)
        if self._middle:
            self._middle.set_profile(profile)
        for host in self.hosts:
            profile.apply(host, host.underlay)
        self.profile = name

    def set_mtu(self, mtu: int) -> None:
        for host in self.hosts:
            if self._middle:
                self._middle.ip(f"link set dev {self._middle.port(host)} mtu {mtu}")
            host.ip(f"link set dev {host.underlay} mtu {mtu}")
        self.mtu = mtu

    def _prepare_removal(self) -> None:
        self.directory.mkdir()
        self._undo.callback(Janitor(self.directory, os.getpid()).clean_up)
        Lab.open_labs.append(self)
        self._undo.callback(Lab.open_labs.remove, self)
        self._undo.callback(self._kill_processes)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, _close_labs_and_die)

    def _build(self) -> None:
        for index in range(self._host_count):
            name = string.ascii_lowercase[index] if index < len(string.ascii_lowercase) else f"h{index + 1}"
            self.hosts.append(Host(name, index + 1, self.directory))
        if self._nics:
            for host, nic in zip(self.hosts, self._nics, strict=True):
                self.lend(nic, host, host.underlay)
            self.set_mtu(self.mtu)
        else:
            self._lay_veths()
            self.set_profile(self.profile)
        for host in self.hosts:
            host.add_addresses(host.underlay, f"{host.address}/24", f"{host.address6}/64")
        if self._nics:
            wait_until(lambda: all(map(_has_link, self.hosts)), "the NICs' link")

    def _lay_veths(self) -> None:
        if self._wants_middle:
            self._middle = Middle(self.directory)
            self._others.append(self._middle)
            for host in self.hosts:
                self._middle.plug(host, self.mtu)
        else:
            first, second = self.hosts
            add_veth(first, first.underlay, second, second.underlay, self.mtu)

    def _kill_processes(self) -> None:
        for namespace in self.namespaces:
            namespace.kill_processes()


def _has_link(host: Host) -> bool:
    return "LOWER_UP" in host.ip_json(f"link show dev {host.underlay}")[0]["flags"]


def _close_labs_and_die(number: int, _frame: object) -> None:
    """Do what the signal would have done, but only once the labs are gone."""
    signal.signal(number, signal.SIG_DFL)
    try:
        for lab in Lab.open_labs[::-1]:
            lab.close()
    finally:
        signal.raise_signal(number)
