"""Checks of the accelerator: its setting, the devices and peers that it leaves alone, and its neighbours."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from ovs_stt.daemon.setting import SETTING
from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.engine.accelerator.status import Reason
from ovs_stt.engine.spec import Address

_SET: Final = f"ovs-vsctl set open_vswitch . other_config:{SETTING}=CIDR,..."
_LIST: Final = "ovs-stt install --accelerate CIDR,..."
_NAMED: Final = 5

# By reason: the level, the advice and the fix. No traffic is lost in any of these cases.
_REMEDIES: Final[dict[str, tuple[Level, str, str | None]]] = {
    Reason.NO_ANSWER: (
        Level.WARNING,
        "Run the accelerator there, and let TCP 7471 pass both ways, with no check of sequence numbers.",
        "nft insert rule inet filter input tcp dport 7471 accept  # on both hosts, or the like",
    ),
    Reason.TOO_BIG: (
        Level.WARNING,
        "Either the tunnel's MTU is too large for the path, or a firewall checks TCP sequence numbers.",
        "tracepath NAME",
    ),
    Reason.NOT_LISTED: (Level.NOTE, "List its network if it runs ovs-stt.", _LIST),
    Reason.NOT_ALLOWED: (
        Level.WARNING,
        "Allow it, or take it off the list.",
        "ovs-stt install --allow CIDR,...",
    ),
    Reason.PEER_OFF: (Level.NOTE, "Turn it on there.", f"{_LIST}  # on the peer"),
    Reason.PEER_NOT_LISTED: (Level.WARNING, "Add this host's network there.", f"{_LIST}  # on the peer"),
    Reason.PEER_NO_DEVICE: (Level.WARNING, "Its doctor says why.", "ovs-stt doctor  # on the peer"),
    Reason.NO_NIC_TSO: (Level.NOTE, "Turn it on if the NIC can do it.", "ethtool -K NIC tx on tso on"),
    Reason.CLASSIFIED: (Level.NOTE, "Classify by mark or by priority instead.", None),
    Reason.NO_TSO: (
        Level.WARNING,
        "Turn it on, unless that was done to avoid a bug.",
        "ethtool -K NAME tx on tso on",
    ),
    Reason.NO_GRO: (Level.WARNING, "Turn it on.", "ethtool -K NAME gro on"),
    Reason.INGRESS_QDISC: (
        Level.WARNING,
        "Use a clsact qdisc there, or Linux 6.6 or later.",
        "tc qdisc show dev NAME",
    ),
    Reason.NO_HOOK: (
        Level.WARNING,
        "Leave the first and the last priority free.",
        "tc filter show dev NAME ingress; tc filter show dev NAME egress",
    ),
}


def check_accelerator(report: Report, only: Address | None) -> Iterator[Finding]:
    accelerator = report.get("accelerator") or {}
    if accelerator.get("error"):
        yield Finding(Level.WARNING, "accelerator_refused", f"{accelerator['error']}.", _SET)
    if not accelerator.get("networks"):
        return
    if ports := accelerator["userspace_ports"]:
        message = f"Only the kernel datapath is accelerated, so not these ports: {_some(ports)}."
        yield Finding(
            Level.WARNING, "accelerator_userspace", message, "ovs-vsctl list bridge  # see datapath_type"
        )
    elif not accelerator["devices"]:
        message = "The accelerator is on, but has no VXLAN or Geneve device to serve."
        yield Finding(Level.NOTE, "accelerator_idle", message)
    if not accelerator["underlays"]:
        message = f"No Ethernet device has a route to {_some(accelerator['networks'])}, so nothing moves."
        yield Finding(
            Level.WARNING, "accelerator_no_underlay", message, f"{_LIST}  # the hosts' own networks"
        )
    yield from _explain("accelerator_device", accelerator["left_alone"], "device")
    yield from _check_neighbours(accelerator)
    peers = [peer for peer in accelerator["peers"] if only is None or peer["remote"] == str(only)]
    yield from _explain("accelerator_fallback", peers, "remote")


def with_accelerators_drops(report: Report) -> Report:
    """For the check of the drop counters, which have the same causes in both."""
    if not (accelerator := report.get("accelerator")):
        return report
    drops: Counter[str] = Counter(report["drops"])
    counters = dict(report["counters"])
    drops.update(accelerator["drops"])
    counters["rx_segments"] += sum(peer["counters"]["rx_packets"] for peer in accelerator["peers"])
    return {**report, "drops": dict(drops), "counters": counters}


def _check_neighbours(accelerator: Mapping[str, Any]) -> Iterator[Finding]:
    by_device: dict[str, list[str]] = {device: [] for device in accelerator["removals"]}
    for each in accelerator["neighbours"]:
        by_device.setdefault(each["device"], []).append(f"{each['program']} at {each['hook']}")
    is_stuck = accelerator["missed_frames"] and not any(
        each["counters"]["tx_packets"] for each in accelerator["peers"]
    )
    for device, programs in by_device.items():
        sentences = [f"{device} has other programs too: {', '.join(programs)}."] * bool(programs)
        if removals := accelerator["removals"].get(device):
            sentences.append(f"The accelerator had to put its programs back on {device} {removals} times.")
        if is_stuck and programs:
            sentences.append(
                "No frame has gone as STT. One that ends the chain at egress keeps the real tunnel in use."
            )
        level = Level.WARNING if is_stuck and programs else Level.NOTE
        yield Finding(level, "accelerator_neighbour", " ".join(sentences), f"bpftool net show dev {device}")
    if is_stuck and not by_device:
        message = (
            "No large frame has reached the underlay as the tunnel built it. "
            "IPsec, a firewall rule or a queue on the tunnel's device takes them."
        )
        yield Finding(Level.NOTE, "accelerator_missed", message)


def _explain(finding: str, entries: Sequence[Mapping[str, Any]], name_field: str) -> Iterator[Finding]:
    by_reason: dict[str | None, list[Mapping[str, Any]]] = {}
    for entry in entries:
        by_reason.setdefault(entry["reason"], []).append(entry)
    for reason, group in by_reason.items():
        names = list(dict.fromkeys(entry[name_field] for entry in group))
        if reason is None:
            yield passed(f"Accelerated: {_some(names)}.")
            continue
        level, advice, fix = _REMEDIES.get(reason, (Level.NOTE, "", None))
        cause = f"{'For each, ' * (len(names) > 1)}{group[0]['problem']}."
        message = f"Not accelerated: {_some(names)}. {cause[0].upper()}{cause[1:]} {advice}".rstrip()
        yield Finding(level, finding, message, fix and fix.replace("NAME", names[0]))


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + f" and {rest} more" * (rest > 0)
