"""Requests to a switch, and its replies."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from .actions import NICIRA

VERSION: Final = 4
ERROR: Final = 1
EXPERIMENTER: Final = 4
FEATURES_REPLY: Final = 6
PACKET_OUT: Final = 13
FLOW_MOD: Final = 14
GROUP_MOD: Final = 15
MULTIPART_REQUEST: Final = 18
MULTIPART_REPLY: Final = 19
BARRIER_REQUEST: Final = 20
BARRIER_REPLY: Final = 21

ALL_TABLES: Final = 0xFF
ARRIVAL_PORT: Final = 0xFFFFFFF8
LOCAL_PORT: Final = 0xFFFFFFFE
WHOLE_COOKIE: Final = 2**64 - 1

_CONTROLLER_PORT: Final = 0xFFFFFFFD
_ANY: Final = 0xFFFFFFFF
_FLOW_STATS: Final = 1
_AGGREGATE_STATS: Final = 2
_TLV_TABLE_MOD: Final = 24
_TLV_TABLE_REQUEST: Final = 25
_TLV_TABLE_REPLY: Final = 26

_HEADER: Final = struct.Struct("!BBHI")
_FLOW_MOD: Final = struct.Struct("!QQBBHHHIIIH2x")
_FLOW_ENTRY: Final = struct.Struct("!HB9xH10xQQ8x2xH")
_TLV_MAPPING: Final = struct.Struct("!HBBH2x")


class Message(NamedTuple):
    kind: int
    body: bytes = b""


class Flow(NamedTuple):
    table: int
    priority: int
    match: bytes
    instructions: bytes = b""


class FlowEntry(NamedTuple):
    """A flow as the switch reports it."""

    table: int
    cookie: int
    match: bytes
    instructions: bytes
    packets: int
    priority: int


class TlvMapping(NamedTuple):
    """A Geneve option that a bridge shows as tun_metadata<field_index>."""

    option_class: int
    option_type: int
    size: int
    field_index: int


def pack(messages: Iterable[Message], xid: int) -> bytes:
    return b"".join(
        _HEADER.pack(VERSION, kind, _HEADER.size + len(body), xid) + body for kind, body in messages
    )


def pack_match(fields: bytes) -> bytes:
    length = 4 + len(fields)
    return struct.pack("!HH", 1, length) + fields + bytes(-length % 8)


def add_flow(flow: Flow, cookie: int) -> Message:
    """Replaces, in one step, a flow of the same table, priority and match."""
    head = _FLOW_MOD.pack(cookie, 0, flow.table, 0, 0, 0, flow.priority, _ANY, _ANY, _ANY, 0)
    return Message(FLOW_MOD, head + pack_match(flow.match) + flow.instructions)


def delete_flows(cookie: int, mask: int = WHOLE_COOKIE, match: bytes = b"", out_port: int = _ANY) -> Message:
    """Those that match at least on `match`, and that output to `out_port` if it is given."""
    head = _FLOW_MOD.pack(cookie, mask, ALL_TABLES, 3, 0, 0, 0, _ANY, out_port, _ANY, 0)
    return Message(FLOW_MOD, head + pack_match(match))


def packet_out(actions: bytes, frame: bytes) -> Message:
    return Message(PACKET_OUT, struct.pack("!IIH6x", _ANY, _CONTROLLER_PORT, len(actions)) + actions + frame)


def set_select_group(group_id: int, actions: bytes) -> Message:
    """Makes or replaces a select group of one bucket."""
    add_or_modify, select = 0x8000, 1
    bucket = struct.pack("!HHII4x", 16 + len(actions), 1, _ANY, _ANY) + actions
    return Message(GROUP_MOD, struct.pack("!HBxI", add_or_modify, select, group_id) + bucket)


def delete_group(group_id: int) -> Message:
    return Message(GROUP_MOD, struct.pack("!HBxI", 2, 0, group_id))


def _flow_query(kind: int, cookie: int, mask: int, table: int, match: bytes = b"") -> Message:
    query = struct.pack("!HH4xB3xII4xQQ", kind, 0, table, _ANY, _ANY, cookie, mask)
    return Message(MULTIPART_REQUEST, query + pack_match(match))


def list_flows(cookie: int, mask: int, table: int = ALL_TABLES, match: bytes = b"") -> Message:
    return _flow_query(_FLOW_STATS, cookie, mask, table, match)


def count_flows(cookie: int, mask: int, table: int = ALL_TABLES) -> Message:
    return _flow_query(_AGGREGATE_STATS, cookie, mask, table)


def list_tlv_mappings() -> Message:
    return Message(EXPERIMENTER, struct.pack("!II", NICIRA, _TLV_TABLE_REQUEST))


def add_tlv_mapping(mapping: TlvMapping) -> Message:
    return Message(
        EXPERIMENTER, struct.pack("!IIH6x", NICIRA, _TLV_TABLE_MOD, 0) + _TLV_MAPPING.pack(*mapping)
    )


def _multipart_bodies(replies: Iterable[Message], kind: int) -> Iterator[bytes]:
    for reply in replies:
        if reply.kind == MULTIPART_REPLY and reply.body.startswith(kind.to_bytes(2)):
            yield reply.body[8:]


def parse_flows(replies: Iterable[Message]) -> Iterator[FlowEntry]:
    for body in _multipart_bodies(replies, _FLOW_STATS):
        offset = 0
        while offset < len(body):
            length, table, priority, cookie, packets, match_length = _FLOW_ENTRY.unpack_from(body, offset)
            match_end = offset + _FLOW_ENTRY.size - 4 + match_length
            instructions = body[match_end + -match_length % 8 : offset + length]
            match = body[offset + _FLOW_ENTRY.size : match_end]
            yield FlowEntry(table, cookie, match, instructions, packets, priority)
            offset += max(length, _FLOW_ENTRY.size)


def parse_counts(replies: Iterable[Message]) -> tuple[int, int]:
    """The packets and the flows that `count_flows` found."""
    body = next(_multipart_bodies(replies, _AGGREGATE_STATS), b"")
    return int.from_bytes(body[:8]), int.from_bytes(body[16:20])


def parse_tlv_mappings(replies: Iterable[Message]) -> list[TlvMapping]:
    return [
        TlvMapping(*values)
        for kind, body in replies
        if kind == EXPERIMENTER and body.startswith(struct.pack("!II", NICIRA, _TLV_TABLE_REPLY))
        for values in _TLV_MAPPING.iter_unpack(body[24:])
    ]


def parse_errors(replies: Iterable[Message]) -> list[str]:
    return [
        "OpenFlow error type {}, code {}".format(*struct.unpack_from("!HH", body))
        for kind, body in replies
        if kind == ERROR
    ]
