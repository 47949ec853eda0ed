"""Two hosts with a kernel tunnel between them, and what tells whether it is accelerated."""

import json
import os
import socket
import struct
import threading
from contextlib import contextmanager, suppress

from ovs_stt.lab.waiting import WaitTimeout
from ovs_stt.linux import libbpf
from tests.support.hosts import report
from tests.support.patience import IN_GUEST, PATIENCE, wait_until
from tests.support.traffic import exchange_tcp, send_large_frames

UNDERLAY = "192.0.2.0/24,2001:db8::/64"
DEVICE = "tun0"
SIZE = 400_001 if IN_GUEST else 2_000_001


def add_tunnel(lab, settings="vxlan id 42 dstport 4789", ipv6=False, device=DEVICE, network=0):
    """Gives each of the first two hosts a device, with 10.NETWORK.0.x and fd00:NETWORK::x."""
    a, b = lab.hosts[:2]
    for host, peer in (a, b), (b, a):
        remote = peer.address6 if ipv6 else peer.address
        host.ip(
            f"link add {device} mtu {1200 if 'options' in settings else 1400} type {settings} remote {remote}"
        )
        host.add_addresses(device, f"10.{network}.0.{host.number}/24", f"fd00:{network}::{host.number}/64")


def set_profile_beyond_nics(lab, name):
    """The accelerator needs TSO. So the hosts keep it, and the middle cuts and sums as a NIC would."""
    lab.set_profile(name)
    lab.each(lambda host: host.set_offloads(host.underlay, {"tx": True, "tso": True}))


def accelerate(host, *options, networks=UNDERLAY):
    host.daemon.start("--accelerate", networks, "--no-relay", *options)


def accelerator(host):
    return report(host)["accelerator"]


def count(host, counter):
    return sum(peer["counters"][counter] for peer in (accelerator(host) or {}).get("peers", ()))


def states(host):
    """The reason of each peer that has one, and the state of the others."""
    return {peer["reason"] or peer["state"] for peer in accelerator(host)["peers"]}


def drops(host):
    return {reason: number for reason, number in accelerator(host)["drops"].items() if number}


def exchange_as_stt(near, far, address, hosts=None, size=SIZE):
    """Exchanges bytes until a new connection carries most of them as STT, both ways."""
    hosts = hosts or [getattr(end, "host", end) for end in (near, far)]

    def is_stt():
        before = [count(host, "tx_bytes") for host in hosts]
        exchange_tcp(near, far, address, size)
        return all(count(host, "tx_bytes") - old > size / 2 for host, old in zip(hosts, before, strict=True))

    send_large_frames(near, far)
    try:
        wait_until(is_stt, "bulk TCP to go as STT")
    except WaitTimeout as error:
        raise AssertionError([accelerator(host) for host in hosts]) from error


def _exchange_until(is_reached, state, host, near, far, address):
    def has_state():
        exchange_tcp(near, far, address, SIZE)
        return is_reached(states(host))

    send_large_frames(near, far)
    try:
        wait_until(has_state)
    except WaitTimeout as error:
        raise AssertionError(f"{host.name} has {states(host)}, not {state}") from error


def exchange_until(state, near, far, address):
    """Exchanges bytes until `near` reports this state or reason for its peer."""
    _exchange_until(lambda found: found == {state}, state, near, near, far, address)


def exchange_until_listed(reason, host, near, far, address):
    """The same for a host with several tunnels, of which one must report the reason."""
    _exchange_until(lambda found: reason in found, reason, host, near, far, address)


@contextmanager
def nft(namespace, family, body):
    namespace.run("nft", "-f", "-", input=f"table {family} test {{\n{body}\n}}\n")
    try:
        yield
    finally:
        namespace.run("nft", "delete", "table", family, "test")


def dropped_between(lab, *matches):
    """The network between the hosts drops what matches."""
    devices = ", ".join(f'"{lab.middle.port(host)}"' for host in lab.hosts)
    rules = "".join(f"{match} drop; " for match in matches)
    return nft(
        lab.middle,
        "netdev",
        f"chain in {{ type filter hook ingress devices = {{ {devices} }} priority 0; {rules} }}",
    )


def programs_on(host, device):
    """How many are attached, by tcx or as filters."""
    ifindex = host.ip_json(f"link show dev {device}")[0]["ifindex"]
    with host.entered():
        chains = [
            libbpf.tcx_programs(ifindex, side) or () for side in (libbpf.TCX_INGRESS, libbpf.TCX_EGRESS)
        ]
    listings = (
        host.run("tc", "filter", "show", "dev", device, side).stdout for side in ("ingress", "egress")
    )
    return sum(map(len, chains)) + sum(listing.count("direct-action") for listing in listings)


def counted(namespace, table="test", field="bytes"):
    """What the counter `seen` of an inet table holds."""
    listing = json.loads(namespace.run("nft", "--json", "list", "counter", "inet", table, "seen").stdout)
    return sum(item["counter"][field] for item in listing["nftables"] if "counter" in item)


class BulkFlow:
    """Large writes over one IPv4 connection while the block lasts.

    Each is read before the next is sent, so no queue overflows. Afterwards `lost` holds the bytes that TCP
    sent and that did not arrive. Retransmissions would not tell, since a busy machine causes them too.
    """

    _CHUNK = os.urandom(60_000)
    # IPv4 and TCP with timestamps.
    _HEADERS = 52
    # In struct tcp_info.
    _BYTES_SENT = struct.Struct("=200xQ")

    def __init__(self, client, server, address):
        send_large_frames(client)
        self._server = server
        with server.socket() as listener:
            listener.bind((address, 0))
            listener.listen()
            self._near = client.socket()
            self._near.connect(listener.getsockname())
            self._far = listener.accept()[0]
        self._far.settimeout(PATIENCE)
        self._near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        self.chunks = 0
        self._failure = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        rule = f"tcp dport {self._far.getsockname()[1]} counter name seen"
        chain = f"chain in {{ type filter hook input priority 0; {rule}; }}"
        self._server.run("nft", "-f", "-", input=f"table inet bulk {{\ncounter seen {{}}\n{chain}\n}}\n")
        self._thread.start()
        self.await_progress()
        return self

    def __exit__(self, failure, *_):
        with self._near, self._far:
            try:
                if not failure:
                    self.await_progress()
            finally:
                self._stopping.set()
                self._thread.join()
            # A last retransmission may still be on its way.
            with suppress(WaitTimeout):
                wait_until(lambda: not self._missing(), timeout=3)
            self.lost = self._missing()
        self._server.run("nft", "delete", "table", "inet", "bulk")

    def _missing(self):
        info = self._near.getsockopt(socket.SOL_TCP, socket.TCP_INFO, self._BYTES_SENT.size)
        size, packets = (counted(self._server, "bulk", field) for field in ("bytes", "packets"))
        return self._BYTES_SENT.unpack(info)[0] - (size - self._HEADERS * packets)

    def await_progress(self):
        before = self.chunks
        wait_until(lambda: self._failure or self.chunks >= before + 10, "the flow to go on")
        assert not self._failure

    def _run(self):
        try:
            while not self._stopping.wait(0.005):
                self._near.sendall(self._CHUNK)
                received = b""
                while len(received) < len(self._CHUNK):
                    received += self._far.recv(len(self._CHUNK))
                assert received == self._CHUNK
                self.chunks += 1
        except (OSError, AssertionError) as failure:
            self._failure = failure
