"""The questions and answers between two accelerators, and the sockets that carry them."""

from __future__ import annotations

import contextlib
import enum
import errno
import secrets
import socket
import struct
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.layout import ETHERTYPES, Way
from ovs_stt.engine.spec import DEFAULT_DST_PORT
from ovs_stt.linux.sockets import SO_ATTACH_BPF
from ovs_stt.linux.view import HostView
from ovs_stt.protocol import FrameHeader, Marking, OverlayKind, checksum

# A yes lets the asker send for so long from its question.
LEASE_SECONDS: Final = 2.5
# Long enough for a peer that misses the revocation.
DRAIN_SECONDS: Final = LEASE_SECONDS + 0.5
FIRST_SOURCE_PORT: Final = 0xF000

_WINDOW: Final = 0x8181
_FRAME_HEADER: Final = FrameHeader(marking=Marking(OverlayKind.MESSAGE, 0)).pack()
_MESSAGE: Final = struct.Struct("!BBBxH2x24s")
SMALLEST: Final = len(_FRAME_HEADER) + _MESSAGE.size
_TCP: Final = struct.Struct("!HHHHIBBHHH")
_TCP_LENGTH, _ACK_AND_PUSH = 5 << 4, 0x18
_IPV4: Final = struct.Struct("!BBH2xHBB")
_IPV6: Final = struct.Struct("!IHBB")
_DONT_FRAGMENT: Final = 0x4000


class Type(enum.IntEnum):
    QUESTION = 1
    ANSWER = 2


class Verdict(enum.IntEnum):
    YES = 0
    OFF = 1
    NOT_LISTED = 2
    IPSEC = 4
    NO_DEVICE = 7


class Message(NamedTuple):
    type: int
    verdict: int
    kind: int
    udp_port: int
    # The asker's own. The answer repeats it.
    echo: bytes

    @classmethod
    def unpack(cls, packed: bytes) -> Message:
        return cls(*_MESSAGE.unpack(packed))


def build_packet(way: Way, source_port: int, message: Message, size: int, tos: int, ttl: int) -> bytes:
    """One segment with `size` bytes of payload, from its Ethernet header on."""
    frame, length = _FRAME_HEADER + _MESSAGE.pack(*message), _TCP.size + size
    addresses = way.local.packed + way.remote.packed
    fields = source_port, DEFAULT_DST_PORT, size, 0, secrets.randbits(32), _TCP_LENGTH, _ACK_AND_PUSH, _WINDOW
    # The zeros that fill the segment add nothing to its sum.
    tcp_checksum = checksum(addresses + _TCP.pack(*fields, 0, 0) + frame, socket.IPPROTO_TCP + length)
    if way.remote.version == 4:
        ip = _IPV4.pack(0x45, tos, 20 + length, _DONT_FRAGMENT, ttl, socket.IPPROTO_TCP)
        ip += checksum(ip + addresses).to_bytes(2)
    else:
        ip = _IPV6.pack(6 << 28 | tos << 20, length, socket.IPPROTO_TCP, ttl)
    ethernet = way.macs + ETHERTYPES[way.remote.version].to_bytes(2)
    return ethernet + ip + addresses + _TCP.pack(*fields, tcp_checksum, 0) + frame.ljust(size, b"\0")


class Sockets:
    """Messages leave by a packet socket, as frames do. They come in by the filter of a listening socket."""

    def __init__(self, host: HostView, filter_fd: int) -> None:
        self._host = host
        with contextlib.ExitStack() as undo:
            self._sender = undo.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
            self._sender.setblocking(False)
            # For IPv4 and IPv6.
            self.listening_ports = [
                _listen(undo, family, filter_fd) for family in (socket.AF_INET, socket.AF_INET6)
            ]
            self.close = undo.pop_all().close

    def send(
        self, way: Way, source_port: int, message: Message, size: int = SMALLEST, tos: int = 0, ttl: int = 64
    ) -> None:
        """A message that cannot leave is like one that is lost."""
        if link := self._host.links.get(way.ifindex):
            packet = build_packet(way, source_port, message, size, tos, ttl)
            with contextlib.suppress(OSError):
                self._sender.sendto(packet, (link.name, ETHERTYPES[way.remote.version]))


def _listen(sockets: contextlib.ExitStack, family: int, filter_fd: int) -> int:
    """Returns a port of the kernel's choice, on which the filter drops everything; 0 without IPv6."""
    try:
        listener = sockets.enter_context(socket.socket(family))
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:
            return 0
        raise
    listener.setsockopt(socket.SOL_SOCKET, SO_ATTACH_BPF, filter_fd)
    # Otherwise NAT's input hook takes a steered packet off the socket again.
    listener.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    listener.listen()
    return int(listener.getsockname()[1])
