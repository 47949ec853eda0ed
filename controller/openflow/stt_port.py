"""Matches and actions for a bridge's STT port, under keys of up to 64 bits.

The switch sees the port as a Geneve port, whose ID has 24 bits. A wider key travels in a Geneve option,
with `ESCAPE` in tun_id. That form works on both datapaths.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from ipaddress import IPv4Address, IPv6Address
from typing import Final, NamedTuple

from . import fields, messages
from .actions import output, set_field
from .messages import Message, TlvMapping

ESCAPE: Final = 0xFFFFFF
_OPTION: Final = (0xFFFF, 0xD3, 8)  # class, type, size

UNMAPPED: Final = (
    f"keys from {ESCAPE:#x} up stay on this host, because the bridge cannot map Geneve option "
    "{class=0xffff,type=0xd3,len=8}; make room, or remove a mapping of another length, "
    "with `ovs-ofctl del-tlv-map`"
)


def is_wide(key: int) -> bool:
    return key >= ESCAPE


def find_number(ports: Mapping[int, str], name: str) -> int | None:
    """OpenFlow does not show a port's type, so the STT port is known by its name."""
    return next((number for number, each in ports.items() if each == name), None)


class SttPort(NamedTuple):
    number: int
    # The field that shows the option, if the bridge has one.
    option: fields.Field | None = None

    def carries(self, key: int) -> bool:
        return self.option is not None or not is_wide(key)

    def match(self, key: int, peer: IPv4Address | IPv6Address | None = None) -> bytes:
        """For frames that arrive under `key`, from `peer` or from anyone."""
        has_key = b"".join(field.equals(value) for field, value in self._key_fields(key))
        from_peer = fields.TUN_SRC[peer.version].equals(int(peer)) if peer else b""
        return fields.IN_PORT.equals(self.number) + has_key + from_peer

    def send(self, key: int, *peers: IPv4Address | IPv6Address) -> bytes:
        """Actions that send a copy of the frame to each peer."""
        actions = [set_field(field, value) for field, value in self._key_fields(key)]
        for previous, peer in zip((*peers[:1], *peers), peers, strict=False):
            if previous.version != peer.version:
                actions.append(set_field(fields.TUN_DST[previous.version], 0))
            actions += set_field(fields.TUN_DST[peer.version], int(peer)), output(self.number)
        return b"".join(actions)

    def _key_fields(self, key: int) -> list[tuple[fields.Field, int]]:
        if not is_wide(key):
            return [(fields.TUN_ID, key)]
        if self.option is None:
            raise ValueError(UNMAPPED)
        return [(fields.TUN_ID, ESCAPE), (self.option, key)]


def map_option() -> Generator[list[Message], list[Message], fields.Field | None]:
    """Yields requests and is sent their replies. Returns the option's field, whoever mapped it."""
    mappings = messages.parse_tlv_mappings((yield [messages.list_tlv_mappings()]))
    free = set(range(fields.TUN_METADATA_FIELDS)) - {mapping.field_index for mapping in mappings}
    if _find_field(mappings) is None and free:
        # The highest, since people and OVN count up from 0.
        mapping = TlvMapping(*_OPTION, max(free))
        replies = yield [messages.add_tlv_mapping(mapping), messages.list_tlv_mappings()]
        mappings = messages.parse_tlv_mappings(replies)
    return _find_field(mappings)


def _find_field(mappings: Sequence[TlvMapping]) -> fields.Field | None:
    for mapping in mappings:
        if mapping[:3] == _OPTION:
            return fields.tun_metadata(mapping.field_index, mapping.size)
    return None
