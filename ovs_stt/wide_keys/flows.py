"""The helper bridge's flows, which join a key's two halves. bpf/ports/helper.h prepares the frames."""

from __future__ import annotations

import itertools
import struct
from typing import Final, NamedTuple

from ovs_stt.engine.key_path import KeyForm
from ovs_stt.engine.spec import WIDE_KEY_ID, WIDE_KEY_OPTION
from ovs_stt.ovs import openflow as of

# The Geneve options that the bridge maps, from tun_metadata0 on.
OPTIONS: Final = (WIDE_KEY_OPTION,)

# From `enum label`: the first byte of the destination address picks the flow. Its top bit marks a probe.
_BASE, _IPV6, _FROM_THIS_HOST, _FORM_SHIFT, _LABEL_MASK = 0x02, 0x04, 0x08, 4, 0x7F
_MOVE, _LOAD, _PUSH, _POP = 6, 7, 27, 28
_IN_PORT: Final = 0xFFF8


class _Field(NamedTuple):
    """One of Nicira's fields."""

    number: int
    size: int

    @property
    def header(self) -> bytes:
        return struct.pack("!HBB", 1, self.number << 1, self.size)

    @property
    def bits(self) -> int:
        return 8 * self.size


_TUN_ID, _MARK = _Field(16, 8), _Field(33, 4)
_WIDE_KEY = _Field(40, 8)
# Source and destination. A flow touches one family only, since the kernel refuses a mask with both.
_IPV4_ENDS, _IPV6_ENDS = (_Field(31, 4), _Field(32, 4)), (_Field(109, 16), _Field(110, 16))


def _move(source: _Field, destination: _Field, bits: int, to_bit: int = 0) -> bytes:
    return of.nicira_action(_MOVE, struct.pack("!HHH", bits, 0, to_bit) + source.header + destination.header)


def _load(value: int, field: _Field) -> bytes:
    return of.nicira_action(_LOAD, struct.pack("!H4sQ", field.bits - 1, field.header, value))


def _stack(action: int, field: _Field) -> bytes:
    return of.nicira_action(action, struct.pack("!H4sH", 0, field.header, field.bits))


_JOIN_KEY: Final = {
    KeyForm.TUN_ID: _move(_MARK, _TUN_ID, 32, to_bit=32),
    KeyForm.OPTION: _move(_TUN_ID, _WIDE_KEY, 32)
    + _move(_MARK, _WIDE_KEY, 32, to_bit=32)
    + _load(WIDE_KEY_ID, _TUN_ID),
}


def _flow(form: KeyForm, ipv6: bool, from_this_host: bool) -> of.FlowEntry:
    label = _BASE | form << _FORM_SHIFT | _IPV6 * ipv6 | _FROM_THIS_HOST * from_this_host
    source, destination = _IPV6_ENDS if ipv6 else _IPV4_ENDS
    addresses = _move(source, destination, source.bits)
    if not from_this_host:
        addresses = _stack(_PUSH, destination) + addresses + _stack(_POP, source)
    match = of.masked_ethernet_destination(bytes([label]) + bytes(5), bytes([_LABEL_MASK]) + bytes(5))
    return of.FlowEntry(0xFFFF, match, _JOIN_KEY[form] + addresses + _load(0, _MARK) + of.output(_IN_PORT))


FLOWS: Final = tuple(itertools.starmap(_flow, itertools.product(KeyForm, (False, True), (False, True))))
