"""Asks a peer a few questions on the wire.

Only the peer can tell what got through, and only for the real TCP port. So two of the probes are
segments to that port which its engine sends back, alike except for their flags: a stateful firewall
passes the SYN, and drops the other as it drops STT. They claim to start at the very end of their frame,
so they hold no key and no frame header, and other implementations drop them as malformed.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import secrets
import socket
import struct
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final

from ovs_stt.engine.spec import Address
from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import ETH_P_ALL, SO_ATTACH_FILTER
from ovs_stt.protocol import checksum

_SEQUENCE: Final = 0x0040_0040
_QUESTION: Final = b"stt?echo"
_ANSWER: Final = b"echostt?"
# How long to wait after each time of asking.
_WAITS: Final = (0.3, 0.6, 1.1)
PROBE_SECONDS: Final = sum(_WAITS)

_TCP_SYN, _TCP_RST, _TCP_ACK_PSH = 0x02, 0x04, 0x18
# IP_MTU_DISCOVER and IPV6_MTU_DISCOVER, set to PMTUDISC_DO.
_NEVER_FRAGMENT: Final = {4: (socket.IPPROTO_IP, 10, 2), 6: (socket.IPPROTO_IPV6, 23, 2)}
_PING: Final = struct.Struct("!B3xHH?")


class Kind(enum.Enum):
    PING = enum.auto()
    # A ping in two fragments, which the peer answers in one packet if its MTU allows.
    SPLIT_PING = enum.auto()
    SYN = enum.auto()
    STT = enum.auto()


@dataclass(frozen=True)
class Probe:
    kind: Kind
    # Of the whole IP packet.
    size: int = 100


@dataclass
class Replies:
    echoed: set[Probe] = field(default_factory=set)
    # Answered by a TCP stack instead of an engine.
    reset: set[Kind] = field(default_factory=set)
    # Refused by this host's own firewall or routes.
    unsent: set[Probe] = field(default_factory=set)

    def reached(self, probe: Probe) -> bool:
        return probe in self.echoed or probe.kind in self.reset


class Prober:
    def __init__(self, local: Address, remote: Address, dst_port: int, mark: int | None) -> None:
        self._local, self._remote, self._dst_port, self._mark = local, remote, dst_port, mark
        self._ipv4 = remote.version == 4
        self._ip_size = 20 if self._ipv4 else 40
        self._icmp = socket.IPPROTO_ICMP if self._ipv4 else socket.IPPROTO_ICMPV6
        # A port each, or the SYN would open the firewall for the other.
        self._token = 0xC000 + 2 * secrets.randbelow(0x2000)
        self._ports = {Kind.SYN: self._token, Kind.STT: self._token + 1}

    def ask(self, probes: Collection[Probe]) -> Replies:
        replies = Replies()
        with self._listen() as listener:
            for wait in _WAITS:
                for probe in probes:
                    if not replies.reached(probe):
                        self._send(probe, replies)
                deadline = time.monotonic() + wait
                while (left := deadline - time.monotonic()) > 0:
                    if all(replies.reached(probe) or probe in replies.unsent for probe in probes):
                        return replies
                    listener.settimeout(left)
                    with contextlib.suppress(TimeoutError):
                        self._read(listener.recv(256), replies)
        return replies

    def _send(self, probe: Probe, replies: Replies) -> None:
        protocol = socket.IPPROTO_TCP if probe.kind in self._ports else self._icmp
        packets = [self._build(probe, protocol)]
        if probe.kind is Kind.SPLIT_PING:
            packets = self._split(packets[0])
            protocol = socket.IPPROTO_RAW if self._ipv4 else socket.IPPROTO_FRAGMENT
        with socket.socket(
            socket.AF_INET if self._ipv4 else socket.AF_INET6, socket.SOCK_RAW, protocol
        ) as raw:
            raw.setsockopt(*_NEVER_FRAGMENT[self._remote.version])
            if self._mark:
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, self._mark)
            try:
                raw.bind((str(self._local), 0))
                for packet in packets:
                    raw.sendto(packet, (str(self._remote), 0))
            except OSError:
                replies.unsent.add(probe)

    def _build(self, probe: Probe, protocol: int) -> bytes:
        """All that follows the IP header. The probe's size is in it, and so comes back."""
        if protocol == socket.IPPROTO_TCP:
            flags, frame_id = (
                (_TCP_SYN, 0) if probe.kind is Kind.SYN else (_TCP_ACK_PSH, secrets.randbits(32))
            )
            fields = (self._ports[probe.kind], self._dst_port, _SEQUENCE, frame_id, 0x50, flags, 0xFFFF)
            start = struct.pack("!HHIIBBH4x", *fields) + _QUESTION + struct.pack("!H", probe.size)
        else:
            start = _PING.pack(
                8 if self._ipv4 else 128, self._token, probe.size, probe.kind is Kind.SPLIT_PING
            )
        packet = bytearray(start.ljust(probe.size - self._ip_size, b"\0"))
        pseudo_header = self._local.packed + self._remote.packed + struct.pack("!HH", protocol, len(packet))
        covered = (b"" if protocol == socket.IPPROTO_ICMP else pseudo_header) + packet
        struct.pack_into("!H", packet, 16 if protocol == socket.IPPROTO_TCP else 2, checksum(covered))
        return bytes(packet)

    def _split(self, ping: bytes) -> list[bytes]:
        """Two IP fragments. The kernel would cut only what exceeds our MTU."""
        cut, packet_id = len(ping) // 16 * 8, 1 + secrets.randbelow(0xFFFF)
        if self._ipv4:
            ends = self._local.packed + self._remote.packed
            first, second = (
                struct.pack("!B3xHHBB2x", 0x45, packet_id, place, 64, self._icmp) + ends
                for place in (0x2000, cut // 8)
            )
        else:
            first, second = (struct.pack("!BxHI", self._icmp, place, packet_id) for place in (1, cut))
        return [first + ping[:cut], second + ping[cut:]]

    def _read(self, packet: bytes, replies: Replies) -> None:
        source = packet[12:16] if self._ipv4 else packet[8:24]
        if source != self._remote.packed or len(packet) < self._ip_size + 8:
            return
        body = packet[self._ip_size :].ljust(32, b"\0")
        if self._ipv4:
            protocol, offset = packet[9], int.from_bytes(packet[6:8]) & 0x1FFF
        elif packet[6] == socket.IPPROTO_FRAGMENT:
            protocol, offset, body = body[0], int.from_bytes(body[2:4]) >> 3, body[8:]
        else:
            protocol, offset = packet[6], 0

        if protocol == self._icmp and not offset:
            message_type, token, size, split = _PING.unpack_from(body)
            if message_type == (0 if self._ipv4 else 129) and token == self._token:
                replies.echoed.add(Probe(Kind.SPLIT_PING if split else Kind.PING, size))
        elif protocol == socket.IPPROTO_TCP and not offset:
            ports = struct.unpack_from("!HH", body)
            for kind, port in self._ports.items():
                if ports == (port, self._dst_port) and body[20:28] == _ANSWER:
                    replies.echoed.add(Probe(kind, int.from_bytes(body[28:30])))
                elif ports == (self._dst_port, port) and body[13] & _TCP_RST:
                    replies.reset.add(kind)

    def _listen(self) -> socket.socket:
        """A packet socket, since it sees the answers before our own engine and firewall drop them."""
        try:
            listener = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_ALL))
        except PermissionError:
            raise SttError("no permission to send probes: run this as root") from None
        program = self._socket_filter()
        instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
        listener.setsockopt(
            socket.SOL_SOCKET,
            SO_ATTACH_FILTER,
            struct.pack("HP", len(program), ctypes.addressof(instructions)),
        )
        # On a busy host the buffer filled up before the filter was in place.
        with contextlib.suppress(BlockingIOError):
            while True:
                listener.recv(1, socket.MSG_DONTWAIT)
        return listener

    def _socket_filter(self) -> list[tuple[int, int, int, int]]:
        """Classic BPF that keeps the tunnel's own traffic from crowding the answers out."""
        word, half, byte, mask, equals, keep = 0x20, 0x28, 0x30, 0x54, 0x15, 0x06
        return [
            (word, 0, 0, 12 if self._ipv4 else 20),
            (equals, 0, 10, int.from_bytes(self._remote.packed[-4:])),
            (byte, 0, 0, 9 if self._ipv4 else 6),
            (equals, 8, 0, socket.IPPROTO_UDP),
            (equals, 0, 6, socket.IPPROTO_TCP),
            # TCP, with one of our two ports as its source or as its destination.
            (half, 0, 0, self._ip_size),
            (mask, 0, 0, 0xFFFE),
            (equals, 3, 0, self._token),
            (half, 0, 0, self._ip_size + 2),
            (mask, 0, 0, 0xFFFE),
            (equals, 0, 1, self._token),
            (keep, 0, 0, 256),
            (keep, 0, 0, 0),
        ]
