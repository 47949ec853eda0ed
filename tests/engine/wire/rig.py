"""A host with a real daemon, and a peer that is nothing but a packet socket."""

import itertools
import os
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ovs_stt.daemon.client import fetch_report
from ovs_stt.protocol import Offload, Reassembler, Segment, checksum
from tests.engine.wire.tcp_stream import finished_frames
from tests.support import PATIENCE, mac_of, set_gro_wait, wait_until
from tests.support.packet_socket import Arrival, PacketSocket
from tests.support.packets import (
    KEY,
    TUNNEL4,
    TUNNEL6,
    UDP,
    Inner,
    frame_header,
    partial_frame,
    patched,
    raw_frame,
    split,
)

BLUE_KEY = KEY ^ 1 << 63
# The devices of the host under test, each with the tunnel that leads to it.
PORTS = {
    "red4": TUNNEL4,
    "red6": TUNNEL6,
    "blue4": replace(TUNNEL4, key=BLUE_KEY),
    "blue6": replace(TUNNEL6, key=BLUE_KEY),
}
DEVICE_MTU = 65535
# Of a reassembly entry, in seconds.
LIFETIME = 0.5
_MARKER = raw_frame(b"That is all. " * 5)
# With no IP length, a frame is left to the daemon.
_SLOW_MARKER = patched(partial_frame(Inner(_MARKER, protocol=UDP)), 18 + 16, bytes(2))


@dataclass
class Outcome:
    arrivals: dict[str, list[Arrival]]
    # Segments that the daemon was handed.
    slow: int
    # Without timeouts, which belong to earlier tests.
    drops: dict[str, int]

    @property
    def frames(self):
        """By device; a device that got nothing is left out."""
        return {
            name: [frame for arrival in arrivals for frame in finished_frames(arrival)]
            for name, arrivals in self.arrivals.items()
            if arrivals
        }


def second_first(segments):
    first, second, *rest = segments
    return [second, first, *rest]


def specified(segments):
    """What the protocol library delivers, in the form of `Outcome.frames`."""
    reassembler, frames = Reassembler(in_pieces=True), {}
    names = {(tunnel.src, tunnel.key): name for name, tunnel in PORTS.items()}
    for segment in segments:
        for tunnel, frame in reassembler.receive(segment.pack(), 0):
            if name := names.get((tunnel.src, tunnel.key)):
                frames.setdefault(name, []).append(frame)
    return frames


