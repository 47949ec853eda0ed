"""Actions and instructions, with Open vSwitch's extensions. See ovs-actions(7)."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Final

from .fields import Field

NICIRA: Final = 0x2320
_SET_FIELD: Final = 25
_EXPERIMENTER: Final = 0xFFFF
_REG_MOVE: Final = 6
_REG_LOAD: Final = 7
_RESUBMIT_TABLE: Final = 14
_LEARN_WITH_LIMIT: Final = 45
_GOTO_TABLE: Final = 1
_WRITE_METADATA: Final = 2
_APPLY_ACTIONS: Final = 4

PUSH_VLAN: Final = struct.pack("!HHH2x", 17, 8, 0x8100)
POP_VLAN: Final = struct.pack("!HH4x", 18, 8)


def _padded(kind: int, body: bytes) -> bytes:
    padding = -(4 + len(body)) % 8
    return struct.pack("!HH", kind, 4 + len(body) + padding) + body + bytes(padding)


def _nicira(subtype: int, body: bytes) -> bytes:
    return _padded(_EXPERIMENTER, struct.pack("!IH", NICIRA, subtype) + body)


def output(port: int) -> bytes:
    return struct.pack("!HHIH6x", 0, 16, port, 0)


def group(group_id: int) -> bytes:
    return struct.pack("!HHI", 22, 8, group_id)


# A large site sets the same few keys and addresses in hundreds of thousands of flows.
@lru_cache(maxsize=4096)
def set_field(field: Field, value: int) -> bytes:
    return _padded(_SET_FIELD, field.equals(value))


def move(source: Field, target: Field) -> bytes:
    """Copies all of `source` into the low bits of `target`."""
    return _nicira(_REG_MOVE, struct.pack("!HHH", source.size * 8, 0, 0) + source.header + target.header)


def resubmit(table: int) -> bytes:
    same_in_port = 0xFFF8
    return _nicira(_RESUBMIT_TABLE, struct.pack("!HB", same_in_port, table))


def learn(
    table: int,
    cookie: int,
    match: Sequence[Field],
    load: tuple[Field | int, Field] | None = None,
    *,
    idle_timeout: int = 0,
    hard_timeout: int = 0,
    limit: int = 0,
    result: Field | None = None,
) -> bytes:
    """Adds a flow that matches this packet's values of `match`. It may load a field or a constant.

    No flow is added while `table` holds `limit` flows with this cookie; bit 0 of `result` says whether
    there was room. The flows go when the last action that could have learned them does.
    """
    priority, delete_learned, write_result = 1, 2, 4
    from_constant, to_load = 1 << 13, 1 << 11
    flags = delete_learned | (write_result if result else 0)
    body = struct.pack("!HHHQHB5xI4x", idle_timeout, hard_timeout, priority, cookie, flags, table, limit)
    body += result.header if result else b""
    for field in match:
        body += struct.pack("!H", field.size * 8) + _whole(field) * 2
    if load is None:
        return _nicira(_LEARN_WITH_LIMIT, body)
    source, target = load
    if isinstance(source, int):
        body += struct.pack("!H", from_constant | to_load | target.size * 8) + source.to_bytes(target.size)
    else:
        body += struct.pack("!H", to_load | target.size * 8) + _whole(source)
    return _nicira(_LEARN_WITH_LIMIT, body + _whole(target))


def _whole(field: Field) -> bytes:
    """The field from bit 0, as the learn action names it."""
    return field.header + bytes(2)


def apply(*actions: bytes) -> bytes:
    body = b"".join(actions)
    return struct.pack("!HH4x", _APPLY_ACTIONS, 8 + len(body)) + body


def goto(table: int) -> bytes:
    return struct.pack("!HHB3x", _GOTO_TABLE, 8, table)


def write_metadata(value: int) -> bytes:
    return struct.pack("!HH4xQQ", _WRITE_METADATA, 24, value, 2**64 - 1)


def loaded_value(instructions: bytes, field: Field) -> int:
    """What a learned flow loads into a field. The switch reports it in parts of up to 64 bits."""
    value = 0
    for kind, instruction in _elements(instructions):
        for action_kind, action in _elements(instruction[4:] if kind == _APPLY_ACTIONS else b""):
            if action_kind == _EXPERIMENTER and action.startswith(struct.pack("!IH", NICIRA, _REG_LOAD)):
                position, header, part = struct.unpack_from("!H4sQ", action, 6)
                if header == field.header:
                    value |= part << (position >> 6)
    return value


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset < len(data):
        kind, length = struct.unpack_from("!HH", data, offset)
        yield kind, data[offset + 4 : offset + length]
        offset += max(length, 4)


def split(actions: bytes) -> list[bytes]:
    return [_padded(kind, body) for kind, body in _elements(actions)]
