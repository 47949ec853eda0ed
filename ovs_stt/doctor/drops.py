"""Reports the drop counters that rise, each with its remedy."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, replace
from typing import Final

from ovs_stt.doctor.finding import Finding, Level, Port, Report, passed
from ovs_stt.engine import DROP_REASONS

# Of the segments received. A busy network loses a few packets, and that must not raise an alert.
_ORDINARY_LOSS: Final = 0.01

_CAPTURE: Final = "tcpdump -i DEV -c 1000 -w stt.pcap tcp port 7471 && ovs-stt decode stt.pcap"
_LINK_ERRORS: Final = "ip -s -s link show dev DEV  # on both hosts; also look at the switches between them"
_LOG: Final = "journalctl -u ovs-stt"


@dataclass(frozen=True)
class Remedy:
    advice: str
    fix: str
    level: Level = Level.ERROR
    # Findings that name the exact cause. Where there is one, the count joins it.
    explained_by: tuple[str, ...] = ()
    # The network causes it, so a little of it is normal.
    ordinary: bool = False
    # A wrong setting that only this counter shows, so it is worth a note even when it does not rise.
    lasting: bool = False


def _network(advice: str, fix: str = _LINK_ERRORS) -> Remedy:
    return Remedy(advice, fix, Level.WARNING, ordinary=True)


_BAD_SENDER: Final = Remedy("Find the sender in a capture, and check which STT it runs.", _CAPTURE)

REMEDIES: Final = {
    "malformed_segment": _network(
        "Find the sender in a capture. It may be a port scan. Or a router fragments STT: lower the MTU.",
        _CAPTURE,
    ),
    "bad_checksum": _network("Look for a faulty cable, switch or NIC offload."),
    "bad_version": _BAD_SENDER,
    "malformed_frame": _BAD_SENDER,
    "bad_offload": Remedy(
        "Find the tenant that sends such frames, and turn its offloads off.",
        "ethtool -K DEV tx off  # in that tenant",
    ),
    "overlap": _network(
        "The network duplicates packets. Look for a loop, or a bond that sends on every link."
    ),
    "ce_not_ect": _network(
        "A switch or router marks packets that did not ask for ECN. Correct its queue settings.",
        "tc -s qdisc show  # on the routers between the hosts",
    ),
    "reassembly_timeout": _network("The network loses packets. Look for congestion or link errors."),
    "reassembly_evicted": _network(
        "The network loses many packets, or a sender floods this host with parts of frames."
    ),
    "reassembly_busy": _network(
        "The network reorders packets. Make bonds and routers keep each flow on one link.",
        "ip link set BOND type bond xmit_hash_policy layer3+4  # and do not use the mode balance-rr",
    ),
    "not_allowed": Remedy(
        "If the sender is one of your hosts, add it. Otherwise, block it at your firewall.",
        "ovs-stt run --allow CIDR,...  # `tcpdump -n -i DEV tcp port 7471` shows the sender",
        Level.WARNING,
        explained_by=("peer_not_allowed",),
    ),
    "unknown_sender": Remedy(
        "If the sender is a peer with several addresses, set local_ip there to the one that our port names.",
        "ovs-vsctl set interface PORT options:local_ip=ADDRESS  # on the sender",
        Level.WARNING,
        explained_by=("unknown_key", "stt_port_missing"),
    ),
    "wrong_device": Remedy(
        "Add a route back to the sender, or name every device on which STT arrives.",
        "ovs-stt run --underlay DEV,...",
        lasting=True,
    ),
    "no_port": Remedy(
        "Compare the keys and addresses of the ports at both ends.",
        "ovs-stt show  # on both hosts",
        explained_by=("unknown_key", "wrong_local_ip", "stt_port_missing"),
    ),
    "port_down": Remedy("Bring the device up.", "ip link set DEV up", explained_by=("port_down",)),
    "too_big": Remedy(
        "Give the port the same MTU as the port at the other end.",
        "ovs-vsctl set interface PORT mtu_request=MTU",
        lasting=True,
    ),
    "no_route": Remedy(
        "Add the route, or correct the address that the flows set.",
        "ip route add PEER via GATEWAY",
        explained_by=("no_route", "local_ip_missing", "no_carrier"),
    ),
    "ipsec_policy": Remedy(
        "Run STT over WireGuard, or exempt it from the policy.",
        "ip xfrm policy add proto tcp dport 7471 dir DIRECTION priority 0  # in and out; leaves clear text",
        explained_by=("ipsec_policy",),
    ),
    "routing_loop": Remedy(
        "Route the peer through the underlay.",
        "ip route add PEER via GATEWAY",
        explained_by=("routing_loop",),
    ),
    "no_destination": Remedy(
        "Make each route through an external device name its peer.",
        "ip route replace NETWORK encap ip id KEY dst PEER dev DEVICE",
        Level.WARNING,
    ),
    "wide_key_missing": Remedy(
        "Map the option, and make the flow put the key into it.",
        "ovs-ofctl add-tlv-map BRIDGE '{class=0xffff,type=0xd3,len=8}->tun_metadata0'",
        lasting=True,
    ),
    "wide_key_cut": Remedy(
        "Make the flow put its key into the wide-key option. The daemon's fault names the flow.",
        "ovs-stt show",
        explained_by=("wide_tun_id",),
    ),
    "foreign_carrier_packet": Remedy(
        "Something other than the switch sends to a device of ovs-stt. It may be a tenant's attack.",
        "tcpdump -n -e -i DEV  # the port's device, which `ovs-stt show` names",
        Level.WARNING,
    ),
    "slow_path_full": Remedy(
        "Check that the daemon gets enough CPU time. Then look for a very small MSS or a flood.",
        _CAPTURE,
    ),
    "queue_overrun": _network("Shorten the queue on the port's device.", "tc -s qdisc show"),
    "wide_key_undelivered": Remedy(
        "A few are usual while ovs-vswitchd starts. If it goes on, a fault names the missing part.",
        "ovs-stt show",
        explained_by=("wide_keys_dropped",),
    ),
    "kernel_refused": Remedy("Check the host's free memory and the kernel's log.", "free -m; dmesg | tail"),
    "not_accelerated": Remedy(
        "A peer stops within seconds. If this goes on, someone sends accelerated frames without asking.",
        _CAPTURE,
        Level.WARNING,
    ),
    "firewall_refused": Remedy(
        "If the sender is one of your hosts, accept its TCP port.",
        "ovs-stt show  # names the sender and the rule",
        Level.WARNING,
        explained_by=("firewall_refused",),
    ),
    "not_underlay": Remedy(
        "Bring the named device back, or route the peer through it.",
        "ip route replace PEER dev DEV",
        explained_by=("not_underlay",),
    ),
    "device_dropped": _network(
        "The host receives faster than it forwards. Lengthen the kernel's backlog, or spread the load.",
        "sysctl -w net.core.netdev_max_backlog=10000",
    ),
}
# For a reason that only a newer daemon knows.
_UNKNOWN: Final = Remedy("Look at the daemon's log.", _LOG)


def add_drops(findings: list[Finding], before: Report, after: Report) -> list[Finding]:
    findings = list(findings)
    segments = after["counters"]["rx_segments"] - before["counters"]["rx_segments"]
    for reason, total in after["drops"].items():
        rise, remedy = total - before["drops"].get(reason, 0), REMEDIES.get(reason, _UNKNOWN)
        cause = next((at for at, found in enumerate(findings) if found.id in remedy.explained_by), None)
        if rise > 0 and cause is not None:
            message = f"{findings[cause].message} The counter {reason} rose by {rise} during this check."
            findings[cause] = replace(findings[cause], message=message)
        elif rise > 0 or (total and remedy.lasting):
            harmless = rise <= 0 or (remedy.ordinary and rise < segments * _ORDINARY_LOSS)
            change = f"rose by {rise}" if rise > 0 else f"is {total}, but did not rise"
            meaning = DROP_REASONS.get(reason, "packets were dropped")
            message = f"The drop counter {reason} {change} during this check: {meaning}. {remedy.advice}"
            fix = (reason == "too_big" and _mtu_fix(before, after)) or remedy.fix
            findings.append(Finding(Level.NOTE if harmless else remedy.level, reason, message, fix))
    if after["drops"] == before["drops"]:
        earlier = ", ".join(f"{count} {reason}" for reason, count in after["drops"].items() if count)
        findings.append(passed("No drop counter is rising." + f" Earlier drops: {earlier}." * bool(earlier)))
    return findings


def _mtu_fix(before: Report, after: Report) -> str | None:
    """For the fixed port that refuses most frames: during this check, or else ever."""
    earlier = {port["name"]: port["counters"]["rx_dropped"] for port in before["ports"]}

    def refused(port: Port) -> tuple[int, int]:
        return port["counters"]["rx_dropped"] - earlier.get(port["name"], 0), port["counters"]["rx_dropped"]

    port = max((port for port in after["ports"] if port["kind"] == "fixed"), key=refused, default=None)
    if port is None or not any(refused(port)):
        return None
    name = shlex.quote(port["name"])
    command = (
        f"ovs-vsctl set interface {name} mtu_request="
        if port["owner"] == "ovs"
        else f"ip link set {name} mtu "
    )
    return f"{command}MTU  # that of the port on {port['remote']}"
