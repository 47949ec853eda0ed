"""Parsing, admission and reassembly, with the receiving program run on built packets (BPF_PROG_RUN).

There is no daemon, no device and no traffic. A test run leaves the delivered frame in its packet.
"""

import ctypes
import errno
import itertools
import random
import struct
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import ip_address, ip_network

import pytest

from ovs_stt.engine.spec import Device, PortSpec
from ovs_stt.engine.tables import counters, layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.drops import DROP_CODES
from ovs_stt.engine.tables.port_tables import Endpoint, Port, PortTables
from ovs_stt.linux import libbpf
from ovs_stt.protocol import Reassembler
from tests.support.packets import (
    KEY,
    TUNNEL4,
    TUNNEL6,
    UDP,
    Inner,
    flipped,
    frame_header,
    partial_frame,
    patched,
    raw_frame,
    split,
    with_outer_options,
)

CLONE_NEWNET = 0x40000000
# A test run's packet comes in on lo. The others are no device's.
LOOPBACK, PORT_DEVICE, OTHER_DEVICE = 1, 900, 901
PASSED_ON, REDIRECTED = -1, 7
# struct bpf_test_run_opts: its size, the packet in and out, their lengths, and the result.
TEST_RUN = struct.Struct("NPPII24xI4x")
DATA = random.Random(0).randbytes(3000)
FRAME = raw_frame(DATA[:100])


class Receiver:
    """Has one port for each tunnel, and admits their senders."""

    def __init__(self):
        # The programs read the IPsec policies and routes of the namespace in which they are run.
        self._thread = ThreadPoolExecutor(1)
        assert self._thread.submit(ctypes.CDLL(None).unshare, CLONE_NEWNET).result() == 0
        self.tables = BpfObject({})
        self._frame_ids = itertools.count(1)
        self.tables["stt_listening"].put(layout.FIRST, (1 << 7471).to_bytes(8192, "little"))
        ports = PortTables(self.tables)
        for slot, tunnel in enumerate((TUNNEL4, TUNNEL6)):
            spec = PortSpec(f"p{slot}", "link", Device(f"p{slot}"), tunnel.src, in_key=KEY)
            ports.replace(None, Port(spec, slot, Endpoint(PORT_DEVICE + 2 * slot, is_up=True)))
            self.tables["stt_addresses"].put(layout.pack_address(tunnel.dst), layout.PRESENT)

    def reset(self):
        self.tables.configure(allow_all=True, ipsec_stamp=0)
        for name in "stt_senders", "stt_allowed", "stt_underlays":
            self.tables[name].replace_all({})
        for tunnel in TUNNEL4, TUNNEL6:
            self.tables["stt_senders"].put(layout.SenderKey(tunnel.src).pack(), layout.SENDER.pack(0))
            self.judge(tunnel, 0)
            self.judge(tunnel, LOOPBACK)

    def close(self):
        self.tables.close()
        self._thread.shutdown()

    def judge(self, tunnel, ifindex, reason=None):
        key = layout.SenderKey(tunnel.src, tunnel.dst, ifindex).pack()
        self.tables["stt_senders"].put(key, layout.SENDER.pack(DROP_CODES.get(reason, 0)))

    def forget(self, tunnel):
        for ifindex in 0, LOOPBACK:
            self.tables["stt_senders"].discard(layout.SenderKey(tunnel.src, tunnel.dst, ifindex).pack())

    def split(self, stt_frame, size=1440, tunnel=TUNNEL4, **fields):
        return split(stt_frame, size, tunnel, next(self._frame_ids), **fields)

    def receive(self, *packets):
        """The delivered frames, and all other events: drops by reason, "passed_on" and "peer_lookups"."""
        before, frames, events = self._counts(), [], Counter()
        for packet in packets:
            lookups = self._counts()["peer_lookups"]
            verdict, left = self._thread.submit(
                self._run, packet if isinstance(packet, bytes) else packet.pack()
            ).result()
            if verdict == REDIRECTED and self._counts()["peer_lookups"] == lookups:
                frames.append(left)
            events["passed_on"] += verdict == PASSED_ON
        return frames, dict(+events + (self._counts() - before))

    def _counts(self):
        totals, drops = counters.totals(self.tables)
        # A timeout belongs to an earlier test's frame.
        return Counter(drops, peer_lookups=totals["peer_lookups"]) - Counter(reassembly_timeout=1 << 64)

    def _run(self, packet):
        frame = bytes(12) + (b"\x86\xdd" if packet[0] >> 4 == 6 else b"\x08\x00") + packet
        given, left = ctypes.create_string_buffer(frame, len(frame)), ctypes.create_string_buffer(1 << 16)
        places = map(ctypes.addressof, (given, left))
        options = ctypes.create_string_buffer(TEST_RUN.pack(TEST_RUN.size, *places, len(given), len(left), 0))
        result = libbpf.library().bpf_prog_test_run_opts(self.tables.programs["stt_underlay"], options)
        assert result == 0, errno.errorcode[-result]
        *_, length, verdict = TEST_RUN.unpack_from(options)
        return ctypes.c_int32(verdict).value, left.raw[:length]


