"""The contenders behind OVS's userspace datapath: a tenant, a bridge and a tunnel port on each host."""

from __future__ import annotations

import ctypes
import os
import re
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ovs_stt.bench.calibration import Contender
from ovs_stt.bench.contenders import FITTING_MTU, MTU, Link, cpus, peer_of, route_between, tenant_address
from ovs_stt.bench.end import Route
from ovs_stt.bench.generator import SO_RCVBUFFORCE
from ovs_stt.bench.rounds import STT
from ovs_stt.bench.tunnels import KEY
from ovs_stt.errors import SttError
from ovs_stt.lab import Host
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool

OVS_VXLAN = "OVS VXLAN port"
SOCKET_BUFFER = 4 << 20
_SYS_PIDFD_GETFD = 438


def stt_port(link: Link) -> Contender:
    def add_tunnel(host: Host, peer: Host) -> None:
        host.switch.start(tso=True)
        host.switch.add_bridge()
        host.switch.add_stt_port(remote_ip=peer.address, key=KEY)

    return Contender(STT, {"fixed port, userspace TSO": partial(_build, link, add_tunnel, MTU)})


def vxlan_port(link: Link) -> Contender:
    """OVS's own tunnel. Before 3.3 it drops TSO packets, so it is at its best without them."""

    def add_tunnel(tso: bool, csum: str, host: Host, peer: Host) -> None:
        switch = host.switch
        switch.start(tso=tso, relay=False)
        # The userspace datapath reaches the underlay only through a bridge that holds the host's address.
        switch.add_bridge("br-phy")
        switch.add_port("br-phy", host.underlay)
        host.ip(f"address flush dev {host.underlay}", f"link set {host.underlay} arp off")
        host.add_addresses("br-phy", f"{host.address}/24")
        switch.add_bridge()
        options = (f"options:remote_ip={peer.address}", f"options:key={KEY}", f"options:csum={csum}")
        switch.add_port("br0", "vxlan0", "type=vxlan", *options)

    return Contender(
        OVS_VXLAN,
        {
            f"csum={csum}, {'userspace' if tso else 'no'} TSO": partial(
                _build, link, partial(add_tunnel, tso, csum), FITTING_MTU
            )
            for tso in ((False, True) if _ovs_version() >= (3, 3) else (False,))
            for csum in ("false", "true")
        },
    )


def _enlarge_packet_sockets(pid: int) -> None:
    """Give the lab's switch the buffers that `doctor` advises. The sysctl would change the whole machine."""
    with ExitStack() as stack:
        process = os.pidfd_open(pid)
        stack.callback(os.close, process)
        table = Path(f"/proc/{pid}/net/packet").read_text().splitlines()[1:]
        packet_sockets = {f"socket:[{line.split()[-1]}]" for line in table}
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            # Unlike readlink(), this bears a descriptor that the switch has closed meanwhile.
            if os.path.basename(os.path.realpath(entry)) not in packet_sockets:
                continue
            copy = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_GETFD, process, int(entry.name), 0)
            if copy < 0:
                raise SttError(
                    f"cannot size the switch's socket buffers: {os.strerror(ctypes.get_errno())};"
                    " run with CAP_SYS_PTRACE"
                )
            with socket.socket(fileno=copy) as borrowed:
                # The kernel doubles what it is given.
                borrowed.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, SOCKET_BUFFER // 2)


def _ovs_version() -> tuple[int, ...]:
    banner = run_command([find_tool("ovs-vswitchd"), "--version"]).stdout
    return tuple(map(int, re.findall(r"\d+", banner)[:2]))


def _build(link: Link, add_tunnel: Callable[[Host, Host], None], mtu: int, stack: ExitStack) -> Route:
    lab = link.build(stack)

    def set_up(host: Host) -> None:
        add_tunnel(host, peer_of(host, lab))
        host.add_tenant("tenant0", f"{tenant_address(host.number)}/24", mtu=mtu)
        _enlarge_packet_sockets(host.switch.vswitchd.pid)
        # Its main thread is the datapath. It shares the CPU of its tenant, as a kernel's softirq does.
        os.sched_setaffinity(host.switch.vswitchd.pid, {cpus()[host.number - 1]})

    lab.each(set_up)
    sender, receiver = (host.tenants[0] for host in lab.hosts)
    # OVS drops the first packets while it resolves the peer.
    sender.run("ping", "-c", "1", "-i", "0.05", "-w", "10", receiver.address)
    return route_between(sender, receiver, lab)
