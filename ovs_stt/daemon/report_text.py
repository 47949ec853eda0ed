"""The report as `ovs-stt show` prints it: a block for the daemon, then one for each port."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Final

from ovs_stt.daemon.report import port_problem
from ovs_stt.engine.spec import DEFAULT_DST_PORT

_MAX_PEER_LINES: Final = 50


def render_report(report: Mapping[str, Any], drop_reasons: Mapping[str, str]) -> str:
    accelerator = (
        [_block(_accelerator_lines(report["accelerator"], drop_reasons))] if report.get("accelerator") else []
    )
    return "\n".join([_block(_daemon_lines(report, drop_reasons)), *accelerator, *_port_blocks(report)])


def render_ports(report: Mapping[str, Any]) -> str:
    return "\n".join(_port_blocks(report))


def render_brief(report: Mapping[str, Any]) -> str:
    """One line for each port, after the daemon's faults."""
    errors = report["ovs"]["errors"]
    rows = {name: [name, *"-----", _refusal(name, error)] for name, error in errors.items()}
    for port in report["ports"]:
        keys = dict.fromkeys(_key(port[way]).partition(" ")[0] for way in ("in_key", "out_key"))
        counts = [str(port["counters"][f"{way}_packets"]) for way in ("rx", "tx")]
        dropped = str(port["counters"]["rx_dropped"] + port["counters"]["tx_dropped"])
        name = port["name"]
        state = _refusal(name, errors[name]) if name in errors else port_problem(port) or "up"
        rows[name] = [name, port["remote"], "/".join(keys), *counts, dropped, state]
    table = [["PORT", "PEER", "KEY", "RECEIVED", "SENT", "DROPPED", "STATE"], *sorted(rows.values())]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    return "".join(f"{line}\n" for line in [*(f"error: {fault}" for fault in report["faults"]), *lines])


def _refusal(name: str, error: str) -> str:
    return f"refused: {error.removeprefix(f'{name}: ')}"


def _port_blocks(report: Mapping[str, Any]) -> Iterator[str]:
    errors = report["ovs"]["errors"]
    for port in report["ports"]:
        yield _block(_port_lines(port, errors.get(port["name"])))
    for name in sorted(errors.keys() - {port["name"] for port in report["ports"]}):
        yield f"port: {name}\n  error: {errors[name]}\n"


def _block(lines: Iterator[str]) -> str:
    return "\n  ".join(lines) + "\n"


def _daemon_lines(report: Mapping[str, Any], drop_reasons: Mapping[str, str]) -> Iterator[str]:
    counters, ovs = report["counters"], report["ovs"]
    yield f"daemon: ovs-stt {report['version']}, pid {report['pid']}"
    for fault in report["faults"]:
        yield f"error: {fault}"
    if not report["serves_ports"]:
        return
    yield f"open vswitch: {'connected through the relay' if ovs['switch_connected'] else 'not connected'}"
    yield f"listening on: {', '.join(report['underlays']) or 'no device'}"
    yield f"allowed senders: {', '.join(report['allow']) or 'any'}"
    yield f"segments: {counters['rx_segments']} received, {counters['tx_segments']} sent"
    yield f"tso frames: {counters['tx_tso_frames']} sent"
    yield f"slow path: {_count(counters['slow_path_segments'], 'segment')}"
    if counters["bypassed_frames"]:
        yield f"local bypass: {_count(counters['bypassed_frames'], 'frame')}"

    yield from _drop_lines(report["drops"], drop_reasons)
    for stray in report["strays"]:
        yield (
            f"matched no port: {_count(stray['frames'], 'frame')} from {stray['remote']} "
            f"to {stray['local']} port {stray['dst_port']}, key {_key(stray['key'])}"
        )
    for refusal in report["refused_senders"][:_MAX_PEER_LINES]:
        yield (
            f"refused by the firewall: {_count(refusal['packets'], 'packet')} from {refusal['remote']} "
            f"to {refusal['local']} port {refusal['dst_port']} on {refusal['device']}"
        )
        yield f"  to accept them: {refusal['rule']}"
    yield from _flow_peer_lines(report)


def _drop_lines(counts: Mapping[str, int], drop_reasons: Mapping[str, str]) -> Iterator[str]:
    drops = {reason: count for reason, count in counts.items() if count}
    yield "drops:" if drops else "drops: none"
    for reason in sorted(drops, key=lambda reason: -drops[reason]):
        yield f"  {reason}: {drops[reason]} ({drop_reasons[reason].rstrip('.')})"


