"""Traffic between two namespaces, and the instructions that the whole guest runs for it."""

from __future__ import annotations

import itertools
import math
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from ovs_stt.bench.counted import CountedRow
from ovs_stt.bench.end import TRAFFIC_PORTS
from ovs_stt.bench.generator import SO_RCVBUFFORCE
from ovs_stt.errors import SttError
from ovs_stt.lab import Namespace

# Lets a round's traffic pass, and returns how much that was, in the meter's unit.
Round = Callable[[], float]

_PORT = TRAFFIC_PORTS[0]
# Most rounds then miss the switches' own work, which comes twice a second.
_SECONDS_PER_ROUND = 0.1
_MOST_EMPTY_ROUNDS = 50
_FIRST_BYTES = 2_000_000
_REQUESTS_PER_ROUND = 100
# Keeps a round of large answers as short as one of small ones.
_BYTES_PER_ROUND = 1 << 20
# They cover slow start, and the switches' first upcalls.
_WARM_UP_ROUNDS = 3
_ECHO_REQUEST = struct.pack("!BBHHH", 8, 0, 0, 0, 1) + bytes(56)
_TIMEOUT = struct.pack("ll", 10, 0)
_DATAGRAM = 1300
# From asm-generic/socket.h and linux/udp.h; Python does not name them.
_SO_SNDBUFFORCE, _UDP_SEGMENT, _UDP_GRO = 32, 103, 104
_NGINX_CONFIGURATION = """
daemon off; master_process off; user root; pid nginx.pid; events {{}}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 1000000;
    server {{ listen {port}; root .; }}
}}
"""


class Ends(NamedTuple):
    sender: Namespace
    receiver: Namespace
    address: str


class Meter:
    unit: ClassVar[str]

    def measure(self, one_round: Round, rounds: int, instructions: Callable[[], int]) -> list[float]:
        """Instructions for each unit of traffic, round by round."""
        return [cost / amount for amount, cost in _clocked(one_round, rounds, instructions)]

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        raise NotImplementedError
        yield

    @contextmanager
    def warmed_up(self, ends: Ends) -> Iterator[Round]:
        try:
            with self.traffic(ends) as one_round:
                for _ in range(_WARM_UP_ROUNDS):
                    one_round()
                yield one_round
        except OSError as error:
            raise SttError(f"the traffic stopped: {error}") from None


def _clocked(one_round: Round, rounds: int, clock: Callable[[], int]) -> Iterator[tuple[float, int]]:
    """Each round's traffic, and how far the clock went meanwhile."""
    one_round()
    before = clock()
    for _ in range(rounds):
        amount, after = one_round(), clock()
        yield amount, after - before
        before = after


@dataclass(frozen=True)
class PacedStream(Meter):
    """One CUBIC stream. Unpaced, the size of its TSO frames would follow the emulator's real timing."""

    unit = "instructions/byte"
    iperf: ClassVar[tuple[str, ...]] = ("iperf3",)
    bits_per_second: int

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        with ExitStack() as stack:
            server = ends.receiver.spawn(*self.iperf, "-s", "-p", _PORT, "-i", 0, "--forceflush")
            stack.callback(server.kill)
            server.wait_for_output("listening")
            options = ("-p", _PORT, "-C", "cubic", "--fq-rate", self.bits_per_second, "-t", 0, "-i", 0)
            client = ends.sender.spawn(*self.iperf, "-c", ends.address, *options)
            stack.callback(client.kill)
            statistics_file = Path(f"/proc/{server.pid}/io")

            def bytes_read() -> int:
                return int(statistics_file.read_bytes().split()[1])

            client.wait_for(lambda: bytes_read() > _FIRST_BYTES, "the first bytes", timeout=10)
            total = bytes_read()

            def one_round() -> float:
                nonlocal total
                before = total
                for _ in range(_MOST_EMPTY_ROUNDS):
                    time.sleep(_SECONDS_PER_ROUND)
                    if (total := bytes_read()) > before:
                        return total - before
                raise SttError(f"the stream has stalled. {client.output().strip()}")

            yield one_round


@dataclass(frozen=True)
class UnpacedStream(PacedStream):
    """Its rate by the guest's clock: on a CPU that runs 10^9 instructions a second for both hosts."""

    unit = "Gbit/s of guest time"
    # Or the receiver would take the CPU from the sender at every packet, which no other host's can.
    iperf = ("chrt", "--batch", "0", "iperf3")
    bits_per_second: int = 0

    def measure(self, one_round: Round, rounds: int, instructions: Callable[[], int]) -> list[float]:
        return [8 * amount / passed for amount, passed in _clocked(one_round, rounds, time.monotonic_ns)]