@pytest.fixture(scope="module")
def shared_receiver():
    receiver = Receiver()
    yield receiver
    receiver.close()


@pytest.fixture
def receiver(shared_receiver):
    shared_receiver.reset()
    return shared_receiver


@pytest.fixture(params=[TUNNEL4, TUNNEL6], ids=["ipv4", "ipv6"])
def tunnel(request):
    return request.param


def one_segment(receiver, tunnel, **fields):
    return receiver.split(frame_header() + FRAME, tunnel=tunnel, **fields)[0]


class TestParsing:
    @pytest.mark.parametrize("options", [b"", b"\1" * 12, b"\1" * 40], ids=len)
    def test_outer_options_are_skipped(self, receiver, tunnel, options):
        packet = with_outer_options(one_segment(receiver, tunnel), options, options)
        assert receiver.receive(packet) == ([FRAME], {})

    def test_another_tcp_port_or_address_is_left_to_the_host(self, receiver, tunnel):
        segment = one_segment(receiver, tunnel)
        others = replace(segment, dst_port=7472), replace(segment, dst=tunnel.dst + 1)
        assert receiver.receive(*others) == ([], {"passed_on": 2})

    def test_no_flipped_bit_behind_the_ip_header_gives_a_frame(self, receiver, tunnel):
        packet = one_segment(receiver, tunnel).pack()
        start = 20 if tunnel.src.version == 4 else 40
        damaged = [flipped(packet, bit) for bit in range(8 * start, 8 * len(packet), 3)]
        frames, events = receiver.receive(*damaged)
        assert (frames, sum(events.values())) == ([], len(damaged))
        assert events.keys() == {"bad_checksum", "malformed_segment", "passed_on"}

    def test_a_packet_that_is_cut_short_is_malformed(self, receiver, tunnel):
        packet = one_segment(receiver, tunnel).pack()
        cut = [packet[:length] for length in range(60, len(packet))]
        assert receiver.receive(*cut) == ([], {"malformed_segment": len(cut)})

    @pytest.mark.parametrize(
        ("stt_frame", "reason"),
        [
            (frame_header(version=1) + FRAME, "bad_version"),
            (frame_header(KEY ^ 1 << 63) + FRAME, "no_port"),
            (frame_header() + FRAME[:13], "malformed_segment"),
        ],
        ids=["version", "key", "length"],
    )
    def test_a_bad_frame_header_has_its_reason(self, receiver, tunnel, stt_frame, reason):
        assert receiver.receive(*receiver.split(stt_frame, tunnel=tunnel)) == ([], {reason: 1})

    @pytest.mark.parametrize("version", [4, 6])
    def test_a_partial_checksum_is_finished(self, receiver, tunnel, version):
        inner = Inner(DATA[:501], version, UDP)
        assert receiver.receive(*receiver.split(partial_frame(inner), tunnel=tunnel)) == (
            [inner.finished()],
            {},
        )

    def test_only_the_firewalls_own_syn_reaches_the_stack(self, receiver):
        packet = one_segment(receiver, TUNNEL4, src_port=49151).pack()
        assert receiver.receive(packet) == ([FRAME], {})
        assert receiver.receive(patched(packet, 33, b"\2")) == ([], {"passed_on": 1})


