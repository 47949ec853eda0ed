"""Match fields (OXM), with Open vSwitch's extensions. See ovs-fields(7)."""

from __future__ import annotations

import struct
from typing import Final

_BASIC: Final = 0x8000
_PACKET_REGISTERS: Final = 0x8001
_NICIRA: Final = 0x0001

# The value and the mask of each field, by `Field.number`.
Match = dict[int, tuple[int, int]]


class Field:
    def __init__(self, oxm_class: int, number: int, size: int) -> None:
        self.size = size
        # With its class. The same with a mask and without.
        self.number = oxm_class << 7 | number
        self.header = struct.pack("!HBB", oxm_class, number << 1, size)
        self._masked_header = struct.pack("!HBB", oxm_class, number << 1 | 1, size * 2)

    def equals(self, value: int) -> bytes:
        return self.header + value.to_bytes(self.size)

    def masked(self, value: int, mask: int) -> bytes:
        return self._masked_header + value.to_bytes(self.size) + mask.to_bytes(self.size)


IN_PORT: Final = Field(_BASIC, 0, 4)
METADATA: Final = Field(_BASIC, 2, 8)
ETH_DST: Final = Field(_BASIC, 3, 6)
ETH_SRC: Final = Field(_BASIC, 4, 6)
ETH_TYPE: Final = Field(_BASIC, 5, 2)
VLAN_VID: Final = Field(_BASIC, 6, 2)
IP_PROTO: Final = Field(_BASIC, 10, 1)
UDP_SRC: Final = Field(_BASIC, 15, 2)
UDP_DST: Final = Field(_BASIC, 16, 2)
ARP_SPA: Final = Field(_BASIC, 22, 4)
ARP_SHA: Final = Field(_BASIC, 24, 6)
ICMPV6_TYPE: Final = Field(_BASIC, 29, 1)
ICMPV6_CODE: Final = Field(_BASIC, 30, 1)
ND_TARGET: Final = Field(_BASIC, 31, 16)
ND_SLL: Final = Field(_BASIC, 32, 6)
ND_TLL: Final = Field(_BASIC, 33, 6)
TUN_ID: Final = Field(_BASIC, 38, 8)
IP_FRAG: Final = Field(_NICIRA, 26, 1)
IP_TTL: Final = Field(_NICIRA, 29, 1)
# By IP version.
IP_SRC: Final = {4: Field(_BASIC, 11, 4), 6: Field(_BASIC, 26, 16)}
TUN_SRC: Final = {4: Field(_NICIRA, 31, 4), 6: Field(_NICIRA, 109, 16)}
TUN_DST: Final = {4: Field(_NICIRA, 32, 4), 6: Field(_NICIRA, 110, 16)}

VLAN_PRESENT: Final = 0x1000
TUN_METADATA_FIELDS: Final = 64


def reg(index: int) -> Field:
    return Field(_NICIRA, index, 4)


def xreg(index: int) -> Field:
    """Two 32-bit registers as one, from reg(2 * index)."""
    return Field(_PACKET_REGISTERS, index, 8)


def xxreg(index: int) -> Field:
    """Four 32-bit registers as one, from reg(4 * index)."""
    return Field(_NICIRA, 111 + index, 16)


def tun_metadata(index: int, size: int) -> Field:
    return Field(_NICIRA, 40 + index, size)


def parse_fields(data: bytes) -> dict[bytes, int]:
    """The value of each field in a match, by `Field.header`."""
    found = {}
    offset = 0
    while offset < len(data):
        end = offset + 4 + data[offset + 3]
        found[data[offset : offset + 4]] = int.from_bytes(data[offset + 4 : end])
        offset = end
    return found


def parse_match(data: bytes) -> Match:
    found = {}
    for header, body in parse_fields(data).items():
        number, has_mask = divmod(int.from_bytes(header[:3]), 2)
        found[number] = divmod(body, 1 << header[3] * 4) if has_mask else (body, -1)
    return found
