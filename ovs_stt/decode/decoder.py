"""From captured packets to frames, and to what went wrong on the way."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass

from ovs_stt.decode.copies import Copies
from ovs_stt.decode.outer import LINK_TYPES, CapturedSegment, HeadersCut, find_segment, ip_packet
from ovs_stt.decode.pcap import NANOSECONDS, Packet
from ovs_stt.protocol import Drop, DropReason, Frame, Reassembler, Segment

# The question is what the capture holds, so be as patient as the most patient receiver.
_LIFETIME = 30
_MAX_BYTES = 256 << 20
_MAX_FRAMES = 65536
_FRAME_HEADER_LENGTH = 18

_REFUSALS = {
    DropReason.OVERLAP: "repeats bytes of its frame",
    DropReason.BAD_VERSION: "its frame is of an unknown version",
}


@dataclass(frozen=True, slots=True)
class Decoded:
    """A frame, under the number and time of the packet that completed it."""

    packet: int
    time_ns: int
    frame: Frame
    # How much of `frame.data`, from its start, the capture holds.
    captured: int
    checksum: str
    # The finished Ethernet frames; none if the frame is truncated or has a `drop`.
    delivered: list[bytes]
    drop: Drop | None

    @property
    def truncated(self) -> bool:
        return self.captured < len(self.frame.data)


@dataclass(frozen=True, slots=True)
class Problem:
    packet: int
    time_ns: int
    reason: str
    detail: str


@dataclass(slots=True)
class _Progress:
    """What the capture showed of one frame, beyond what the reassembler keeps."""

    packet: int
    time_ns: int
    # The bytes from the start of the frame that no snap length has touched.
    intact: int
    received: int = 0
    checksum: str = "good"


class Decoder:
    def __init__(self, ports: Collection[int], verify: bool) -> None:
        self.packets = 0
        self.segments = 0
        self.copies = 0
        self.unknown_links: Counter[int] = Counter()
        self._ports = ports
        self._verify = verify
        self._reassembler = Reassembler(
            lifetime=_LIFETIME, max_bytes=_MAX_BYTES, max_frames=_MAX_FRAMES, marked=True
        )
        self._copies = Copies()
        # Oldest first.
        self._progress: OrderedDict[tuple[object, ...], _Progress] = OrderedDict()

    def feed(self, packet: Packet) -> Iterator[Decoded | Problem]:
        self.packets += 1
        yield from self._expire(packet.time_ns)
        if packet.link_type not in LINK_TYPES:
            self.unknown_links[packet.link_type] += 1
            return
        try:
            found = find_segment(packet, self._ports, self._verify)
            if found is None:
                return
            if found.captured < min(len(found.segment.payload), _FRAME_HEADER_LENGTH - found.segment.offset):
                raise HeadersCut
        except Drop as drop:
            yield from self._unreadable(packet, drop.reason, drop.detail)
        except HeadersCut:
            yield from self._unreadable(packet, "truncated", "the capture cut the STT headers")
        else:
            segment = found.segment
            if self._count(packet, _identity(segment), segment.offset, segment.payload):
                yield from self._add(found, packet.time_ns)

    def leftovers(self) -> Iterator[Problem]:
        """The frames that never became complete, each under its first packet."""
        for identity, progress in self._progress.items():
            yield _incomplete(identity, progress)

    def _expire(self, time_ns: int) -> Iterator[Problem]:
        while self._progress and _is_overdue(next(iter(self._progress.values())), time_ns):
            yield _incomplete(*self._progress.popitem(last=False))

    def _count(self, packet: Packet, frame: Hashable, offset: int, payload: bytes) -> bool:
        """Counts the packet as a segment or as a copy, and says whether it is a segment."""
        is_copy = self._copies.is_copy(packet, frame, offset, payload)
        self.copies += is_copy
        self.segments += not is_copy
        return not is_copy

    def _unreadable(self, packet: Packet, reason: str, detail: str) -> Iterator[Problem]:
        data = ip_packet(packet)
        if self._count(packet, hash(data), 0, data):
            yield Problem(self.packets, packet.time_ns, reason, detail)

    def _add(self, found: CapturedSegment, time_ns: int) -> Iterator[Decoded | Problem]:
        segment, identity = found.segment, _identity(found.segment)
        self._reassembler.drops.clear()
        frames = self._reassembler.add(segment, time_ns / NANOSECONDS)
        progress = self._progress.get(identity)
        # Where a capture's times go back, an overdue frame can stand behind one that is not.
        if progress is not None and _is_overdue(progress, time_ns):
            yield _incomplete(identity, self._progress.pop(identity))
        progress = self._progress.setdefault(identity, _Progress(self.packets, time_ns, segment.frame_length))
        refusal = next((reason for reason in _REFUSALS if self._reassembler.drops[reason]), None)
        if refusal is not None:
            yield Problem(self.packets, time_ns, refusal, _REFUSALS[refusal])
        if refusal is DropReason.OVERLAP:
            return
        progress.received += len(segment.payload)
        if found.captured < len(segment.payload):
            progress.intact = min(progress.intact, segment.offset + found.captured)
        if found.checksum != "good":
            progress.checksum = found.checksum
        if frames or refusal is not None:
            del self._progress[identity]
        for frame in frames:
            yield self._decoded(frame, segment.frame_length, progress, time_ns)

    def _decoded(self, frame: Frame, frame_length: int, progress: _Progress, time_ns: int) -> Decoded:
        captured = len(frame.data) - (frame_length - progress.intact)
        delivered, refused = [], None
        try:
            # Finishing a truncated frame would put good checksums on bytes that nobody sent.
            if captured == len(frame.data):
                delivered = frame.finish()
        except Drop as drop:
            refused = drop
        return Decoded(self.packets, time_ns, frame, captured, progress.checksum, delivered, refused)


def _identity(segment: Segment) -> tuple[object, ...]:
    return (
        segment.src,
        segment.dst,
        segment.frame_id,
        segment.frame_length,
        segment.src_port,
        segment.dst_port,
    )


def _is_overdue(progress: _Progress, time_ns: int) -> bool:
    return time_ns - progress.time_ns >= _LIFETIME * NANOSECONDS


def _incomplete(identity: tuple[object, ...], progress: _Progress) -> Problem:
    src, dst, frame_id, length, *_ = identity
    detail = f"{src} > {dst} id {frame_id}: {progress.received} of {length} bytes"
    return Problem(progress.packet, progress.time_ns, "incomplete", detail)