class TestAdmission:
    def test_a_named_peer_with_no_verdict_waits_for_the_daemon(self, receiver, tunnel):
        receiver.forget(tunnel)
        assert receiver.receive(one_segment(receiver, tunnel)) == ([], {"peer_lookups": 1})

    def test_a_sender_that_no_port_names_costs_no_lookup(self, receiver, tunnel):
        stranger = replace(tunnel, src=tunnel.src + 8)
        assert receiver.receive(one_segment(receiver, stranger)) == ([], {"unknown_sender": 1})

    @pytest.mark.parametrize(
        ("network", "event"),
        [("192.0.2.0/31", "peer_lookups"), ("192.0.2.2/31", "not_allowed"), ("2001:db8::/32", "not_allowed")],
    )
    def test_the_allow_list(self, receiver, network, event):
        receiver.forget(TUNNEL4)
        receiver.tables["stt_allowed"].put(layout.pack_prefix(ip_network(network)), layout.PRESENT)
        receiver.tables.configure(allow_all=False)
        assert receiver.receive(one_segment(receiver, TUNNEL4)) == ([], {event: 1})

    @pytest.mark.parametrize(("ifindex", "reason"), [(0, "ipsec_policy"), (LOOPBACK, "wrong_device")])
    def test_a_new_refusal_acts_on_the_very_next_segment(self, receiver, tunnel, ifindex, reason):
        assert receiver.receive(one_segment(receiver, tunnel)) == ([FRAME], {})
        receiver.judge(tunnel, ifindex, reason)
        assert receiver.receive(one_segment(receiver, tunnel)) == ([], {reason: 1})

    def test_a_verdict_holds_only_for_its_device(self, receiver, tunnel):
        receiver.forget(tunnel)
        receiver.judge(tunnel, 0)
        receiver.judge(tunnel, OTHER_DEVICE)
        assert receiver.receive(one_segment(receiver, tunnel)) == ([], {"peer_lookups": 1})

    def test_a_spare_uplink_takes_no_new_sender(self, receiver, tunnel):
        receiver.forget(tunnel)
        receiver.tables["stt_underlays"].put(
            layout.INDEX.pack(LOOPBACK), layout.INDEX.pack(layout.UnderlayRole.SPARE)
        )
        assert receiver.receive(one_segment(receiver, tunnel)) == ([], {"wrong_device": 1})

    def test_verdicts_made_under_other_ipsec_policies_are_void(self, receiver, tunnel):
        receiver.tables.configure(ipsec_stamp=1)
        assert receiver.receive(one_segment(receiver, tunnel)) == ([], {"peer_lookups": 1})

    def test_a_mapped_ipv6_address_does_not_pass_for_the_ipv4_peer(self, receiver):
        mapped = replace(
            TUNNEL6, src=ip_address(f"::ffff:{TUNNEL4.src}"), dst=ip_address(f"::ffff:{TUNNEL4.dst}")
        )
        assert receiver.receive(one_segment(receiver, mapped)) == ([], {"passed_on": 1})


class TestReassembly:
    LONG = raw_frame(DATA[:2000])

    def test_every_order_gives_the_frame_once(self, receiver, tunnel):
        for order in itertools.permutations(range(4)):
            segments = receiver.split(frame_header() + self.LONG, 600, tunnel)
            assert receiver.receive(*(segments[index] for index in order)) == ([self.LONG], {})

    def test_interleaved_frames_with_one_id_are_told_apart_by_sender_and_port(self, receiver):
        frames = [raw_frame(bytes([number]) * 2000) for number in range(3)]
        ways = TUNNEL4, TUNNEL6, replace(TUNNEL4, src_port=TUNNEL4.src_port + 1)
        cut = [
            split(frame_header() + frame, 700, way, 1 << 31) for frame, way in zip(frames, ways, strict=True)
        ]
        assert receiver.receive(*itertools.chain(*zip(*cut, strict=True))) == (frames, {})

    def test_a_missing_segment_is_not_made_up(self, receiver, tunnel):
        first, _, last = receiver.split(frame_header() + self.LONG, 700, tunnel)
        assert receiver.receive(first, last) == ([], {})

    def test_a_repeated_segment_is_dropped_alone(self, receiver, tunnel):
        first, second, last = receiver.split(frame_header() + self.LONG, 700, tunnel)
        assert receiver.receive(first, second, second, last) == ([self.LONG], {"overlap": 1})

    def test_random_cuts_give_what_the_protocol_library_gives(self, receiver, tunnel):
        rng = random.Random(1)
        for _ in range(40):
            stt_frame = partial_frame(Inner(DATA[: rng.randrange(200, 2500)], rng.choice((4, 6)), UDP))
            segments = receiver.split(stt_frame, sorted(rng.sample(range(1, len(stt_frame)), 5)), tunnel)
            rng.shuffle(segments)
            library = Reassembler(in_pieces=True)
            expected = [frame for segment in segments for _, frame in library.receive(segment.pack(), 0)]
            assert receiver.receive(*segments) == (expected, {})
            assert len(expected) == 1
