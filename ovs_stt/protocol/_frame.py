"""A received STT frame, and the Ethernet frames that it stands for, whole or in pieces."""

from dataclasses import dataclass
from typing import Self

from ovs_stt.protocol._checksum import get16, put16
from ovs_stt.protocol._drops import Drop, DropReason
from ovs_stt.protocol._inner import (
    TCP_FLAGS_AT,
    UNREPEATABLE_FLAGS,
    Layout,
    cut,
    find_layout,
    find_seeded_checksum,
    finish_checksum,
    headers_for,
    is_congested,
    mark_congested,
    put_tag,
    require_ethernet,
)
from ovs_stt.protocol._wire import FRAME_HEADER_LENGTH, FrameFlags, FrameHeader, Segment, TunnelInfo

# The least that Linux's TCP asks for. It bounds the packets that one frame can turn into.
MIN_MSS = 8


@dataclass(frozen=True, slots=True, kw_only=True)
class Frame:
    """A reassembled frame, or one piece of a TCP frame made into a frame of its own."""

    # `tos` has CE if any of the segments had.
    tunnel: TunnelInfo
    header: FrameHeader
    # The Ethernet frame as it travelled: its tag moved to the header, its offloads still to be done.
    data: bytes
    frame_id: int = 0
    segments: int = 1

    def finish(self) -> list[bytes]:
        """The Ethernet frames to deliver, with nothing left to do on them. May raise `Drop`."""
        require_ethernet(self.data)
        data = mark_congested(self.data) if is_congested(self.tunnel.tos) else self.data
        if not self.header.flags & FrameFlags.PARTIAL:
            return [put_tag(data, self.header.vlan)]
        if (offset := _nested_checksum_offset(self.header, data)) is not None:
            packet = bytearray(data)
            finish_checksum(packet, self.header.l4_offset, offset)
            return [put_tag(bytes(packet), self.header.vlan)]
        layout, end = check_offload(self.header, data, len(data))
        # An MSS on UDP asks for IP fragments, which are no use to the receiver of the datagram.
        packets = cut(data[:end], layout, self.header.mss if layout.tcp else 0)
        return [put_tag(packet, self.header.vlan) for packet in packets]


def _nested_checksum_offset(header: FrameHeader, frame: bytes) -> int | None:
    """Where the checksum lies in its header, if the L4 offset names one within the tenant's own UDP tunnel.

    OVS's Linux module takes the flags from the outermost headers and the L4 offset from the innermost.
    """
    outer = find_layout(frame)
    if outer is None or outer.tcp or header.mss:
        return None
    if (FrameFlags.IPV4 in header.flags, FrameFlags.TCP in header.flags) != (outer.ipv4, False):
        return None
    return find_seeded_checksum(frame, outer.payload, header.l4_offset)


def check_offload(header: FrameHeader, start: bytes, length: int) -> tuple[Layout, int]:
    """The layout of a partial frame of `length` bytes that begins with `start`, and where its packet ends.

    The frame header must agree with the inner headers. Otherwise a checksum would be written over
    someone's data, and a good checksum then put on the result.
    """
    layout = find_layout(start)
    claimed = (header.l4_offset, FrameFlags.IPV4 in header.flags, FrameFlags.TCP in header.flags)
    if layout is None or claimed != (layout.l4, layout.ipv4, layout.tcp):
        raise Drop(DropReason.BAD_OFFLOAD, "the flags and L4 offset do not match the inner headers")
    if layout.tcp and header.mss:
        if header.mss < MIN_MSS:
            raise Drop(DropReason.BAD_OFFLOAD, f"MSS {header.mss}")
        # Windows guests leave the IP length of such a frame 0.
        return layout, length
    field, base = layout.length_field
    ip_length = get16(start, field)
    end = base + ip_length if ip_length else length
    if not layout.payload <= end <= length:
        raise Drop(DropReason.BAD_OFFLOAD, f"inner IP length {ip_length} in a frame of {length} bytes")
    if not layout.tcp and get16(start, layout.l4 + 4) not in (0, end - layout.l4):
        raise Drop(DropReason.BAD_OFFLOAD, "the inner UDP and IP lengths disagree")
    return layout, end


@dataclass(frozen=True, slots=True)
class Template:
    """What a first segment says about its frame: enough to deliver any other segment as TCP at once.

    Only a frame with an MSS may be divided. Any other is one packet to its sender, who may have signed it.
    """

    header: FrameHeader
    inner_headers: bytes
    layout: Layout
    payload_length: int

    @classmethod
    def of(cls, first: Segment) -> Self | None:
        """None if the frame has to be reassembled whole, which is also where a bad one is refused."""
        inner = first.payload[FRAME_HEADER_LENGTH:]
        try:
            header = FrameHeader.parse(first.payload)
            if FrameFlags.PARTIAL | FrameFlags.TCP not in header.flags or not header.mss:
                return None
            layout, end = check_offload(header, inner, first.frame_length - FRAME_HEADER_LENGTH)
        except Drop:
            return None
        if layout.has_extension_headers or inner[layout.l4 + TCP_FLAGS_AT] & UNREPEATABLE_FLAGS:
            return None
        return cls(header, inner[: layout.payload], layout, end - layout.payload)

    def piece(self, offset: int, payload: bytes) -> bytes | None:
        """A segment's share of the TCP payload under headers of its own; None if it has no share."""
        headers_length = FRAME_HEADER_LENGTH + self.layout.payload
        position, share = (offset - headers_length, payload) if offset else (0, payload[headers_length:])
        if not share:
            return None
        last = position + len(share) == self.payload_length
        packet = headers_for(self.inner_headers, self.layout, self.header.mss, position, last=last) + share
        field, base = self.layout.length_field
        put16(packet, field, len(packet) - base)
        return bytes(packet)
