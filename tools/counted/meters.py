"""Traffic between two namespaces, and the instructions that the whole guest runs for it."""

from __future__ import annotations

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
# They cover slow start, and the switches' first upcalls.
_WARM_UP_ROUNDS = 3
_ECHO_REQUEST = struct.pack("!BBHHH", 8, 0, 0, 0, 1) + bytes(56)
_TIMEOUT = struct.pack("ll", 10, 0)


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


class Pings(Meter):
    unit = "thousand instructions"

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        ends.sender.sysctl({"net.ipv4.ping_group_range": f"{os.getgid()} {os.getgid()}"})
        with ends.sender.socket(type=socket.SOCK_DGRAM, proto=socket.IPPROTO_ICMP) as echo:
            echo.connect((ends.address, 0))
            yield _taking_turns(_ECHO_REQUEST, (echo, echo))


class Requests(Meter):
    unit = "thousand instructions"

    @contextmanager
    def traffic(self, ends: Ends) -> Iterator[Round]:
        with ends.receiver.socket() as listener, ends.sender.socket() as near:
            listener.bind((ends.address, 0))
            listener.listen()
            near.connect(listener.getsockname())
            with listener.accept()[0] as far:
                yield _taking_turns(b"?", (near, far), (far, near))


def _taking_turns(message: bytes, *steps: tuple[socket.socket, socket.socket]) -> Round:
    """At each step, one socket sends and one receives."""
    for _, reader in steps:
        # Python's own timeout would add a poll() to each call.
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _TIMEOUT)

    def one_round() -> float:
        for writer, reader in steps * _REQUESTS_PER_ROUND:
            writer.send(message)
            reader.recv(128)
        return _REQUESTS_PER_ROUND * 1000

    return one_round


_METERS = {
    "tcp": PacedStream(800_000_000),
    "fast": PacedStream(2_000_000_000),
    "ping": Pings(),
    "rr": Requests(),
    "late": UnpacedStream(),
    "rate": UnpacedStream(),
}


def meter_of(row: CountedRow) -> Meter:
    return _METERS[row.workload.partition("-")[0]]
