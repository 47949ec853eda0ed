"""The traffic that iperf3 cannot measure: requests, datagrams, and streams of less than a second.

iperf3 has no request/response test, and its UDP sender makes several system calls for each datagram.
It times only whole seconds, and from version 3.16 on does not notice when it has sent a set amount.
The loops here make only the calls that move data, so nearly all their time is the kernel's.

This file runs as a script on the standard library alone, so that it starts within milliseconds.
A sink prints "listening" when it is ready. A side that counts ends by printing one JSON object.
"""

import contextlib
import itertools
import os
import select
import signal
import socket
import struct
import sys
import threading
import time

# From linux/in.h and asm-generic/socket.h; Python does not name them.
IP_MTU_DISCOVER = 10
IP_PMTUDISC_OMIT = 5
SO_RCVBUFFORCE = 33

TIMEOUT = 10.0
# The UDP sink takes this much silence to mean that the link's queues are empty.
SILENCE_MICROSECONDS = 30_000
RECEIVE_BUFFER = 2 << 20
CALLS_PER_CLOCK_READING = 32
# As iperf3's.
BLOCK = 128 << 10
# tcpi_total_retrans and tcpi_bytes_acked.
TCP_INFO = struct.Struct("100xI16xQ")


def report(count: int, seconds: float = 0.0, retransmissions: int = 0) -> None:
    print(f'{{"count": {count}, "seconds": {seconds}, "retransmissions": {retransmissions}}}', flush=True)


def accept(address: str, port: int, flows: int) -> list[socket.socket]:
    with socket.create_server((address, port), backlog=flows) as listener:
        listener.settimeout(TIMEOUT)
        print("listening", flush=True)
        return [listener.accept()[0] for _ in range(flows)]


def drain(address: str, port: int, flows: int) -> None:
    def read(connection: socket.socket) -> None:
        buffer = bytearray(BLOCK)
        with contextlib.suppress(ConnectionError):
            while connection.recv_into(buffer):
                pass

    for connection in accept(address, port, flows):
        threading.Thread(target=read, args=(connection,)).start()


def stream(address: str, port: int, flows: int, seconds: float, congestion: str) -> None:
    """Write to each connection as fast as it takes it, and count the bytes that were acknowledged."""
    block = os.urandom(BLOCK)

    def write(connection: socket.socket) -> None:
        while True:
            connection.send(block)

    connections = [socket.socket() for _ in range(flows)]
    for connection in connections:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, congestion.encode())
        # What is still unsent at the end must not run into the next round.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.settimeout(TIMEOUT)
        connection.connect((address, port))
        connection.settimeout(None)
    started = time.monotonic()
    for connection in connections:
        threading.Thread(target=write, args=(connection,), daemon=True).start()
    time.sleep(seconds)
    states = [one.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size) for one in connections]
    passed = time.monotonic() - started
    retransmissions, acknowledged = map(sum, zip(*map(TCP_INFO.unpack, states), strict=True))
    report(acknowledged, passed, retransmissions)


def answer(address: str, port: int, flows: int) -> None:
    connections = accept(address, port, flows)
    # The asking side stops while answers are on their way, which resets its connections.
    with contextlib.suppress(ConnectionError):
        echo(connections, float("inf"))


def ask(address: str, port: int, flows: int, seconds: float) -> None:
    """Keep one one-byte request under way on each connection, and count the answers."""
    connections = [socket.create_connection((address, port), TIMEOUT) for _ in range(flows)]
    started = time.monotonic()
    for connection in connections:
        connection.send(b"?")
    count = echo(connections, started + seconds)
    report(count, time.monotonic() - started)


def echo(connections: list[socket.socket], until: float) -> int:
    """Send back each byte that arrives, until the time is up or the other side closes."""
    for connection in connections:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    read, write, now = os.read, os.write, time.monotonic
    # One flow waits in read(), which saves the call to epoll.
    ready = [(connections[0].fileno(), select.EPOLLIN)] * CALLS_PER_CLOCK_READING
    poller = select.epoll() if len(connections) > 1 else None
    if poller:
        for connection in connections:
            poller.register(connection, select.EPOLLIN)
    count = 0
    while not count or now() < until:
        if poller:
            ready = poller.poll(TIMEOUT)
        for descriptor, _ in ready:
            byte = read(descriptor, 1)
            if not byte:
                return count
            write(descriptor, byte)
            count += 1
    return count


def receive(address: str, port: int) -> None:
    """Count datagrams until SIGTERM has come and the link has fallen silent."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with socket.socket(type=socket.SOCK_DGRAM) as sink:
        sink.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, RECEIVE_BUFFER)
        sink.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, SILENCE_MICROSECONDS))
        sink.bind((address, port))
        print("listening", flush=True)
        receive_into, buffer = sink.recv_into, bytearray(2048)
        count = 0
        while True:
            try:
                while True:
                    receive_into(buffer)
                    count += 1
            except BlockingIOError:
                if signal.SIGTERM in signal.sigpending():
                    break
    report(count)


def send(address: str, port: int, size: int, seconds: float) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as source:
        # Size datagrams by the device's MTU alone, as a tenant does that knows nothing of the tunnel.
        source.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_OMIT)
        source.connect((address, port))
        write, descriptor, payload = os.write, source.fileno(), os.urandom(size)
        started = time.monotonic()
        count = 0
        while time.monotonic() < started + seconds:
            for datagram in itertools.repeat(payload, CALLS_PER_CLOCK_READING):
                write(descriptor, datagram)
            count += CALLS_PER_CLOCK_READING
        report(count, time.monotonic() - started)


def main(role: str, address: str, port: str, *rest: str) -> None:
    if role == "drain":
        drain(address, int(port), int(rest[0]))
    elif role == "stream":
        stream(address, int(port), int(rest[0]), float(rest[1]), rest[2])
    elif role == "answer":
        answer(address, int(port), int(rest[0]))
    elif role == "ask":
        ask(address, int(port), int(rest[0]), float(rest[1]))
    elif role == "receive":
        receive(address, int(port))
    elif role == "send":
        send(address, int(port), int(rest[0]), float(rest[1]))
    else:
        sys.exit(f"unknown role {role}: use drain, stream, answer, ask, receive or send")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        sys.exit(str(error))
