"""Checks of `other_config:stt-accelerate`, and of the peers that it does not reach."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from ovs_stt.doctor.database import Database
from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.engine.spec import Address
from ovs_stt.vport.accelerator import SETTING

_SET: Final = f"ovs-vsctl set open_vswitch . other_config:{SETTING}=CIDR,..."
_ROUTES: Final = "ip rule; ip route get PEER ipproto tcp dport 7471"
_NAMED_PEERS: Final = 5

# By reason: the level, the advice and the fix. No traffic is lost in any of these cases.
_REMEDIES: Final[dict[str, tuple[Level, str, str | None]]] = {
    "no_answer": (
        Level.WARNING,
        "Run ovs-stt there with a setting that lists this host, and let TCP 7471 pass both ways.",
        "ovs-stt doctor PEER  # tells a firewall from a missing daemon",
    ),
    "too_big": (Level.WARNING, "Give the route the path's MTU.", "ovs-stt doctor PEER  # finds the MTU"),
    "not_listed": (Level.NOTE, "List its network if it runs ovs-stt.", _SET),
    "not_allowed": (Level.WARNING, "Allow it, or take it off the list.", "ovs-stt install --allow CIDR,..."),
    "no_device": (Level.NOTE, "See whether the switch has refused the port.", "ovs-vsctl show"),
    "other_route": (Level.NOTE, "Route TCP 7471 the same way.", _ROUTES),
    "no_route": (Level.WARNING, "Before Linux 6.10, a route that a mark selects does not count.", _ROUTES),
    "peer_off": (Level.NOTE, "Turn it on there.", f"{_SET}  # on the peer"),
    "peer_not_listed": (Level.WARNING, "Add this host's network there.", f"{_SET}  # on the peer"),
    "peer_daemon_down": (Level.WARNING, "Start it.", "systemctl start ovs-stt  # on the peer"),
    "peer_no_device": (Level.WARNING, "The real tunnel fails too.", "ovs-vsctl show  # on the peer"),
    "peer_other_route": (Level.NOTE, "Route TCP 7471 the same way there.", f"{_ROUTES}  # on the peer"),
    "peer_no_option": (Level.WARNING, "Its helper bridge does not work.", "ovs-stt doctor  # on the peer"),
}


def check_accelerator(report: Report, database: Database, only: Address | None) -> Iterator[Finding]:
    accelerator = report.get("accelerator") or {}
    if database.other_config.get(SETTING) and not report["ovs"]["switch_connected"]:
        message = (
            f"The daemon reads other_config:{SETTING} through the relay, which ovs-vswitchd does not use."
        )
        yield Finding(Level.WARNING, "accelerator_unread", message, "ovs-stt install")
    if accelerator.get("error"):
        yield Finding(
            Level.WARNING, "accelerator_refused", f"{accelerator['error']}. The accelerator is off.", _SET
        )
    if not accelerator.get("networks"):
        return
    if ports := accelerator["userspace_ports"]:
        message = f"Only the kernel datapath is accelerated, so not these ports: {_some(ports)}."
        yield Finding(
            Level.WARNING, "accelerator_userspace", message, "ovs-vsctl list bridge  # see datapath_type"
        )
    elif not accelerator["devices"]:
        yield Finding(
            Level.NOTE, "accelerator_idle", "The accelerator is on, but no Geneve or VXLAN port exists."
        )
    peers = [peer for peer in accelerator["peers"] if only is None or peer["remote"] == str(only)]
    yield from _check_peers(peers)


def _check_peers(peers: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    by_reason: dict[str | None, list[Mapping[str, Any]]] = {}
    for peer in peers:
        by_reason.setdefault(peer["reason"], []).append(peer)
    for reason, group in by_reason.items():
        remotes = list(dict.fromkeys(peer["remote"] for peer in group))
        if reason is None:
            yield passed(f"Accelerated: {_some(remotes)}.")
            continue
        level, advice, fix = _REMEDIES.get(reason, (Level.NOTE, "", None))
        cause = f"{'For each, ' * (len(remotes) > 1)}{group[0]['problem']}."
        message = f"Not accelerated: {_some(remotes)}. {cause[0].upper()}{cause[1:]} {advice}".rstrip()
        yield Finding(level, "accelerator_fallback", message, fix and fix.replace("PEER", remotes[0]))


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED_PEERS
    return ", ".join(names[:_NAMED_PEERS]) + f" and {rest} more" * (rest > 0)
