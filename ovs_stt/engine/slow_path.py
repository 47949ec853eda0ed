"""Serves what the engine hands to the daemon.

Frames that it cannot finish come whole through a ring buffer. The protocol library finishes them, and the
packets go back to the engine. Packets to or from a new peer come through a device and wait in a queue. They
go back as they are once the reconciler has put the peer in the tables.
"""

from __future__ import annotations

import errno
import itertools
import socket
import struct
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Final

from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.internal_devices import SLOW_DEVICE
from ovs_stt.engine.tables.layout import PathKey, SenderKey, UpcallKind
from ovs_stt.linux.ring_buffer import RingBuffer
from ovs_stt.linux.sockets import ETH_P_ALL, SO_RCVBUFFORCE
from ovs_stt.protocol import Drop, Frame, FrameHeader, TunnelInfo

_SOL_PACKET: Final = 263
_PACKET_STATISTICS: Final = 6
# The kernel doubles this.
_QUEUE_BYTES: Final = 8 << 20
_LARGEST_PACKET: Final = 1 << 17
# After this many packets the thread looks at its other duties.
_BATCH: Final = 64
_FRAME_HEADER_LENGTH: Final = 18
# See struct finished_header in bpf/receive/slow_path.h.
_TUNNEL_NUMBER: Final = struct.Struct("=Q")
_FINISHED_HEADER: Final = struct.Struct("!4x8sH")
_FINISHED_ETHERTYPE: Final = 0x88B6


class SlowPath:
    def __init__(self, datapath: BpfObject, on_lookup: Callable[[], None]) -> None:
        self._frames = RingBuffer(datapath["stt_slow_frames"], _BATCH)
        self._tunnels = datapath["stt_slow_ends"]
        self._tunnel_numbers = itertools.count(time.monotonic_ns())
        self._on_lookup = on_lookup
        self._lookups: deque[tuple[PathKey | SenderKey, bytes]] = deque()
        # Each of the two threads writes one of these.
        self._bytes_queued = self._bytes_taken = 0
        self._drops: Counter[str] = Counter()
        self._buffer = memoryview(bytearray(_LARGEST_PACKET))
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, 0)
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _QUEUE_BYTES)

    def bind(self) -> None:
        self._socket.bind((SLOW_DEVICE, ETH_P_ALL))

    @property
    def sources(self) -> tuple[RingBuffer, socket.socket]:
        """Call `serve` when one of these is readable."""
        return self._frames, self._socket

    def serve(self) -> None:
        for record in self._frames.take():
            self._finish(record[: layout.TUNNEL_SIZE], record[layout.TUNNEL_SIZE :])
        for _ in range(_BATCH):
            try:
                length = self._socket.recv_into(self._buffer)
            except OSError:
                # Nothing more to read, or the device has gone and will be made again.
                return
            self._handle(bytes(self._buffer[:length]))

    def take_lookups(self, most: int) -> list[tuple[PathKey | SenderKey, bytes]]:
        """Packets that wait for a peer, each to be given to `send`. Another thread may call both."""
        taken = [self._lookups.popleft() for _ in range(min(most, len(self._lookups)))]
        self._bytes_taken += sum(len(message) for _, message in taken)
        return taken

    def take_drops(self) -> Counter[str]:
        """Those since the last call."""
        drops, self._drops = self._drops, Counter()
        _, drops_in_queue = struct.unpack("=II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
        drops["slow_path_full"] += drops_in_queue
        return +drops

    def close(self) -> None:
        self._frames.close()
        self._socket.close()

    def _handle(self, message: bytes) -> None:
        if len(message) < layout.UPCALL_SIZE:
            return
        _, _, kind, ifindex = layout.UPCALL_HEADER.unpack_from(message)
        if kind == UpcallKind.NEW_PATH:
            self._queue_lookup(PathKey.unpack(message, layout.UPCALL_HEADER.size), message)
        elif kind == UpcallKind.NEW_SENDER:
            ends = PathKey.unpack(message, layout.UPCALL_HEADER.size)
            self._queue_lookup(SenderKey(ends.remote, ends.local, ifindex), message)

    def _queue_lookup(self, key: PathKey | SenderKey, message: bytes) -> None:
        if self._bytes_queued - self._bytes_taken > _QUEUE_BYTES:
            self._drops["slow_path_full"] += 1
            return
        self._bytes_queued += len(message)
        self._lookups.append((key, message))
        self._on_lookup()

    def _finish(self, tunnel: bytes, stt_frame: bytes) -> None:
        ends = PathKey.unpack(tunnel)
        try:
            packets = Frame(
                tunnel=TunnelInfo(
                    src=ends.remote, dst=ends.local or ends.remote, tos=layout.tunnel_tos(tunnel)
                ),
                header=FrameHeader.parse(stt_frame),
                data=stt_frame[_FRAME_HEADER_LENGTH:],
            ).finish()
        except Drop as drop:
            self._drops[drop.reason.value] += 1
            return
        number = _TUNNEL_NUMBER.pack(next(self._tunnel_numbers))
        self._tunnels.put(number, tunnel)
        header = _FINISHED_HEADER.pack(number, _FINISHED_ETHERTYPE)
        for packet in packets:
            self.send(header + packet)

    def send(self, message: bytes) -> None:
        try:
            self._socket.send(message)
        except OSError as error:
            self._drops["too_big" if error.errno == errno.EMSGSIZE else "slow_path_full"] += 1
