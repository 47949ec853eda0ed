"""Checks of Open vSwitch's userspace datapath."""

from __future__ import annotations

import contextlib
import re
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ovs_stt.doctor.database import Database
from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.errors import SttError
from ovs_stt.ovs.client import Client, RefusedError, connect_to_switch
from ovs_stt.vport.userspace.devices import ENGINE_END

# Room for 16 and for 64 frames of 64 KB. The kernel's default has room for three.
_LEAST_BUFFER: Final = 1 << 20
_ADVISED_BUFFER: Final = 4 << 20
# From this release on, Open vSwitch itself segments what it sends into a tunnel port.
_SEGMENTS_FOR_TUNNELS: Final = (3, 5)
# It forgets a packet's checksum offload if the flow is a "simple match". 3.1 and 4.0 do not.
_LOSES_OFFLOADS: Final = (3, 5, 0)
# Where releases before 3.5 count their drops at tunnel ports: up to 3.2, and from 3.3.
_TUNNEL_DROP_COUNTERS: Final = ("netdev_push_header_drops", "netdev_geneve_tso_drops")
# A datapath flow that matches on nothing but the port, and has forwarded TCP.
_SIMPLE_MATCH: Final = re.compile(
    r"^recirc_id\(0\),in_port\(\d+\),packet_type\([^)]*\),eth_type\(\w+\),ipv[46]\(frag=no\),"
    r".* flags:\S+ actions:(?!drop)",
    re.MULTILINE,
)
# No valid frame has a multicast source, but the switch then has to look at each one's addresses.
_END_SIMPLE_MATCHES: Final = "priority=65535,dl_src=01:00:00:00:00:00/01:00:00:00:00:00,actions=drop"


def check_userspace(rundir: Path, report: Report, database: Database) -> Iterator[Finding]:
    yield from _check_ovn(database)
    names = {name for bridge in database.bridges if bridge.userspace for name in bridge.stt_ports}
    flow_ports = [port["name"] for port in report["ports"] if port["device"] == ENGINE_END]
    if not names:
        return
    if database.other_config.get("userspace-tso-enable") == "true":
        yield _check_buffers()
        # Other checks report a switch that is not running.
        with contextlib.suppress(SttError, OSError), connect_to_switch(rundir) as control:
            version = _version(control)
            if flow_ports and version < _SEGMENTS_FOR_TUNNELS:
                yield _check_tso_at_flow_ports(control, version, flow_ports)
            if version == _LOSES_OFFLOADS:
                yield from _check_simple_matches(control)
    elif not flow_ports:
        message = "TSO is off on the userspace datapath. Fixed ports are faster with it."
        yield Finding(Level.NOTE, "userspace_tso_off", message, _set_tso("true"))


def _check_ovn(database: Database) -> Iterator[Finding]:
    for key, name in database.ovn_bridges.items():
        types = [each.strip() for each in database.external_ids[key].split(",")]
        if "stt" in types and any(bridge.name == name and bridge.userspace for bridge in database.bridges):
            others = ",".join(name for name in types if name != "stt") or "geneve"
            yield Finding(
                Level.ERROR,
                "ovn_userspace",
                f"OVN asks for STT, but {name} is on the userspace datapath. That datapath cannot carry "
                "OVN's 64-bit keys, so tenants' frames are lost even while BFD is up. Use Geneve on this "
                "chassis, or move it to the kernel datapath.",
                shlex.join(["ovs-vsctl", "set", "Open_vSwitch", ".", f'external_ids:{key}="{others}"']),
            )


def _version(control: Client) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", control.call("version"))[:3]))


def _check_tso_at_flow_ports(control: Client, version: tuple[int, ...], ports: list[str]) -> Finding:
    drops = 0
    for name in _TUNNEL_DROP_COUNTERS:
        with contextlib.suppress(RefusedError):
            drops += int(control.call("coverage/read-counter", name))
    return Finding(
        Level.ERROR if drops else Level.NOTE,
        "userspace_tso_flow_port",
        f"With userspace-tso-enable, Open vSwitch {version[0]}.{version[1]} drops offloaded packets at flow "
        f"port {', '.join(ports)}: {drops} since it started. Ping works, but TCP hangs. Turn the setting "
        "off, use fixed ports, or upgrade to Open vSwitch 3.5.",
        f"{_set_tso('false')}  # and in each tenant: ethtool -K DEV tx off",
    )


def _check_simple_matches(control: Client) -> Iterator[Finding]:
    if _SIMPLE_MATCH.search(control.call("dpctl/dump-flows", "netdev@ovs-netdev")):
        yield Finding(
            Level.ERROR,
            "userspace_tso_checksums",
            "With userspace-tso-enable, Open vSwitch 3.5.0 leaves checksums unfinished on a bridge whose "
            "flows match only on the port. Ping works, but TCP hangs. Add a flow that matches on an address.",
            f"ovs-ofctl add-flow BRIDGE {_END_SIMPLE_MATCHES}",
        )


def _set_tso(value: str) -> str:
    return (
        f"ovs-vsctl set Open_vSwitch . other_config:userspace-tso-enable={value}"
        " && systemctl restart ovs-vswitchd"
    )


def _check_buffers() -> Finding:
    # The sysctl is not visible in every network namespace, but a new socket shows its value.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sample:
        size = sample.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    if size >= _LEAST_BUFFER:
        return passed("The userspace datapath has TSO, and its socket buffers are large enough.")
    return Finding(
        Level.WARNING,
        "small_buffers",
        f"net.core.rmem_default is only {size} bytes, so the userspace datapath drops TSO frames under load.",
        f"sysctl -w net.core.rmem_default={_ADVISED_BUFFER} && systemctl restart ovs-vswitchd",
    )
