"""What travels: the tunnel's values, the frame header, and the segments that carry a frame."""

import enum
import struct
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Final, NamedTuple, Self

from ovs_stt.protocol._checksum import TCP, Bytes, checksum, pseudo_header_sum, put16
from ovs_stt.protocol._drops import Drop, DropReason

Address = IPv4Address | IPv6Address

DEFAULT_PORT: Final = 7471

# Version, flags, L4 offset, kind, MSS, VLAN, key, UDP port. Kind and port are 0 in plain STT.
_FRAME_HEADER = struct.Struct("!BBBBHHQH")
_MARKED_VERSION = 0x81
_UDP_AND_TUNNEL_LENGTH = 16
_GENEVE_OPTIONS_AT = 8
_TAG_PRESENT = 0x1000
_KNOWN_FLAGS = 0x0F

FRAME_HEADER_LENGTH = _FRAME_HEADER.size

_IPV4 = struct.Struct("!BBHHHBBH8s")
_IPV6 = struct.Struct("!IHBB32s")
# Ports, frame length, offset, frame ID, data offset, flags, window, checksum, urgent pointer.
_TCP_LIKE = struct.Struct("!HHHHIBBHH2x")

_DONT_FRAGMENT = 0x4000
_FRAGMENT_BITS = 0x3FFF
_ACK = 0x10
_PSH = 0x08


def require_bits(name: str, value: int, bits: int) -> None:
    if not 0 <= value < 1 << bits:
        raise ValueError(f"{name} must be from 0 to {(1 << bits) - 1}, not {value}")


class OverlayKind(enum.IntEnum):
    VXLAN = 1
    GENEVE = 2
    # A question or an answer between two accelerators.
    MESSAGE = 4


@dataclass(frozen=True, slots=True)
class Marking:
    """Says that a frame is not plain STT, but stands for a packet of another tunnel."""

    kind: OverlayKind
    udp_port: int
    # Its UDP header and the tunnel's own, which stand between the frame header and the frame.
    headers: bytes = b""

    def __post_init__(self) -> None:
        require_bits("udp_port", self.udp_port, 16)


@dataclass(frozen=True, slots=True, kw_only=True)
class TunnelInfo:
    """The key and the outer header fields of one frame, in the direction it travels."""

    src: Address
    dst: Address
    key: int = 0
    src_port: int = 49152
    dst_port: int = DEFAULT_PORT
    # On sending, the two ECN bits come from the inner packet instead.
    tos: int = 0
    ttl: int = 64
    dont_fragment: bool = True
    marking: Marking | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.src, Address) and isinstance(self.dst, Address)):
            raise TypeError("src and dst must be IP addresses, as ipaddress.ip_address() makes them")
        if self.src.version != self.dst.version:
            raise ValueError(f"{self.src} and {self.dst} must be of the same IP version")
        require_bits("key", self.key, 64)
        require_bits("src_port", self.src_port, 16)
        require_bits("dst_port", self.dst_port, 16)
        require_bits("tos", self.tos, 8)
        require_bits("ttl", self.ttl, 8)


class FrameFlags(enum.IntFlag):
    """In the bit order of every implementation, which is the reverse of the draft's figure."""

    NONE = 0
    VERIFIED = 0x01
    PARTIAL = 0x02
    IPV4 = 0x04
    TCP = 0x08


