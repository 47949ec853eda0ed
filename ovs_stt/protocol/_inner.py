"""The tenant's frame: its VLAN tags, its congestion mark, and a NIC's work on its TCP or UDP packet."""

from dataclasses import dataclass

from ovs_stt.protocol._checksum import TCP, UDP, Bytes, checksum, get16, pseudo_header_sum, put16
from ovs_stt.protocol._drops import Drop, DropReason

ETHERNET_LENGTH = 14
IPV6_LENGTH = 40

_IPV4_LENGTH = 20
_TYPE_AT = 12
_TAG_LENGTH = 4
_DOT1Q = 0x8100
_DOT1AD = 0x88A8
_DEI = 0x1000
_IP_VERSIONS = {0x0800: 4, 0x86DD: 6}
# As many as Open vSwitch parses. Whatever lies behind more tags is carried, but not looked into.
_MAX_TAGS = 2

_NOT_ECT = 0
_ECT_0 = 2
CE = 3
DSCP_MASK = 0xFC

# Where the ECN bits lie in the second byte of each IP version's header.
_SHIFT = {4: 0, 6: 4}

TCP_LENGTH = 20
UDP_LENGTH = 8
TCP_CHECKSUM_AT = 16
UDP_CHECKSUM_AT = 6
TCP_FLAGS_AT = 13
FIN, SYN, RST, PSH, URG, CWR = 0x01, 0x02, 0x04, 0x08, 0x20, 0x80
# These would mean something else in each part of a divided packet.
UNREPEATABLE_FLAGS = SYN | RST | URG

_IPV4_FRAGMENT_BITS = 0x3FFF
_HOP_BY_HOP, _ROUTING, _DESTINATION_OPTIONS = 0, 43, 60


def require_ethernet(frame: bytes) -> None:
    if len(frame) < ETHERNET_LENGTH:
        raise Drop(DropReason.MALFORMED_FRAME, f"{len(frame)} bytes are too few for an Ethernet header")


def take_tag(frame: bytes) -> tuple[bytes, int | None]:
    """Remove an outermost 802.1Q tag. A drop-eligible one stays, since the frame header has no DEI bit."""
    if len(frame) < ETHERNET_LENGTH + _TAG_LENGTH or get16(frame, _TYPE_AT) != _DOT1Q:
        return frame, None
    tag = get16(frame, _TYPE_AT + 2)
    return (frame, None) if tag & _DEI else (frame[:_TYPE_AT] + frame[_TYPE_AT + _TAG_LENGTH :], tag)


def put_tag(frame: bytes, vlan: int | None) -> bytes:
    if vlan is None:
        return frame
    return frame[:_TYPE_AT] + (_DOT1Q << 16 | vlan).to_bytes(_TAG_LENGTH) + frame[_TYPE_AT:]


def find_ip(frame: Bytes) -> tuple[int, int] | None:
    """The offset and the version of the IP header, if the frame holds a well-formed one."""
    for start in range(ETHERNET_LENGTH, ETHERNET_LENGTH + _MAX_TAGS * _TAG_LENGTH + 1, _TAG_LENGTH):
        if len(frame) < start + _IPV4_LENGTH:
            return None
        ethertype = get16(frame, start - 2)
        if (version := frame[start] >> 4) == _IP_VERSIONS.get(ethertype):
            length = (frame[start] & 0x0F) * 4 if version == 4 else IPV6_LENGTH
            return (start, version) if _IPV4_LENGTH <= length <= len(frame) - start else None
        if ethertype not in (_DOT1Q, _DOT1AD):
            return None
    return None


def is_congested(tos: int) -> bool:
    return tos & CE == CE


def outer_ecn(frame: bytes) -> int:
    """The inner value, but never CE: an outer CE then always means congestion in the underlay."""
    if (ip := find_ip(frame)) is None:
        return _NOT_ECT
    start, version = ip
    ecn = frame[start + 1] >> _SHIFT[version] & CE
    return _ECT_0 if ecn == CE else ecn


