"""From segments to frames, in bounded memory.

Only the first segment carries the key, so a wrong match would put one tenant's bytes under another's
headers. Hence the strict identity of a frame, the short lifetime, and an entry that ends with its frame.

A segment costs a few dictionary operations and one insertion into its own frame's list of ranges,
however many frames and senders there are.
"""

import dataclasses
from bisect import bisect_right
from collections import Counter, OrderedDict
from typing import NamedTuple

from ovs_stt.protocol._checksum import Bytes
from ovs_stt.protocol._drops import Drop, DropReason
from ovs_stt.protocol._frame import Frame, Template
from ovs_stt.protocol._inner import CE, is_congested
from ovs_stt.protocol._wire import (
    FRAME_HEADER_LENGTH,
    FrameHeader,
    Segment,
    TunnelInfo,
    check_bounds,
    tunnel_of,
)

# Generous figures for Python's own objects, so that a flood of tiny segments is charged what it costs.
_FRAME_OVERHEAD = 2560
_SEGMENT_OVERHEAD = 256


def whole_frame(first: Segment, data: bytes, tos: int, segments: int, marked: bool) -> Frame:
    header = FrameHeader.parse(data, marked=marked)
    data = data[FRAME_HEADER_LENGTH:]
    if header.marking:
        data = data[len(header.marking.headers) :]
        # The place of the key holds the tenant's VLAN tag.
        if tag := header.key >> 32:
            data = data[:12] + tag.to_bytes(4) + data[12:]
            header = dataclasses.replace(header, key=0, l4_offset=header.l4_offset + 4)
    return Frame(
        tunnel=tunnel_of(first, header, tos),
        header=header,
        data=data,
        frame_id=first.frame_id,
        segments=segments,
    )


class Assembly:
    """One frame whose segments are arriving."""

    __slots__ = (
        "_edges",
        "_first",
        "_held",
        "_in_pieces",
        "_marked",
        "_template",
        "cost",
        "deadline",
        "missing",
    )

    def __init__(self, frame_length: int, deadline: float, in_pieces: bool, marked: bool) -> None:
        self.deadline = deadline
        self.missing = frame_length
        # Bytes of memory.
        self.cost = _FRAME_OVERHEAD
        self._in_pieces = in_pieces
        self._marked = marked
        # The start and the end of each segment seen, in order.
        self._edges: list[int] = []
        # Offset, payload and outer TOS of each segment that is not delivered yet.
        self._held: list[tuple[int, bytes, int]] = []
        self._first: Segment | None = None
        self._template: Template | None = None

    def is_superseded_by(self, segment: Segment) -> bool:
        """Whether `segment` starts another frame that happens to have the same ID."""
        return segment.offset == 0 and self._first is not None and segment.payload != self._first.payload

    def add(self, segment: Segment) -> list[Frame]:
        """What can be delivered now. Raises `Drop` for an overlap, and for a complete but bad frame."""
        self._claim(segment.offset, segment.end)
        self._held.append((segment.offset, segment.payload, segment.tos))
        self.cost += _SEGMENT_OVERHEAD + len(segment.payload)
        if segment.offset == 0:
            self._first = segment
            self._template = Template.of(segment) if self._in_pieces else None
        if self._first is None:
            return []
        if self._template is not None:
            return self._release_pieces(self._first, self._template)
        return [] if self.missing else [self._join(self._first)]

    def _claim(self, start: int, end: int) -> None:
        at = bisect_right(self._edges, start)
        if at % 2 or (at < len(self._edges) and self._edges[at] < end):
            raise Drop(DropReason.OVERLAP, f"some of bytes {start} to {end} arrived before")
        self._edges[at:at] = start, end
        self.missing -= end - start

    def _join(self, first: Segment) -> Frame:
        self._held.sort()
        congested = any(is_congested(tos) for _, _, tos in self._held)
        data = b"".join(payload for _, payload, _ in self._held)
        return whole_frame(
            first, data, first.tos | CE if congested else first.tos, len(self._held), self._marked
        )

    def _release_pieces(self, first: Segment, template: Template) -> list[Frame]:
        frames = []
        for offset, payload, tos in sorted(self._held):
            # The first segment stays, to be compared with any other that claims offset 0.
            if offset:
                self.cost -= len(payload)
            if (data := template.piece(offset, payload)) is not None:
                tunnel = tunnel_of(first, template.header, tos)
                frames.append(
                    Frame(tunnel=tunnel, header=template.header, data=data, frame_id=first.frame_id)
                )
        self._held.clear()
        return frames


class Shares:
    """Who holds most of a resource. Grouping holders by powers of two keeps each step constant."""

    def __init__(self) -> None:
        self.total = 0
        self._amounts: dict[bytes, int] = {}
        self._groups: dict[int, OrderedDict[bytes, None]] = {}

    def add(self, holder: bytes, change: int) -> None:
        self.total += change
        before = self._amounts.pop(holder, 0)
        if after := before + change:
            self._amounts[holder] = after
        old, new = before.bit_length(), after.bit_length()
        if old == new:
            return
        if old:
            del self._groups[old][holder]
            if not self._groups[old]:
                del self._groups[old]
        if new:
            self._groups.setdefault(new, OrderedDict())[holder] = None

    def largest(self) -> bytes:
        """Of those who hold more than half as much as anyone, one that has done so for long."""
        return next(iter(self._groups[max(self._groups)]))


