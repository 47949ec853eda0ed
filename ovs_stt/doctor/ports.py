"""Checks that need only the daemon's report."""

from __future__ import annotations

import ipaddress
import shlex
from collections.abc import Collection, Iterator

from ovs_stt.doctor.finding import Finding, Level, Port, Report, passed
from ovs_stt.doctor.port_commands import change_port


def check_ports(report: Report, own_addresses: Collection[str]) -> list[Finding]:
    findings = [
        *_refused_rows(report),
        *_detached_ports(report),
        *_missing_local_addresses(report, own_addresses),
        *_allow_list(report),
    ]
    return findings or [passed(f"Ports in service: {len(report['ports'])}.")]


def lacks_local_address(port: Port, own_addresses: Collection[str]) -> bool:
    return port["local"] not in (None, "flow") and port["local"] not in own_addresses


def _missing_local_addresses(report: Report, own_addresses: Collection[str]) -> Iterator[Finding]:
    for port in report["ports"]:
        if lacks_local_address(port, own_addresses):
            yield Finding(
                Level.ERROR,
                "local_ip_missing",
                f"Port {port['name']} has local_ip {port['local']}, which is not an address of this host. "
                "Remove local_ip, so that the route chooses the source, or add the address to the host.",
                change_port(port, local_ip=None),
            )


def _refused_rows(report: Report) -> Iterator[Finding]:
    for name, error in sorted(report["ovs"]["errors"].items()):
        yield Finding(
            Level.ERROR,
            "port_refused",
            f"Port {name} was refused: {error.removeprefix(f'{name}: ')}",
            f"ovs-vsctl set interface {shlex.quote(name)} options:OPTION=VALUE",
        )


def _detached_ports(report: Report) -> Iterator[Finding]:
    for port in report["ports"]:
        if not port["attached"]:
            made_by_switch = port["kind"] == "flow" and port["owner"] == "ovs"
            yield Finding(
                Level.ERROR,
                "port_down",
                f"Port {port['name']} carries nothing: its device {port['device']} is down or missing.",
                "systemctl restart ovs-vswitchd"
                if made_by_switch
                else f"ip link set {shlex.quote(port['device'])} up",
            )


def _allow_list(report: Report) -> Iterator[Finding]:
    allowed = [ipaddress.ip_network(network) for network in report["allow"]]
    if open_ports := [port["name"] for port in report["ports"] if port["remote"] == "flow" and not allowed]:
        yield Finding(
            Level.WARNING,
            "no_allow_list",
            f"Flow port {', '.join(open_ports)} accepts STT from anyone who can reach this host. STT has no "
            "authentication, so list the peers' networks.",
            "ovs-stt run --allow CIDR,...  # or: ovs-stt install --allow CIDR,...",
        )
    for remote in sorted({port["remote"] for port in report["ports"]} - {"flow"}) if allowed else ():
        if not any(ipaddress.ip_address(remote) in network for network in allowed):
            yield Finding(
                Level.ERROR,
                "peer_not_allowed",
                f"Peer {remote} is not listed in --allow, so everything that it sends is dropped.",
                f"ovs-stt run --allow {','.join([*report['allow'], remote])}",
            )
