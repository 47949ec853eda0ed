"""Matches and actions for a bridge's STT port, under keys of up to 64 bits.

The switch sees the port as a Geneve port, whose ID has 24 bits. A wider key travels in a Geneve option,
with `ESCAPE` in tun_id. That form works on both datapaths.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from functools import lru_cache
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
        from_peer = fields.TUN_SRC[peer.version].equals(int(peer)) if peer else b""
        return fields.IN_PORT.equals(self.number) + _encode_key(key, self.option)[0] + from_peer

    def send(self, key: int, *peers: IPv4Address | IPv6Address) -> bytes:
        """Actions that send a copy of the frame to each peer."""
        actions, version = [_encode_key(key, self.option)[1]], None
        for peer in peers:
            if version and version != peer.version:
                actions.append(set_field(fields.TUN_DST[version], 0))
            version = peer.version
            actions += set_field(fields.TUN_DST[version], int(peer)), output(self.number)
        return b"".join(actions)


# A large site has hundreds of thousands of flows, and few keys on each switch.
@lru_cache(maxsize=4096)
def _encode_key(key: int, option: fields.Field | None) -> tuple[bytes, bytes]:
    """Returns the fields that match the key, and the actions that set it."""
    if not is_wide(key):
        return fields.TUN_ID.equals(key), set_field(fields.TUN_ID, key)
    if option is None:
        raise ValueError(UNMAPPED)
    return (
        fields.TUN_ID.equals(ESCAPE) + option.equals(key),
        set_field(fields.TUN_ID, ESCAPE) + set_field(option, key),
    )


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
