"""Checks that no backing port keeps a real Geneve tunnel from a NIC's offloads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Set

from ovs_stt.doctor.finding import Finding, Level
from ovs_stt.linux import links, nftables, tunnel_offloads, tunnels
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.tunnel_offloads import PortTable
from ovs_stt.vport.kernel.devices import DEVICE_PREFIX


def check_tunnel_offloads() -> Iterator[Finding]:
    with contextlib.closing(Netlink()) as netlink:
        host = links.all_links(netlink)
        devices = [link for link in host if link.kind == "geneve" and link.is_up]
        in_use = {tunnels.udp_tunnel(netlink, link).udp_port for link in devices}
    ours = in_use & nftables.blocked_ports()
    for nic in (link for link in host if link.kind is None):
        yield from judge_tables(tunnel_offloads.port_tables(nic.name), ours, in_use - ours)


def judge_tables(tables: Iterable[PortTable], ours: Set[int], real: Set[int]) -> Iterator[Finding]:
    """`ours` and `real` are the UDP ports of the host's Geneve devices."""
    for table in tables:
        if table.ports & ours and len(table.ports) >= table.size and (missing := real - table.ports):
            names = " ".join(f"{DEVICE_PREFIX}{port}" for port in sorted(ours))
            yield Finding(
                Level.WARNING,
                "tunnel_offload_taken",
                f"{table.device} offloads Geneve on only {table.size} UDP port(s), and a backing port came "
                f"first. So the real tunnel on port {min(missing)} is slower. The fix makes the backing "
                "ports give way, and interrupts flow ports for a moment.",
                f"for state in down up; do for d in {names}; do ip link set $d $state; done; sleep 0.1; done",
            )