@contextmanager
def on_cpu(cpu):
    """veth receives on the sender's CPU, so only a sender that stays there keeps its order."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(allowed)[cpu]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


class Wire(PacketSocket):
    """Sends IP packets from one lab host to another."""

    def __init__(self, sender, receiver):
        super().__init__(sender, sender.underlay)
        self._macs = bytes.fromhex((mac_of(receiver) + mac_of(sender)).replace(":", ""))

    def frame_for(self, packet, tags=b""):
        packet = packet.pack() if isinstance(packet, Segment) else packet
        ethertype = b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00"
        return (self._macs + tags + ethertype + packet).ljust(60, b"\xaa")

    def send_packet(self, packet, tags=b""):
        self.send(self.frame_for(packet, tags))

    def send_uncut(self, segment, size):
        """As one TSO packet, which a veth with TSO hands over as it is."""
        tcp = 34 if segment.src.version == 4 else 54
        seed = checksum(segment.src.packed + segment.dst.packed, 6 + 20 + len(segment.payload)) ^ 0xFFFF
        frame = patched(self.frame_for(segment), tcp + 16, seed.to_bytes(2))
        self.send(frame, Offload(checksum_start=tcp, checksum_offset=16, mss=size))


class Rig:
    def __init__(self, lab):
        self.lab = lab
        self.peer, self.host = lab.hosts
        self.link = None
        self._frame_ids = itertools.count(1)
        self._ports = {}
        self.wire = Wire(self.peer, self.host)
        # Without addresses, the peer's own stack answers nothing.
        self.peer.ip("address flush dev eth0")
        self.host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
        mac = mac_of(self.peer)
        self.host.ip(*(f"neighbour replace {t.src} lladdr {mac} dev eth0" for t in (TUNNEL4, TUNNEL6)))
        self.host.daemon.start()
        for name, tunnel in PORTS.items():
            self.add_port(name, "remote", str(tunnel.src), "key", hex(tunnel.key))
        # The first packet to or from a peer waits for the daemon, and later ones might overtake it.
        for name, tunnel in PORTS.items():
            self.wire.send_packet(self.split(frame_header(tunnel.key) + _MARKER, tunnel=tunnel)[0])
            _until_marker(self._ports[name])
            self.send(name, [])
        self._counts = self._read_counts()

    def close(self):
        for packet_socket in self.wire, *self._ports.values():
            packet_socket.close()

    def add_port(self, name, *words):
        self.host.stt("link", "add", name, *words)
        self.host.ip(f"link set dev {name} mtu {DEVICE_MTU} up")
        self._ports[name] = PacketSocket(self.host, name)

    def remove_port(self, name):
        self._ports.pop(name).close()
        self.host.stt("link", "del", name)

    def set_link(self, profile):
        if profile != self.link:
            self.lab.set_profile(profile)
            # A sender in Python is too slow for GRO to merge anything, unless GRO waits.
            wait = 2_000_000 if profile in ("wire", "split") else 0
            set_gro_wait(self.host, "eth0", wait)
            self.link = profile
            # The daemon may judge the peers anew, and a segment that waits for it would come late.
            self.forget_counts()
            self._arrivals_after(lambda: None)
            self.forget_counts()

    @contextmanager
    def link_mtu(self, mtu):
        self.lab.each(lambda host: host.ip(f"link set dev eth0 mtu {mtu}"))
        try:
            yield
        finally:
            self.lab.each(lambda host: host.ip("link set dev eth0 mtu 1500"))
            long_frame = [(raw_frame(bytes(2000)), None)]
            wait_until(lambda: len(self.send("red4", long_frame)) == 2, "the engine to follow the MTU")

    def port(self, name):
        return self._ports[name]

    def next_id(self):
        return next(self._frame_ids)

    def split(self, stt_frame, size=1440, tunnel=TUNNEL4, **fields):
        """Segments under an ID that no other test has left in the tables."""
        return split(stt_frame, size, tunnel, self.next_id(), **fields)

    def forget_counts(self):
        self._counts = self._read_counts()

    def receive(self, packets, drops=0):
        """What the host makes of these segments or IP packets.

        The daemon publishes its drops a moment late, so a test says how many to wait for.
        """
        packets = list(packets)
        return self.observe(lambda: [self.wire.send_packet(packet) for packet in packets], drops)

    def observe(self, sending, drops=0):
        started = time.monotonic()
        arrivals = self._arrivals_after(sending)
        if time.monotonic() - started > 0.9 * LIFETIME:
            # The machine stalled, and frames may have expired halfway. Let the rest expire, and repeat.
            time.sleep(1.1 * LIFETIME)
            self.forget_counts()
            arrivals = self._arrivals_after(sending)
        before = self._counts

        def outcome_with_the_drops():
            self.forget_counts()
            risen = self._counts - before
            del risen["reassembly_timeout"]
            slow = risen.pop("slow_path_segments") - 2  # The two markers.
            return risen.total() >= drops and Outcome(arrivals, slow, dict(risen))

        return wait_until(outcome_with_the_drops, f"{drops} drops to be counted")

    def send(self, name, frames):
        """The segments that leave the host for these pairs of frame and offload, as IP packets."""
        self.wire.drain()
        with on_cpu(0):
            for frame, offload in [*frames, (_MARKER, None)]:
                self._ports[name].send(frame, offload)
        return [arrival.frame[14:] for arrival in _until_marker(self.wire) if _is_tcp(arrival.frame)]

    def _arrivals_after(self, sending):
        with on_cpu(0):
            sending()
            # Behind everything else on both paths. So what has not come when this does, never will.
            # The same addresses and ports push out what GRO holds: hence one marker for each IP version.
            for tunnel in TUNNEL4, TUNNEL6:
                self.wire.send_packet(*self.split(_SLOW_MARKER, tunnel=tunnel))
        arrivals = {name: _until_marker(self._ports[name]) for name in ("red4", "red6")}
        return arrivals | {name: port.drain() for name, port in self._ports.items() if name not in arrivals}

    def _read_counts(self):
        """From the report of `ovs-stt show --json`, without starting a process for it."""
        report = fetch_report(self.host.rundir)
        return Counter(report["drops"], slow_path_segments=report["counters"]["slow_path_segments"])


def _is_tcp(frame):
    return (frame[12:14], frame[23]) == (b"\x08\x00", 6) or (frame[12:14], frame[20]) == (b"\x86\xdd", 6)


def _until_marker(packet_socket):
    arrivals, deadline = [], time.monotonic() + PATIENCE
    while (arrival := packet_socket.receive(max(deadline - time.monotonic(), 0))) is not None:
        if arrival.frame.endswith(_MARKER):
            return arrivals
        arrivals.append(arrival)
    raise AssertionError(f"the closing frame did not come after {len(arrivals)} others")
