"""Checks that a bridge has flows, and the settings on which our controller's isolation of tenants rests."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from ovs_stt.doctor.database import Bridge
from ovs_stt.doctor.finding import Finding, Level, passed
from ovs_stt.ovs.bridge_flows import ANY_FLOW, CONTROLLER_FLOW, count_flows

_DAEMON_FLOW: Final = (int.from_bytes(b"ovs-stt\0"), 2**64 - 2)

_START_CONTROLLER: Final = "ovs-stt controller FILE  # on the controller's host; or correct its address here"


def check_flows(rundir: Path, bridge: Bridge, has_flow_port: bool, under_ovn: bool) -> Iterator[Finding]:
    try:
        every, ours, daemons = count_flows(rundir, bridge.name, ANY_FLOW, CONTROLLER_FLOW, _DAEMON_FLOW)
    except OSError:
        # ovs-vswitchd is down, which another check reports, or the bridge lacks OpenFlow 1.3.
        return
    # Without a flow port, a controller may be one that adds flows only when packets come.
    empty = every == daemons and (has_flow_port or not bridge.controllers)
    findings = [_no_flows(bridge, under_ovn)] if empty else []
    # Nothing but its flows says that a controller is ours. One that has installed none may be ours too.
    if bridge.controllers and (ours or empty):
        findings += _check_isolation(bridge)
        findings = findings or [passed(f"Bridge {bridge.name} has the controller's flows and safe settings.")]
    if ours and bridge.controllers and not any(controller.connected for controller in bridge.controllers):
        message = (
            f"Bridge {bridge.name} is not connected to its controller. It goes on forwarding, but new ports "
            "get no flows, and a restart of ovs-vswitchd would lose them all."
        )
        findings.append(Finding(Level.NOTE, "controller_disconnected", message, _START_CONTROLLER))
    yield from findings


def check_bridge_without_stt(rundir: Path, bridge: Bridge) -> Iterator[Finding]:
    """It concerns us only if it has our controller's flows."""
    try:
        (ours,) = count_flows(rundir, bridge.name, CONTROLLER_FLOW)
    except OSError:
        return
    if ours:
        yield Finding(
            Level.ERROR,
            "stt_port_missing",
            f"Bridge {bridge.name} has the controller's flows but no STT port, so its tenants reach only "
            "this host.",
            f"ovs-vsctl --may-exist add-port {shlex.quote(bridge.name)} stt0 -- set interface stt0 type=stt"
            "  # or the stt_port in the controller's file",
        )
        yield from _check_isolation(bridge)


def _no_flows(bridge: Bridge, under_ovn: bool) -> Finding:
    name = shlex.quote(bridge.name)
    targets = ", ".join(controller.target for controller in bridge.controllers)
    if under_ovn:
        cause = "ovn-controller is not running, or cannot reach its southbound database."
        fix = "systemctl restart ovn-controller  # and check external_ids:ovn-remote"
    elif not bridge.controllers:
        cause = "ovs-vswitchd forgets flows when it restarts. Load them again, or start what installs them."
        fix = f"ovs-ofctl add-flows {name} FILE"
    elif any(controller.connected for controller in bridge.controllers):
        cause = f"Its controller ({targets}) is connected, but its file lists no host for this bridge."
        fix = (
            f"ovs-vsctl set bridge {name} other_config:datapath-id=DPID  # the host's in the file; "
            "or do as `ovs-stt controller --status` says"
        )
    else:
        cause = f"It is not connected to its controller ({targets}), or is refused by it."
        fix = _START_CONTROLLER
    return Finding(Level.ERROR, "no_flows", f"Bridge {bridge.name} has no flows. {cause}", fix)


def _check_isolation(bridge: Bridge) -> Iterator[Finding]:
    if not bridge.secure:
        yield Finding(
            Level.ERROR,
            "bridge_not_secure",
            f"Bridge {bridge.name} does not have fail_mode=secure. Whenever it loses its controller, "
            "Open vSwitch deletes the flows and joins all tenants in one network.",
            f"ovs-vsctl set-fail-mode {shlex.quote(bridge.name)} secure",
        )
    if in_band := [controller for controller in bridge.controllers if controller.in_band]:
        settings = (f"set controller {controller.uuid} connection_mode=out-of-band" for controller in in_band)
        yield Finding(
            Level.ERROR,
            "controller_in_band",
            f"Bridge {bridge.name} reaches its controller in-band. Open vSwitch then adds hidden flows "
            "that pass ARP and TCP for the controller's address between all tenants.",
            f"ovs-vsctl {' -- '.join(settings)}",
        )