@dataclass(frozen=True, slots=True, kw_only=True)
class FrameHeader:
    key: int = 0
    flags: FrameFlags = FrameFlags.NONE
    # These two mean something only with PARTIAL.
    l4_offset: int = 0
    mss: int = 0
    # Priority and VLAN ID, placed as in an 802.1Q tag. None for an untagged frame.
    vlan: int | None = None
    marking: Marking | None = None

    def pack(self) -> bytes:
        vlan = 0 if self.vlan is None else self.vlan | _TAG_PRESENT
        marking = self.marking
        version, kind, port = (_MARKED_VERSION, marking.kind, marking.udp_port) if marking else (0, 0, 0)
        packed = _FRAME_HEADER.pack(version, self.flags, self.l4_offset, kind, self.mss, vlan, self.key, port)
        return packed + marking.headers if marking else packed

    @classmethod
    def parse(cls, data: bytes, *, marked: bool = False) -> Self:
        """Read the header at the start of `data`, or raise `Drop`. With `marked`, it may have a marking."""
        if len(data) < FRAME_HEADER_LENGTH:
            raise Drop(DropReason.MALFORMED_FRAME, "too short for the frame header")
        version, flags, l4_offset, kind, mss, vlan, key, udp_port = _FRAME_HEADER.unpack_from(data)
        if version and not (marked and version == _MARKED_VERSION and kind in list(OverlayKind)):
            raise Drop(DropReason.BAD_VERSION, f"version {version}")
        return cls(
            key=key,
            flags=FrameFlags(flags & _KNOWN_FLAGS),
            l4_offset=l4_offset,
            mss=mss,
            # OVS's Linux module forgets the "present" bit on kernels from 5.0, so any bit counts.
            vlan=vlan & ~_TAG_PRESENT if vlan else None,
            marking=_read_marking(OverlayKind(kind), udp_port, data[FRAME_HEADER_LENGTH:])
            if version
            else None,
        )


def _read_marking(kind: OverlayKind, udp_port: int, behind: bytes) -> Marking:
    length = 0 if kind is OverlayKind.MESSAGE else _UDP_AND_TUNNEL_LENGTH
    if kind is OverlayKind.GENEVE and len(behind) >= length:
        length += 4 * (behind[_GENEVE_OPTIONS_AT] & 0x3F)
    if len(behind) < length:
        raise Drop(DropReason.MALFORMED_FRAME, "too short for the tunnel's headers")
    return Marking(kind, udp_port, bytes(behind[:length]))


def outer_header_length(address: Address) -> int:
    return (_IPV4.size if address.version == 4 else _IPV6.size) + _TCP_LIKE.size


@dataclass(frozen=True, slots=True, kw_only=True)
class Segment:
    src: Address
    dst: Address
    src_port: int
    dst_port: int = DEFAULT_PORT
    frame_id: int
    # Both count from the first byte of the frame header.
    frame_length: int
    offset: int
    payload: bytes
    tos: int = 0
    ttl: int = 64
    # IPv6 has neither field: it ignores them on sending and reports the defaults on receipt.
    dont_fragment: bool = True
    ip_id: int = 0

    @property
    def end(self) -> int:
        return self.offset + len(self.payload)

    def pack(self) -> bytes:
        """The IP packet, with finished checksums."""
        addresses = self.src.packed + self.dst.packed
        flags = _ACK | _PSH if self.end == self.frame_length else _ACK
        position = (self.frame_length, self.offset, self.frame_id)
        body = bytearray(_TCP_LIKE.pack(self.src_port, self.dst_port, *position, 0x50, flags, 0xFFFF, 0))
        body += self.payload
        put16(body, 16, checksum(body, pseudo_header_sum(addresses, TCP, len(body))))
        if self.src.version == 6:
            return _IPV6.pack(6 << 28 | self.tos << 20, len(body), TCP, self.ttl, addresses) + body
        length = _IPV4.size + len(body)
        fragment = _DONT_FRAGMENT if self.dont_fragment else 0
        ip = bytearray(_IPV4.pack(0x45, self.tos, length, self.ip_id, fragment, self.ttl, TCP, 0, addresses))
        put16(ip, 10, checksum(ip))
        return bytes(ip + body)

    @classmethod
    def parse(cls, packet: Bytes, *, verified: bool = False) -> Self:
        """Read one IP packet, or raise `Drop`. Bytes past the IP length are link padding.

        `verified` says that the TCP-like checksum was checked already, or was never finished because
        the packet did not leave its host. The destination port is the caller's to check.
        """
        ip = _parse_ip(bytes(packet))
        if len(ip.body) < _TCP_LIKE.size:
            raise _malformed("too short for the TCP-like header")
        src_port, dst_port, frame_length, offset, frame_id, words, *_ = _TCP_LIKE.unpack_from(ip.body)
        header_length = (words >> 4) * 4
        if not _TCP_LIKE.size <= header_length <= len(ip.body):
            raise _malformed(f"TCP-like header length {header_length}")
        if not verified and checksum(ip.body, pseudo_header_sum(ip.addresses, TCP, len(ip.body))):
            raise Drop(DropReason.BAD_CHECKSUM, "wrong TCP-like checksum")
        half = len(ip.addresses) // 2
        address = IPv4Address if half == 4 else IPv6Address
        segment = cls(
            src=address(ip.addresses[:half]),
            dst=address(ip.addresses[half:]),
            src_port=src_port,
            dst_port=dst_port,
            frame_id=frame_id,
            frame_length=frame_length,
            offset=offset,
            payload=ip.body[header_length:],
            tos=ip.tos,
            ttl=ip.ttl,
            dont_fragment=ip.dont_fragment,
            ip_id=ip.ip_id,
        )
        check_bounds(segment)
        return segment


