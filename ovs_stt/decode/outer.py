"""Finding a segment in a captured packet, which may have been cut short or left for a NIC to finish."""

from collections.abc import Container, Hashable
from dataclasses import dataclass

from ovs_stt.decode.pcap import ETHERNET, Packet
from ovs_stt.protocol import Segment, checksum

_LINUX_COOKED, _LINUX_COOKED_2 = 113, 276
# Where the EtherType is, and how long the link header.
_TYPED_LINKS = {ETHERNET: (12, 14), _LINUX_COOKED: (14, 16), _LINUX_COOKED_2: (0, 20)}
_RAW_IP_LINKS = (12, 14, 101, 228, 229)
_VLAN_TYPES = (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_IP_TYPES = (b"\x08\x00", b"\x86\xdd")
_TCP = 6
# The source port and flags of the SYNs with which the engine asks its own host's firewall.
_FIREWALL_SYN = b"\xbf\xff", b"\x02"
_TCP_LENGTH = 20

LINK_TYPES = frozenset((*_TYPED_LINKS, *_RAW_IP_LINKS))


class HeadersCut(Exception):
    """The packet is addressed to an STT port, but the capture kept too little of it."""


@dataclass(frozen=True, slots=True)
class CapturedSegment:
    # What the capture left out of the payload is filled with zeros.
    segment: Segment
    # How much of the payload is real.
    captured: int
    # "good", "offloaded" or "unchecked".
    checksum: str


def capture_point(packet: Packet) -> Hashable | None:
    """What tells apart the devices and hops at which one packet was captured. None if the file does not."""
    if packet.link_type == _LINUX_COOKED:
        return None
    # The newer header of `any` names the device. Ethernet's addresses and tags differ from hop to hop.
    return packet.interface, packet.data[: len(packet.data) - len(ip_packet(packet))]


def find_segment(packet: Packet, ports: Container[int], verify: bool) -> CapturedSegment | None:
    """None for other traffic. Raises `Drop` or `HeadersCut` for STT that cannot be read."""
    ip = ip_packet(packet)
    tcp = _tcp_offset(ip)
    if tcp is None or len(ip) < tcp + 4 or int.from_bytes(ip[tcp + 2 : tcp + 4]) not in ports:
        return None
    if (ip[tcp : tcp + 2], ip[tcp + 13 : tcp + 14]) == _FIREWALL_SYN:
        return None
    lost = packet.length - len(packet.data)
    if lost and len(ip) < tcp + _TCP_LENGTH:
        raise HeadersCut
    whole = bytearray(ip + bytes(min(lost, 0xFFFF)))
    length = _complete_ip_header(whole, tcp)
    missing = max(length - len(ip), 0)
    if _is_unfinished(whole, tcp, length):
        verdict = "offloaded"
    else:
        verdict = "good" if verify and not missing else "unchecked"
    segment = Segment.parse(whole, verified=verdict != "good")
    return CapturedSegment(segment, max(len(segment.payload) - missing, 0), verdict)


def ip_packet(packet: Packet) -> bytes:
    """What follows the link header. Empty unless that is IP."""
    data = packet.data
    if packet.link_type in _RAW_IP_LINKS:
        return data
    type_at, start = _TYPED_LINKS[packet.link_type]
    while data[type_at : type_at + 2] in _VLAN_TYPES:
        type_at, start = start + 2, start + 4
    return data[start:] if data[type_at : type_at + 2] in _IP_TYPES else b""


def _tcp_offset(ip: bytes) -> int | None:
    if len(ip) >= 20 and ip[0] >> 4 == 4 and ip[9] == _TCP:
        later_fragment = int.from_bytes(ip[6:8]) & 0x1FFF
        return None if later_fragment else max((ip[0] & 0x0F) * 4, 20)
    return 40 if len(ip) >= 40 and ip[0] >> 4 == 6 and ip[6] == _TCP else None


def _complete_ip_header(ip: bytearray, tcp: int) -> int:
    """Fill in the fields that some senders leave 0 for their NIC. Returns the packet's length."""
    ipv4 = ip[0] >> 4 == 4
    field, base = (slice(2, 4), 0) if ipv4 else (slice(4, 6), 40)
    no_length = not any(ip[field])
    if no_length and len(ip) - base <= 0xFFFF:
        ip[field] = (len(ip) - base).to_bytes(2)
    if ipv4 and (no_length or not any(ip[10:12])):
        ip[10:12] = bytes(2)
        ip[10:12] = checksum(ip[:tcp]).to_bytes(2)
    return base + int.from_bytes(ip[field])


def _is_unfinished(ip: bytearray, tcp: int, length: int) -> bool:
    """Whether the checksum field holds only the pseudo-header's sum, as before TSO and after GRO."""
    addresses = ip[12:20] if ip[0] >> 4 == 4 else ip[8:40]
    field = int.from_bytes(ip[tcp + 16 : tcp + 18])
    # Linux counts the length in, and Windows does not.
    return any(field ^ 0xFFFF == checksum(addresses, _TCP + counted) for counted in (length - tcp, 0))