class Exchanges(Meter):
    """Traffic that takes turns, so that one thread can be both ends."""

    unit = "thousand instructions"


class Pings(Exchanges):
    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        ends.sender.sysctl({"net.ipv4.ping_group_range": f"{os.getgid()} {os.getgid()}"})
        with ends.sender.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as echo:
            echo.connect((ends.address, 0))
            yield _taking_turns(_Step(echo, _ECHO_REQUEST, echo, len(_ECHO_REQUEST)))


@dataclass(frozen=True)
class Requests(Exchanges):
    """One exchange is a request for each of the sizes."""

    sizes: tuple[int, ...]

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        with ends.receiver.socket() as listener, ends.sender.socket() as near:
            listener.bind((ends.address, 0))
            listener.listen()
            near.connect(listener.getsockname())
            with listener.accept()[0] as far:
                # Nobody reads the answer until all of it has been written.
                far.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 4 * _BYTES_PER_ROUND)
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                pairs = (
                    (_Step(near, b"?", far, 1), _Step(far, bytes(size), near, size)) for size in self.sizes
                )
                yield _taking_turns(*itertools.chain(*pairs))


@dataclass(frozen=True)
class Files(Exchanges):
    """HTTP requests for one file, on a connection that stays open."""

    size: int

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        folder, request = ends.receiver.directory, b"GET /file HTTP/1.1\r\nHost: tenant\r\n\r\n"
        (folder / "file").write_bytes(bytes(self.size))
        (folder / "nginx.conf").write_text(_NGINX_CONFIGURATION.format(port=_PORT))
        with ExitStack() as stack:
            server = ends.receiver.spawn("nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr")
            stack.callback(server.stop)
            server.wait_for((folder / "nginx.pid").exists, "the start")
            client = stack.enter_context(ends.sender.socket())
            client.connect((ends.address, _PORT))
            client.send(request)
            header, gap, _ = client.recv(1024, socket.MSG_PEEK).partition(b"\r\n\r\n")
            if not header.startswith(b"HTTP/1.1 200"):
                raise SttError(f"nginx answered {header!r}")
            length = len(header + gap) + self.size
            client.recv(length, socket.MSG_WAITALL)
            yield _taking_turns(_Step(client, request, client, length))


@dataclass(frozen=True)
class Datagrams(Exchanges):
    """Several in one send use UDP's segmentation and receive offloads, as QUIC does."""

    in_one_send: int

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        kind, size = socket.SOCK_DGRAM, self.in_one_send * _DATAGRAM
        with ends.sender.socket(type=kind) as near, ends.receiver.socket(type=kind) as far:
            if self.in_one_send > 1:
                near.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, _DATAGRAM)
                far.setsockopt(socket.IPPROTO_UDP, _UDP_GRO, 1)
            far.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _BYTES_PER_ROUND)
            far.bind((ends.address, 0))
            near.connect(far.getsockname())
            yield _taking_turns(_Step(near, bytes(size), far, size))


class _Step(NamedTuple):
    writer: socket.socket
    message: bytes
    reader: socket.socket
    expected: int


def _taking_turns(*steps: _Step) -> Round:
    """At each step, one socket sends and one receives."""
    for step in steps:
        # Python's own timeout would add a poll() to each call.
        step.reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)
    buffer = bytearray(max(step.expected for step in steps))
    exchanges = min(
        _REQUESTS_PER_ROUND // math.ceil(len(steps) / 2), math.ceil(_BYTES_PER_ROUND / len(buffer))
    )

    def one_round() -> float:
        for writer, message, reader, missing in steps * exchanges:
            writer.send(message)
            while missing:
                if not (received := reader.recv_into(buffer)):
                    raise ConnectionError("the other end hung up")
                missing -= received
        return exchanges * 1000

    return one_round


def meter_of(row: CountedRow) -> Meter:
    meters: dict[str, Meter] = {
        **dict.fromkeys(("tcp", "tap"), PacedStream(800_000_000)),
        "fast": PacedStream(2_000_000_000),
        **dict.fromkeys(("late", "rate"), UnpacedStream()),
        "ping": Pings(),
        **dict.fromkeys(("rr", "answer", "host"), Requests((row.size,))),
        "mixed": Requests((16 << 10, *[1 << 10] * 49)),
        "nginx": Files(row.size),
        "udp": Datagrams(1),
        "gso": Datagrams(40),
    }
    return meters[row.workload.partition("-")[0]]
