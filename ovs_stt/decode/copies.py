"""Recognises a packet that the capture holds more than once.

`tcpdump -i any` sees a packet on each device that it passes: a NIC, and then its bond, VLAN or bridge.
The kernel may cut a TSO packet between two of them, so a copy can be a part of the original. A packet that
comes twice on one device is no copy: the network duplicated it.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from ovs_stt.decode.outer import capture_point
from ovs_stt.decode.pcap import NANOSECONDS, Packet

# A copy is late only by the time that the packet waits in a queue or for ARP.
_MAX_DELAY_NS = 3 * NANOSECONDS
_MAX_FRAMES = 8192
_MAX_SEGMENTS_PER_FRAME = 128


class _Sighting(NamedTuple):
    time_ns: int
    point: Hashable | None
    start: int
    end: int
    digest: int

    def contains(self, other: "_Sighting") -> bool:
        if (self.start, self.end) == (other.start, other.end):
            return self.digest == other.digest
        return self.start <= other.start and other.end <= self.end


class Copies:
    def __init__(self) -> None:
        self._frames: OrderedDict[Hashable, deque[_Sighting]] = OrderedDict()

    def is_copy(self, packet: Packet, frame: Hashable, offset: int, payload: bytes) -> bool:
        """Whether these bytes of the frame were captured elsewhere just before. If not, remembers them."""
        new = _Sighting(packet.time_ns, capture_point(packet), offset, offset + len(payload), hash(payload))
        originals = self._frames.setdefault(frame, deque(maxlen=_MAX_SEGMENTS_PER_FRAME))
        if any(
            (old.point is None or old.point != new.point)
            and abs(new.time_ns - old.time_ns) <= _MAX_DELAY_NS
            and old.contains(new)
            for old in reversed(originals)
        ):
            return True
        originals.append(new)
        if len(self._frames) > _MAX_FRAMES:
            self._frames.popitem(last=False)
        return False
