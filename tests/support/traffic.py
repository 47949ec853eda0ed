"""Send real traffic between namespaces and compare the bytes that arrive."""

import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovs_stt.linux.sockets import SO_RCVBUFFORCE
from tests.support.patience import IN_GUEST, PATIENCE

# Empty, odd, around the largest that fits one STT segment, full size, and fragmented.
UDP_SIZES = (0, 1, 101, 1372, 1373, 1400, 1401, 1452, 1472, 8000)
TCP_SIZE = 300_001 if IN_GUEST else 2_000_001
UDP_SEGMENT = 103
# Around the shortest TCP packets that need no padding, and the longest that fit one STT segment.
MESSAGE_SIZES = (*range(1, 42), 700, *range(1330, 1400, 2), 1448)

_ECHO = {socket.AF_INET: (socket.IPPROTO_ICMP, 8), socket.AF_INET6: (socket.IPPROTO_ICMPV6, 128)}
_ECHO_HEADER = struct.Struct("!BBHHH")
_CHECKSUM_ERRORS = (
    "IpInHdrErrors",
    "IcmpInCsumErrors",
    "TcpInCsumErrors",
    "UdpInCsumErrors",
    "Icmp6InCsumErrors",
    "Udp6InCsumErrors",
)
# An emulated switch loses a first upcall now and then. Elsewhere a lost datagram is a failure.
_UDP_ATTEMPTS = 3 if IN_GUEST else 1


def _family(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _assert_same(sent, received, what):
    if sent != received:
        pairs = enumerate(zip(sent, received, strict=False))
        offset = next((index for index, (one, other) in pairs if one != other), min(len(sent), len(received)))
        raise AssertionError(
            f"{what}: sent {len(sent)} bytes, got {len(received)}; they differ from {offset}"
        )


def can_ping(source, address, size=56, timeout=None):
    """Whether an echo of random bytes comes back. A changed reply is an error.

    The default timeout is short, for showing that a path is closed; `ping` shows that it is open.
    """
    family = _family(address)
    protocol, request_type = _ECHO[family]
    payload = os.urandom(size)
    deadline = time.monotonic() + (timeout or (3 if IN_GUEST else 1))
    source.sysctl({"net.ipv4.ping_group_range": f"{os.getgid()} {os.getgid()}"})
    with source.socket(family, socket.SOCK_DGRAM, protocol) as echo:
        echo.settimeout(0.25)
        while time.monotonic() < deadline:
            try:
                echo.sendto(_ECHO_HEADER.pack(request_type, 0, 0, 0, 1) + payload, (address, 0))
                reply = echo.recv(65536)
            except TimeoutError:
                continue
            except OSError:  # No route or no carrier, so far.
                time.sleep(0.1)
                continue
            _assert_same(payload, reply[_ECHO_HEADER.size :], f"ping from {source.name} to {address}")
            return True
    return False


def ping(source, address, size=56, timeout=PATIENCE):
    """Repeat an echo request until the same bytes come back."""
    assert can_ping(source, address, size, timeout), f"{source.name} cannot ping {address} with {size} bytes"


def _send_all(connection, data):
    connection.sendall(data)
    connection.shutdown(socket.SHUT_WR)


def _receive_all(connection):
    return b"".join(iter(lambda: connection.recv(1 << 20), b""))


def send_large_frames(*senders):
    """TCP makes a frame of a millisecond's worth of data, which is little on a slow or busy machine."""
    for sender in senders:
        sender.sysctl({"net.ipv4.tcp_min_tso_segs": 32, "net.ipv4.tcp_congestion_control": "reno"})


def set_gro_wait(host, device, nanoseconds):
    """How long GRO holds a packet in the hope of more to merge with it."""
    host.run("tee", f"/sys/class/net/{device}/gro_flush_timeout", input=str(nanoseconds))


def exchange_tcp(client, server, address, size=TCP_SIZE, timeout=PATIENCE):
    """Send random bytes each way at once over one connection to `address`, which `server` owns."""
    upload, download = os.urandom(size), os.urandom(size)
    with server.socket(_family(address)) as listener, client.socket(_family(address)) as near:
        listener.bind((address, 0))
        listener.listen()
        listener.settimeout(timeout)
        near.settimeout(timeout)
        near.connect(listener.getsockname())
        with listener.accept()[0] as far, ThreadPoolExecutor(4) as pool:
            far.settimeout(timeout)
            uploaded, downloaded = pool.submit(_receive_all, far), pool.submit(_receive_all, near)
            for sending in [pool.submit(_send_all, near, upload), pool.submit(_send_all, far, download)]:
                sending.result()
            _assert_same(upload, uploaded.result(), f"TCP from {client.name} to {address}")
            _assert_same(download, downloaded.result(), f"TCP from {address} to {client.name}")


def exchange_messages(client, server, address, sizes=MESSAGE_SIZES, timeout=PATIENCE):
    """Echo random bytes of each size over TCP, each as a packet of its own. None may be damaged."""
    errors_before = _checksum_errors(client, server)
    with server.socket(_family(address)) as listener, client.socket(_family(address)) as near:
        listener.bind((address, 0))
        listener.listen()
        near.settimeout(timeout)
        near.connect(listener.getsockname())
        with listener.accept()[0] as far:
            far.settimeout(timeout)
            for size in sizes:
                for sender, receiver in (near, far), (far, near):
                    message, received = os.urandom(size), b""
                    sender.setsockopt(socket.SOL_TCP, socket.TCP_NODELAY, 1)
                    sender.sendall(message)
                    while len(received) < size:
                        received += receiver.recv(size)
                    _assert_same(message, received, f"a TCP message of {size} bytes")
    assert _checksum_errors(client, server) == errors_before


def send_udp_trains(client, server, address, size, timeout=PATIENCE):
    """With UDP GSO. The datagrams must arrive in order."""
    # Each train ends in a short datagram, which takes fewer segments than those before it.
    trains = [os.urandom(20 * size + 100) for _ in range(5)]
    expected = [train[start : start + size] for train in trains for start in range(0, len(train), size)]
    kind = _family(address), socket.SOCK_DGRAM
    with client.socket(*kind) as near, server.socket(*kind) as far:
        far.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 22)
        far.settimeout(timeout)
        far.bind((address, 0))
        near.setsockopt(socket.SOL_UDP, UDP_SEGMENT, size)
        for train in trains:
            near.sendto(train, far.getsockname())
        assert [far.recv(65536) for _ in expected] == expected