def _flow_peer_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """The peers that flows have chosen. The others appear with their ports."""
    facts: dict[str, list[str]] = {}
    for path in report["paths"]:
        facts.setdefault(path["remote"], []).append(_path(path))
    for peer in report["peers"]:
        counts = f"{_count(peer['rx_packets'], 'packet')} received, {peer['tx_packets']} sent"
        facts.setdefault(peer["remote"], []).append(counts)
    for port in report["ports"]:
        facts.pop(port["remote"], None)
    for remote in list(facts)[:_MAX_PEER_LINES]:
        yield f"peer {remote}: {'; '.join(facts[remote])}"
    if len(facts) > _MAX_PEER_LINES:
        yield f"and {_count(len(facts) - _MAX_PEER_LINES, 'more peer')}: `ovs-stt show --json` lists all"


def _accelerator_lines(accelerator: Mapping[str, Any], drop_reasons: Mapping[str, str]) -> Iterator[str]:
    networks = ", ".join(accelerator["networks"]) or "off"
    yield f"accelerator: {networks}{', draining' * accelerator['draining']}"
    if accelerator["error"]:
        yield f"error: {accelerator['error']}"
    yield f"devices: {', '.join(accelerator['devices']) or 'none'}"
    yield f"underlay: {', '.join(accelerator['underlays']) or 'no device leads to these networks'}"
    for each in accelerator["left_alone"][:_MAX_PEER_LINES]:
        yield f"{each['device']}: left alone, since {each['problem']}"
    if missed := accelerator["missed_frames"]:
        yield f"dropped, encrypted, queued or changed before the underlay: {_count(missed, 'large frame')}"
    yield from _drop_lines(accelerator["drops"], drop_reasons)
    if accelerator["userspace_ports"]:
        yield f"left alone on the userspace datapath: {_count(len(accelerator['userspace_ports']), 'port')}"
    peers = sorted(accelerator["peers"], key=lambda peer: not peer["reason"])
    for peer in peers[:_MAX_PEER_LINES]:
        state, counters = peer["state"], peer["counters"]
        if peer["problem"]:
            state = f"real tunnel, since {peer['problem']}"
        yield f"peer {peer['remote']}, {peer['type']} {peer['udp_port']}: {state}"
        unsupported = counters["unsupported_packets"]
        yield (
            f"  as STT: {_size(counters['tx_bytes'])} sent, {_size(counters['rx_bytes'])} received; "
            f"real tunnel: {_size(counters['fallback_bytes'])} of large frames sent"
            + f", and {_count(unsupported, 'frame')} that STT cannot describe"
            * bool(unsupported)
        )
    if len(peers) > _MAX_PEER_LINES:
        yield f"and {_count(len(peers) - _MAX_PEER_LINES, 'more peer')}: `ovs-stt show --json` lists all"


def _port_lines(port: Mapping[str, Any], error: str | None) -> Iterator[str]:
    yield f"port: {port['name']}"
    yield f"type: {port['kind']}, made by {'ovs-vsctl' if port['owner'] == 'ovs' else 'ovs-stt link'}"
    if error:
        yield f"error: {error}"
    if not port["attached"]:
        yield f"state: device {port['device']} is down or missing"
    yield f"peer: {port['remote']}"
    if port["local"] is not None:
        yield f"local: {port['local']}"
    if port["in_key"] == port["out_key"]:
        yield f"key: {_key(port['in_key'])}"
    else:
        yield f"key: {_key(port['in_key'])} in, {_key(port['out_key'])} out"
    if options := ", ".join(_options(port)):
        yield f"options: {options}"
    if port["path"]:
        yield f"path: {_path(port['path'])}"
    counters = port["counters"]
    for label, way in (("received", "rx"), ("sent", "tx")):
        dropped = f", {counters[f'{way}_dropped']} dropped" if counters[f"{way}_dropped"] else ""
        packets = _count(counters[f"{way}_packets"], "packet")
        yield f"{label}: {packets}, {_size(counters[f'{way}_bytes'])}{dropped}"


def _options(port: Mapping[str, Any]) -> Iterator[str]:
    for field, default in (("dst_port", DEFAULT_DST_PORT), ("ttl", 64), ("tos", 0), ("mark", None)):
        if port[field] != default:
            yield f"{field} {port[field]}"
    if not port["dont_fragment"]:
        yield "df off"
    if port["local_bypass"]:
        yield "local_bypass"


def _path(path: Mapping[str, Any]) -> str:
    if path["problem"]:
        return f"unusable: {path['problem']}"
    carrier = "" if path["carrier_up"] else ", link down"
    return f"from {path['local']} on {path['device']}, mtu {path['mtu']}{carrier}"


def _key(key: str) -> str:
    """People write small keys in decimal and wide ones in hex."""
    if key == "flow" or int(key, 16) >= 2**32:
        return key
    return str(int(key, 16)) if int(key, 16) < 10 else f"{int(key, 16)} ({key})"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _size(size: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{size / 1024**power:.2f} {unit}"
    return f"{size} B"
