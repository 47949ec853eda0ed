"""Decoded frames as JSON values and as lines of text."""

from ipaddress import ip_address
from typing import Any

from ovs_stt.decode.decoder import Decoded, Problem
from ovs_stt.decode.pcap import NANOSECONDS
from ovs_stt.protocol import FrameFlags, Marking, OverlayKind

_VLAN_TYPES = (0x8100, 0x88A8)
_ETHERTYPES = {0x0806: "ARP", 0x88CC: "LLDP"}
_PROTOCOLS = {1: "ICMP", 6: "TCP", 17: "UDP", 58: "ICMPv6", 132: "SCTP"}
_WITH_PORTS = (6, 17, 132)
_CE = 3


def frame_as_json(decoded: Decoded) -> dict[str, Any]:
    frame = decoded.frame
    tunnel, header = frame.tunnel, frame.header
    return {
        "packet": decoded.packet,
        "time": decoded.time_ns / NANOSECONDS,
        "src": str(tunnel.src),
        "dst": str(tunnel.dst),
        "src_port": tunnel.src_port,
        "dst_port": tunnel.dst_port,
        "tos": tunnel.tos,
        "ttl": tunnel.ttl,
        # A string, because many JSON readers round numbers above 2**53.
        "key": hex(tunnel.key),
        "accelerated": tunnel.marking
        and {
            "kind": tunnel.marking.kind.name.lower(),
            "udp_port": tunnel.marking.udp_port,
            "vni": _vni(tunnel.marking),
        },
        "frame_id": frame.frame_id,
        "segments": frame.segments,
        "length": len(frame.data),
        "flags": [str(flag.name).lower() for flag in header.flags],
        "l4_offset": header.l4_offset,
        "mss": header.mss,
        "vlan": None if header.vlan is None else {"id": header.vlan & 0x0FFF, "priority": header.vlan >> 13},
        "checksum": decoded.checksum,
        "truncated": decoded.truncated,
        "drop": decoded.drop and decoded.drop.reason,
        "inner": _inner_summary(frame.data[: decoded.captured]),
    }


def problem_as_json(problem: Problem) -> dict[str, Any]:
    return {
        "packet": problem.packet,
        "time": problem.time_ns / NANOSECONDS,
        "reason": problem.reason,
        "detail": problem.detail,
    }


def as_line(event: Decoded | Problem, start_ns: int) -> str:
    text = _frame_text(event) if isinstance(event, Decoded) else f"{event.reason}: {event.detail}"
    return f"{event.packet:6} {(event.time_ns - start_ns) / NANOSECONDS:10.6f}  {text}"


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _frame_text(decoded: Decoded) -> str:
    frame = decoded.frame
    tunnel, header = frame.tunnel, frame.header
    words = [f"{tunnel.src} > {tunnel.dst} key {tunnel.key:#x} id {frame.frame_id}"]
    if marking := tunnel.marking:
        if marking.kind is OverlayKind.MESSAGE:
            return f"{tunnel.src} > {tunnel.dst} accelerator's message, {plural(len(frame.data), 'byte')}"
        name = f"{marking.kind.name.lower()} vni {_vni(marking)} for udp {marking.udp_port}"
        words = [f"{tunnel.src} > {tunnel.dst} {name} id {frame.frame_id}"]
    if header.vlan is not None:
        words.append(f"vlan {header.vlan & 0x0FFF}")
    words.append(f"{plural(len(frame.data), 'byte')} in {plural(frame.segments, 'segment')}")
    if FrameFlags.PARTIAL in header.flags:
        words.append(f"mss {header.mss}" if header.mss else "partial checksum")
    if tunnel.tos & _CE == _CE:
        words.append("CE")
    if decoded.truncated:
        words.append("truncated")
    text = f"{', '.join(words)}: {_inner_summary(frame.data[: decoded.captured])}"
    return f"{text} [{decoded.drop}]" if decoded.drop else text


def _vni(marking: Marking) -> int | None:
    """VXLAN and Geneve keep it in the same place."""
    return int.from_bytes(marking.headers[12:15]) if marking.headers else None


def _inner_summary(data: bytes) -> str:
    """Enough to recognise the flow. `--write` is for anything more."""
    if len(data) < 14:
        return "no Ethernet header"
    at = 12
    while (ethertype := int.from_bytes(data[at : at + 2])) in _VLAN_TYPES:
        at += 4
    ip = data[at + 2 : at + 66]
    if ethertype == 0x0800 and len(ip) >= 20:
        later_fragment = int.from_bytes(ip[6:8]) & 0x1FFF
        return _flow(ip[9], ip[12:16], ip[16:20], b"" if later_fragment else ip[(ip[0] & 0x0F) * 4 :])
    if ethertype == 0x86DD and len(ip) >= 40:
        return _flow(ip[6], ip[8:24], ip[24:40], ip[40:])
    name = _ETHERTYPES.get(ethertype, f"EtherType {ethertype:#06x}")
    return f"{name} {data[6:12].hex(':')} > {data[:6].hex(':')}"


def _flow(protocol: int, src: bytes, dst: bytes, l4: bytes) -> str:
    ends = [str(ip_address(src)), str(ip_address(dst))]
    if protocol in _WITH_PORTS and len(l4) >= 4:
        form = "{}:{}" if len(src) == 4 else "[{}]:{}"
        ends = [form.format(ends[0], int.from_bytes(l4[:2])), form.format(ends[1], int.from_bytes(l4[2:4]))]
    return f"{_PROTOCOLS.get(protocol, f'IP protocol {protocol}')} {ends[0]} > {ends[1]}"