def _pass_datagram(sender, receiver, destination, size, what, timeout):
    """Returns the address that the datagram came from."""
    payload = os.urandom(size)
    receiver.settimeout(timeout / _UDP_ATTEMPTS)
    for _ in range(_UDP_ATTEMPTS):
        sender.sendto(payload, destination)
        try:
            received, origin = receiver.recvfrom(65536)
        except TimeoutError:
            continue
        _assert_same(payload, received, what)
        return origin
    raise AssertionError(f"{what}: a datagram of {size} bytes never arrived")


def exchange_udp(client, server, address, sizes=UDP_SIZES, timeout=PATIENCE):
    """Send a random datagram of each size each way."""
    kind = (_family(address), socket.SOCK_DGRAM)
    with server.socket(*kind) as far, client.socket(*kind) as near:
        far.bind((address, 0))
        for size in sizes:
            origin = _pass_datagram(
                near, far, far.getsockname(), size, f"UDP from {client.name} to {address}", timeout
            )
            _pass_datagram(far, near, origin, size, f"UDP from {address} to {client.name}", timeout)


def stack_counters(namespace):
    """The IP stack's counters, named as by nstat: "TcpRetransSegs", "TcpOutRsts", "Udp6InDatagrams"."""
    with namespace.entered():
        tables = [Path("/proc/thread-self/net", name).read_text() for name in ("snmp", "netstat", "snmp6")]
    counters = {name: int(value) for name, value in map(str.split, tables[2].splitlines())}
    rows = [line.split() for line in (tables[0] + tables[1]).splitlines()]
    for (group, *names), (_, *values) in zip(rows[::2], rows[1::2], strict=True):
        counters |= {group[:-1] + name: int(value) for name, value in zip(names, values, strict=True)}
    return counters


def _checksum_errors(*namespaces):
    counters = {namespace.name: stack_counters(namespace) for namespace in namespaces}
    return {(where, name): values[name] for where, values in counters.items() for name in _CHECKSUM_ERRORS}


def exchange_all(one, one_addresses, other, other_addresses, tcp_size=TCP_SIZE):
    """Small and fragmented pings, UDP and TCP, both ways, for each pair of addresses.

    Neither end may see a bad checksum meanwhile: TCP would hide that by sending again.
    """
    errors_before = _checksum_errors(one, other)
    for one_address, other_address in zip(one_addresses, other_addresses, strict=True):
        for size in (56, 8000):
            ping(one, other_address, size)
            ping(other, one_address, size)
        exchange_udp(one, other, other_address)
        exchange_tcp(one, other, other_address, tcp_size)
    assert _checksum_errors(one, other) == errors_before