def check_bounds(segment: Segment) -> None:
    if not segment.payload:
        raise _malformed("no payload")
    if segment.frame_length < FRAME_HEADER_LENGTH:
        raise _malformed(f"frame length {segment.frame_length} leaves no room for the frame header")
    if segment.end > segment.frame_length:
        raise _malformed(f"ends at byte {segment.end} of a frame of {segment.frame_length}")


def tunnel_of(segment: Segment, header: FrameHeader, tos: int) -> TunnelInfo:
    return TunnelInfo(
        src=segment.src,
        dst=segment.dst,
        key=header.key,
        src_port=segment.src_port,
        dst_port=segment.dst_port,
        tos=tos,
        ttl=segment.ttl,
        dont_fragment=segment.dont_fragment,
        marking=header.marking,
    )


class _Ip(NamedTuple):
    addresses: bytes
    body: bytes
    tos: int
    ttl: int
    dont_fragment: bool = True
    ip_id: int = 0


def _parse_ip(packet: bytes) -> _Ip:
    if len(packet) >= _IPV4.size and packet[0] >> 4 == 4:
        return _parse_ipv4(packet)
    if len(packet) >= _IPV6.size and packet[0] >> 4 == 6:
        return _parse_ipv6(packet)
    raise _malformed("no IPv4 or IPv6 header")


def _parse_ipv4(packet: bytes) -> _Ip:
    first, tos, length, ip_id, fragment, ttl, protocol, _, addresses = _IPV4.unpack_from(packet)
    header_length = (first & 0x0F) * 4
    if not _IPV4.size <= header_length <= length <= len(packet):
        raise _malformed(f"IPv4 header length {header_length} and length {length} in {len(packet)} bytes")
    if checksum(packet[:header_length]):
        raise Drop(DropReason.BAD_CHECKSUM, "wrong IPv4 header checksum")
    if protocol != TCP:
        raise _malformed(f"IP protocol {protocol}")
    if fragment & _FRAGMENT_BITS:
        raise _malformed("an IP fragment")
    return _Ip(addresses, packet[header_length:length], tos, ttl, bool(fragment & _DONT_FRAGMENT), ip_id)


def _parse_ipv6(packet: bytes) -> _Ip:
    first, length, protocol, ttl, addresses = _IPV6.unpack_from(packet)
    if _IPV6.size + length > len(packet):
        raise _malformed(f"IPv6 payload length {length} in {len(packet)} bytes")
    if protocol != TCP:
        raise _malformed(f"IPv6 next header {protocol}")
    return _Ip(addresses, packet[_IPV6.size : _IPV6.size + length], first >> 20 & 0xFF, ttl)


def _malformed(detail: str) -> Drop:
    return Drop(DropReason.MALFORMED_SEGMENT, detail)