class _Identity(NamedTuple):
    src: bytes
    dst: bytes
    src_port: int
    dst_port: int
    frame_id: int
    frame_length: int


class Reassembler:
    """Takes segments in any order. Times are seconds on any clock that does not go back.

    Past either cap, the sender that holds most loses its oldest frame. With `in_pieces`, the segments of
    a TCP frame are delivered as they come. Nothing raises `Drop`: `drops` counts instead. Not thread-safe.

    A frame with a marking is dropped unless `marked` is set: its key means something else.
    """

    def __init__(
        self,
        *,
        in_pieces: bool = False,
        max_bytes: int = 16 << 20,
        max_frames: int = 4096,
        lifetime: float = 0.5,
        marked: bool = False,
    ) -> None:
        if min(max_bytes, max_frames, lifetime) <= 0:
            raise ValueError("max_bytes, max_frames and lifetime must be above 0")
        self.drops: Counter[DropReason] = Counter()
        self._in_pieces = in_pieces
        self._marked = marked
        self._max_bytes = max_bytes
        self._max_frames = max_frames
        self._lifetime = lifetime
        # Both oldest first.
        self._assemblies: OrderedDict[_Identity, Assembly] = OrderedDict()
        self._by_sender: dict[bytes, OrderedDict[_Identity, None]] = {}
        self._bytes = Shares()
        self._frames = Shares()

    @property
    def held_frames(self) -> int:
        return self._frames.total

    @property
    def held_bytes(self) -> int:
        """Memory in use, bookkeeping included."""
        return self._bytes.total

    @property
    def next_deadline(self) -> float | None:
        """When `expire` next has work to do; None while nothing is held."""
        return next((assembly.deadline for assembly in self._assemblies.values()), None)

    def receive(self, packet: Bytes, now: float, *, verified: bool = False) -> list[tuple[TunnelInfo, bytes]]:
        """From one IP packet to finished Ethernet frames: `Segment.parse`, `add` and `Frame.finish`."""
        try:
            segment = Segment.parse(packet, verified=verified)
        except Drop as drop:
            self.drops[drop.reason] += 1
            return []
        delivered: list[tuple[TunnelInfo, bytes]] = []
        for frame in self.add(segment, now):
            try:
                delivered += [(frame.tunnel, data) for data in frame.finish()]
            except Drop as drop:
                self.drops[drop.reason] += 1
        return delivered

    def add(self, segment: Segment, now: float) -> list[Frame]:
        """The frame that `segment` completes, or the pieces that it releases."""
        self.expire(now)
        try:
            check_bounds(segment)
            if len(segment.payload) == segment.frame_length:
                return [whole_frame(segment, segment.payload, segment.tos, 1, self._marked)]
            return self._add_part(segment, now)
        except Drop as drop:
            self.drops[drop.reason] += 1
            return []

    def expire(self, now: float) -> None:
        """Give up the frames whose time is over. `add` does so too."""
        while self._assemblies:
            identity, assembly = next(iter(self._assemblies.items()))
            if assembly.deadline > now:
                return
            self._abandon(identity, DropReason.REASSEMBLY_TIMEOUT)

    def _add_part(self, segment: Segment, now: float) -> list[Frame]:
        identity = _Identity(
            segment.src.packed,
            segment.dst.packed,
            segment.src_port,
            segment.dst_port,
            segment.frame_id,
            segment.frame_length,
        )
        assembly = self._assemblies.get(identity)
        if assembly is not None and assembly.is_superseded_by(segment):
            self._abandon(identity, DropReason.REASSEMBLY_EVICTED)
            assembly = None
        if assembly is None:
            assembly = self._open(identity, now)
        cost_before = assembly.cost
        try:
            return assembly.add(segment)
        finally:
            self._bytes.add(identity.src, assembly.cost - cost_before)
            if not assembly.missing:
                self._close(identity)
            self._enforce_caps()

    def _enforce_caps(self) -> None:
        for shares, cap in (self._frames, self._max_frames), (self._bytes, self._max_bytes):
            while shares.total > cap:
                oldest = next(iter(self._by_sender[shares.largest()]))
                self._abandon(oldest, DropReason.REASSEMBLY_EVICTED)

    def _open(self, identity: _Identity, now: float) -> Assembly:
        assembly = Assembly(identity.frame_length, now + self._lifetime, self._in_pieces, self._marked)
        self._assemblies[identity] = assembly
        self._by_sender.setdefault(identity.src, OrderedDict())[identity] = None
        self._frames.add(identity.src, 1)
        self._bytes.add(identity.src, assembly.cost)
        return assembly

    def _close(self, identity: _Identity) -> None:
        assembly = self._assemblies.pop(identity)
        del self._by_sender[identity.src][identity]
        if not self._by_sender[identity.src]:
            del self._by_sender[identity.src]
        self._frames.add(identity.src, -1)
        self._bytes.add(identity.src, -assembly.cost)

    def _abandon(self, identity: _Identity, reason: DropReason) -> None:
        self._close(identity)
        self.drops[reason] += 1