def mark_congested(frame: bytes) -> bytes:
    """Pass an outer CE on. A transport that knows no ECN can be told only by a drop."""
    if (ip := find_ip(frame)) is None:
        return frame
    start, version = ip
    ecn = frame[start + 1] >> _SHIFT[version] & CE
    if ecn == _NOT_ECT:
        raise Drop(DropReason.CE_NOT_ECT, "congestion mark on a packet that is not ECN-capable")
    if ecn == CE:
        return frame
    marked = bytearray(frame)
    marked[start + 1] |= CE << _SHIFT[version]
    if version == 4:
        # An update by the difference (RFC 1624) leaves a wrong checksum wrong.
        old_sum = get16(frame, start + 10) ^ 0xFFFF
        put16(marked, start + 10, checksum(b"", old_sum + CE - ecn))
    return bytes(marked)


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the headers of a TCP or UDP packet start in its Ethernet frame."""

    ip: int
    l4: int
    payload: int
    ipv4: bool
    tcp: bool

    @property
    def has_extension_headers(self) -> bool:
        return not self.ipv4 and self.l4 > self.ip + IPV6_LENGTH

    @property
    def checksum_offset(self) -> int:
        return TCP_CHECKSUM_AT if self.tcp else UDP_CHECKSUM_AT

    @property
    def length_field(self) -> tuple[int, int]:
        """Where the IP length is stored, and where it starts counting."""
        return (self.ip + 2, self.ip) if self.ipv4 else (self.ip + 4, self.ip + IPV6_LENGTH)


def find_layout(frame: bytes) -> Layout | None:
    """None unless `frame` holds all headers of a TCP or UDP packet that is no fragment."""
    if (found := find_ip(frame)) is None:
        return None
    ip, version = found
    protocol, l4 = _after_ipv4(frame, ip) if version == 4 else _after_ipv6(frame, ip)
    if protocol == UDP:
        payload = l4 + UDP_LENGTH
    elif protocol == TCP and len(frame) >= l4 + TCP_LENGTH and frame[l4 + 12] >> 4 >= TCP_LENGTH // 4:
        payload = l4 + (frame[l4 + 12] >> 4) * 4
    else:
        return None
    return Layout(ip, l4, payload, version == 4, protocol == TCP) if payload <= len(frame) else None


def _after_ipv4(frame: bytes, ip: int) -> tuple[int | None, int]:
    fragment = get16(frame, ip + 6) & _IPV4_FRAGMENT_BITS
    return None if fragment else frame[ip + 9], ip + (frame[ip] & 0x0F) * 4


def _after_ipv6(frame: bytes, ip: int) -> tuple[int | None, int]:
    protocol, at = frame[ip + 6], ip + IPV6_LENGTH
    while protocol in (_HOP_BY_HOP, _ROUTING, _DESTINATION_OPTIONS) and at + 8 <= len(frame):
        if protocol == _ROUTING and frame[at + 3]:
            # With hops left, the checksum covers an address other than the one in the IPv6 header.
            return None, at
        protocol, at = frame[at], at + (frame[at + 1] + 1) * 8
    return protocol, at


def find_seeded_checksum(frame: bytes, start: int, l4: int) -> int | None:
    """The checksum's offset in the TCP or UDP header at `l4`, if it holds the seed for the rest of the frame.

    An IP header without options must stand right before, and not begin ahead of `start`.
    """
    if l4 + UDP_LENGTH > len(frame):
        return None
    candidates = []
    if (ip := l4 - _IPV4_LENGTH) >= start and frame[ip] == 0x45:
        candidates.append((frame[ip + 9], frame[ip + 12 : l4]))
    if (ip := l4 - IPV6_LENGTH) >= start and frame[ip] >> 4 == 6:
        candidates.append((frame[ip + 6], frame[ip + 8 : l4]))
    for protocol, addresses in candidates:
        if protocol == UDP or (protocol == TCP and l4 + TCP_LENGTH <= len(frame)):
            offset = TCP_CHECKSUM_AT if protocol == TCP else UDP_CHECKSUM_AT
            if get16(frame, l4 + offset) == pseudo_header_sum(addresses, protocol, len(frame) - l4):
                return offset
    return None


def seed_checksum(packet: bytearray, layout: Layout) -> None:
    """Make the length fields say what `packet` holds, and leave the L4 checksum unfinished."""
    ip, l4 = layout.ip, layout.l4
    field, base = layout.length_field
    put16(packet, field, len(packet) - base)
    if layout.ipv4:
        put16(packet, ip + 10, 0)
        put16(packet, ip + 10, checksum(packet[ip:l4]))
    if not layout.tcp:
        put16(packet, l4 + 4, len(packet) - l4)
    addresses = packet[ip + 12 : ip + 20] if layout.ipv4 else packet[ip + 8 : ip + 40]
    seed = pseudo_header_sum(addresses, TCP if layout.tcp else UDP, len(packet) - l4)
    put16(packet, l4 + layout.checksum_offset, seed)


def finish_checksum(packet: bytearray, start: int, offset: int) -> None:
    value = checksum(packet[start:])
    if value == 0 and offset == UDP_CHECKSUM_AT:
        # To UDP, 0 means "no checksum".
        value = 0xFFFF
    put16(packet, start + offset, value)


def headers_for(frame: bytes, layout: Layout, mss: int, position: int, *, last: bool) -> bytearray:
    """The headers of the part that starts `position` bytes into the payload, but for lengths and sums."""
    headers = bytearray(frame[: layout.payload])
    if layout.ipv4 and mss:
        put16(headers, layout.ip + 4, get16(headers, layout.ip + 4) + position // mss & 0xFFFF)
    if layout.tcp:
        sequence = slice(layout.l4 + 4, layout.l4 + 8)
        headers[sequence] = (int.from_bytes(headers[sequence]) + position & 0xFFFFFFFF).to_bytes(4)
        if position:
            headers[layout.l4 + TCP_FLAGS_AT] &= ~CWR
        if not last:
            headers[layout.l4 + TCP_FLAGS_AT] &= ~(PSH | FIN)
    return headers


def cut(frame: bytes, layout: Layout, mss: int) -> list[bytes]:
    """Finished packets with at most `mss` bytes of payload each; one packet if `mss` is 0."""
    size = max(len(frame) - layout.payload, 1)
    step = mss or size
    packets = []
    for position in range(0, size, step):
        packet = headers_for(frame, layout, mss, position, last=position + step >= size)
        packet += frame[layout.payload + position : layout.payload + position + step]
        seed_checksum(packet, layout)
        finish_checksum(packet, layout.l4, layout.checksum_offset)
        packets.append(bytes(packet))
    return packets
