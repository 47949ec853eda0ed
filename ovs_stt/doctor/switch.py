"""Checks of Open vSwitch's own set-up."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from ovs_stt.doctor.database import Bridge, Database
from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.doctor.flows import check_bridge_without_stt, check_flows
from ovs_stt.doctor.underlay import Link


def check_switch(
    rundir: Path, report: Report, database: Database, links: Mapping[str, Link]
) -> Iterator[Finding]:
    bridges = [bridge for bridge in database.bridges if bridge.stt_ports]
    yield from _check_relay(rundir, report["ovs"]["switch_connected"], bool(bridges))
    flow_ports = {port["name"] for port in report["ports"] if port["kind"] == "flow"}
    for bridge in bridges:
        yield from _check_mtus(bridge, links)
        has_flow_port = not flow_ports.isdisjoint(bridge.stt_ports)
        yield from check_flows(rundir, bridge, has_flow_port, bridge.name in database.ovn_bridges.values())
    for bridge in database.bridges:
        if bridge.controllers and not bridge.stt_ports:
            yield from check_bridge_without_stt(rundir, bridge)
    if bridges and database.other_config.get("hw-offload") == "true":
        yield Finding(
            Level.WARNING,
            "hw_offload",
            "Open vSwitch has hw-offload=true, which ovs-stt does not support. A NIC that takes over a flow "
            "could send its packets as Geneve instead of STT.",
            "ovs-vsctl remove Open_vSwitch . other_config hw-offload && systemctl restart ovs-vswitchd",
        )


def _check_relay(rundir: Path, connected: bool, has_stt_rows: bool) -> Iterator[Finding]:
    arguments = _switch_arguments(rundir)
    if connected:
        yield passed("ovs-vswitchd is connected to the daemon.")
    elif arguments is None and not has_stt_rows:
        yield passed("Open vSwitch is not in use.")
    elif arguments is None:
        message = "The database has STT ports, but ovs-vswitchd is not running."
        yield Finding(Level.ERROR, "switch_down", message, "systemctl start ovs-vswitchd")
    elif any(
        Path(word.removeprefix("unix:")).resolve() == (rundir / "stt.sock").resolve() for word in arguments
    ):
        message = (
            "ovs-vswitchd is set up to connect to the daemon, but it is not connected. It tries every "
            "8 seconds. It cannot connect while ovsdb-server is down."
        )
        yield Finding(Level.ERROR, "switch_disconnected", message, "systemctl start ovsdb-server")
    else:
        yield Finding(
            Level.ERROR,
            "relay_bypassed",
            "ovs-vswitchd reads its database directly, not through the daemon, so no type=stt port can work.",
            f"ovs-stt install  # or start the switch as: ovs-vswitchd unix:{rundir}/stt.sock",
        )


def _switch_arguments(rundir: Path) -> list[str] | None:
    """The command line of the ovs-vswitchd that uses `rundir`, if one does."""
    pids = [path.name.split(".")[1] for path in rundir.glob("ovs-vswitchd.*.ctl")]
    with contextlib.suppress(OSError):
        pids.append((rundir / "ovs-vswitchd.pid").read_text().strip())
    for pid in pids:
        with contextlib.suppress(OSError):
            arguments = Path("/proc", pid, "cmdline").read_text(errors="replace").split("\0")
            if "ovs-vswitchd" in arguments[0]:
                return arguments
    return None


def _check_mtus(bridge: Bridge, links: Mapping[str, Link]) -> Iterator[Finding]:
    # The bridge's own port follows the smallest MTU by itself.
    present = [links[name] for name in bridge.interfaces if name in links and name != bridge.name]
    tenants = [link for link in present if link.name not in bridge.stt_ports]
    widest = max(tenants, key=lambda link: link.mtu, default=None)
    for tunnel in (link for link in present if link.name in bridge.stt_ports):
        if widest and widest.mtu > tunnel.mtu:
            yield Finding(
                Level.WARNING,
                "port_mtu",
                f"On bridge {bridge.name}, {widest.name} has MTU {widest.mtu} but {tunnel.name} has only "
                f"{tunnel.mtu}. The switch drops the longer frames.",
                f"ovs-vsctl set interface {shlex.quote(tunnel.name)} mtu_request={widest.mtu}",
            )
