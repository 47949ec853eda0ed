"""Which switch may be which host. A dpid proves nothing, since any bridge can be given any."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Final, NamedTuple

from ..config import Address, Config, Host
from .problems import Kind, Problem

# A refused switch tries again at least every 8 s, unless its max_backoff says otherwise.
_REPORT_TIME: Final = 30.0
_MAX_REPORTED: Final = 5


class Origin(NamedTuple):
    """What a connection shows of its switch."""

    address: Address
    # In its certificate, in lower case.
    names: frozenset[str] = frozenset()


class Admission:
    """For one file. Any thread may use it."""

    def __init__(self, config: Config, is_local: Callable[[Address], bool]) -> None:
        """`is_local` says whether an address is one of the controller's machine."""
        self._config = config
        self._is_local = is_local
        self._by_address: dict[Address, list[Host]] = defaultdict(list)
        for host in config.hosts.values():
            for address in {host.address, *host.connects_from}:
                self._by_address[address].append(host)

    def admits(self, host: Host, origin: Origin) -> bool:
        addresses = (host.address, *host.connects_from)
        return origin.address in addresses or origin.address.is_loopback or host.name.lower() in origin.names

    def find_hosts(self, origin: Origin) -> list[Host]:
        """Returns the hosts that the origin alone points to."""
        hosts = self._config.hosts.values()
        # The address comes first, since hosts may share one host's certificate.
        found = self._by_address.get(origin.address, [])
        if origin.names and len(found) != 1:
            found = [host for host in found or hosts if host.name.lower() in origin.names] or found
        if not found and origin.address.is_loopback:
            found = [host for host in hosts if self._is_local(host.address)]
        return found


class Refusals:
    """The false claims of the last moments."""

    def __init__(self) -> None:
        self._times: dict[str, dict[Address, float]] = {}

    def add(self, host: Host, address: Address, now: float) -> None:
        times = self._times.setdefault(host.name, {})
        if address in times or len(times) < _MAX_REPORTED:
            times[address] = now

    def withdraw(self, address: Address) -> None:
        """A switch at this address has been taken as a host, so its mistake is mended."""
        for times in self._times.values():
            times.pop(address, None)

    def time_passed(self, now: float) -> None:
        self._times = {
            host: recent
            for host, times in self._times.items()
            if (recent := {address: then for address, then in times.items() if now - then < _REPORT_TIME})
        }

    def problems(self, host: Host) -> list[Problem]:
        return [
            Problem(
                Kind.SWITCH_REFUSED,
                f"a switch at {address} claims to be this host, and is refused; if it is this host's, add "
                f"`connects_from: {address}` to host {host.name} in the file, or correct its `address`",
            )
            for address in self._times.get(host.name, ())
        ]


def describe_unlisted(origin: Origin, hosts: list[Host]) -> Problem:
    """Says why a switch is no host. `hosts` are those that its origin points to."""
    if not hosts:
        remedy = (
            f"add `NAME: {{address: {origin.address}}}` under `hosts`, "
            f"or `connects_from: {origin.address}` to its host"
        )
    elif len(hosts) > 1:
        remedy = f"several hosts connect from {origin.address}, so give each its `dpid`"
    elif hosts[0].dpid is not None:
        remedy = f"if it is host {hosts[0].name}, correct or remove that host's `dpid`"
    else:
        remedy = f"the bridge of host {hosts[0].name} is the one with the STT port {hosts[0].stt_port}"
    cause = f"the file lists no host for this switch at {origin.address}, so it gets no flows"
    return Problem(Kind.UNLISTED, f"{cause}; {remedy}")
