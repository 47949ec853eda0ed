"""`ovs-stt decode`."""

import bz2
import gzip
import io
import json
import lzma
import random
import struct
import subprocess
import sys
from dataclasses import replace

import pytest

from ovs_stt.cli.main import main
from ovs_stt.decode.decoder import Decoder, Problem
from ovs_stt.decode.pcap import read_packets
from tests.support.packets import (
    MACS,
    TUNNEL4,
    TUNNEL6,
    UDP,
    Inner,
    flipped,
    frame_header,
    naive_sum,
    partial_frame,
    patched,
    pcap,
    raw_frame,
    split,
    tag,
)

pytestmark = pytest.mark.unit

BULK = Inner(bytes(range(250)) * 12, tags=tag(5 << 13 | 100))
PING = Inner(b"ping", version=6, protocol=UDP)
SEGMENTS = split(partial_frame(BULK, 1448)) + split(frame_header(key=2) + PING.finished(), 1440, TUNNEL6, 2)
PACKETS = [segment.pack() for segment in SEGMENTS]
INNER_FRAMES = [*BULK.cut(1448), PING.finished()]


def ethertype(packet):
    return b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"


LINKS = {
    "ethernet": (1, lambda packet: MACS + ethertype(packet) + packet + b"FCS."),
    "two tags": (1, lambda packet: MACS + tag(1, 0x88A8) + tag(2) + ethertype(packet) + packet),
    "raw": (101, lambda packet: packet),
    "cooked": (113, lambda packet: bytes(14) + ethertype(packet) + packet),
    "cooked with a tag": (113, lambda packet: bytes(14) + tag(1) + ethertype(packet) + packet),
    "cooked 2": (276, lambda packet: ethertype(packet) + bytes(18) + packet),
}


def on_link(name, packets=PACKETS):
    link_type, wrap = LINKS[name]
    return pcap(map(wrap, packets), link_type)


def block(kind, body):
    body += bytes(-len(body) % 4)
    return struct.pack(">II", kind, len(body) + 12) + body + struct.pack(">I", len(body) + 12)


def big_endian_pcapng(packets):
    """Time counts in halves of a second from second 7. The second packet has no time of its own."""
    interface = struct.pack(">H2xI HHB3x HHq", 101, 0, 9, 1, 0x81, 14, 8, 7)
    blocks = [
        block(0x0A0D0D0A, struct.pack(">IHHq", 0x1A2B3C4D, 1, 0, -1)),
        block(1, interface),
        block(99, b"?"),
    ]
    for index, packet in enumerate(packets):
        enhanced = block(6, struct.pack(">5I", 0, 0, index, len(packet), len(packet)) + packet)
        blocks.append(block(3, struct.pack(">I", len(packet)) + packet) if index == 1 else enhanced)
    return b"".join(blocks)


class Command:
    def __init__(self, directory, capsys):
        self.input, self.output = directory / "capture", directory / "inner.pcap"
        self._capsys = capsys

    def run(self, capture, *options):
        self.input.write_bytes(capture)
        return (main(["decode", str(self.input), *map(str, options)]), *self._capsys.readouterr())

    def report(self, capture, *options):
        status, out, err = self.run(capture, "--json", "--write", self.output, *options)
        assert (status, err) == (0, "")
        return json.loads(out)

    def written(self):
        with self.output.open("rb") as file:
            return [packet.data for packet in read_packets(file)]


@pytest.fixture
def decode(tmp_path, capsys):
    return Command(tmp_path, capsys)


def test_text_has_a_line_for_each_frame_from_standard_input():
    command = [sys.executable, "-m", "ovs_stt", "decode", "-"]
    result = subprocess.run(command, input=pcap(PACKETS), capture_output=True, check=True)
    assert result.stdout.decode().splitlines() == [
        "     3   0.002000  192.0.2.1 > 192.0.2.2 key 0x1122334455667788 id 1, vlan 100, "
        "3054 bytes in 3 segments, mss 1448: TCP 198.51.100.1:1000 > 198.51.100.2:2000",
        "     4   0.003000  2001:db8::1 > 2001:db8::2 key 0x2 id 2, "
        "66 bytes in 1 segment: UDP [2001:db8:1::1]:1000 > [2001:db8:1::2]:2000",
        "4 packets, 4 STT segments, 2 frames",
    ]


def test_json(decode):
    report = decode.report(pcap(PACKETS))
    assert report["frames"][0] == {
        "packet": 3,
        "time": 1000.002,
        "src": "192.0.2.1",
        "dst": "192.0.2.2",
        "src_port": 49152,
        "dst_port": 7471,
        "tos": 0,
        "ttl": 64,
        "key": "0x1122334455667788",
        "frame_id": 1,
        "segments": 3,
        "length": 3054,
        "flags": ["partial", "ipv4", "tcp"],
        "l4_offset": 34,
        "mss": 1448,
        "vlan": {"id": 100, "priority": 5},
        "checksum": "good",
        "truncated": False,
        "accelerated": None,
        "drop": None,
        "inner": "TCP 198.51.100.1:1000 > 198.51.100.2:2000",
    }
    assert (report["format"], report["problems"]) == (1, [])
    counts = {"packets": 4, "segments": 4, "copies": 0, "frames": 2, "written": 4}
    assert report["summary"] == {**counts, "problems": {}}


@pytest.mark.parametrize("name", LINKS)
def test_link_types(decode, name):
    decode.report(on_link(name, PACKETS[::-1]))
    assert decode.written() == [PING.finished(), *BULK.cut(1448)]


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(("magic", "time"), [(0xA1B2C3D4, 1000.002), (0xA1B23C4D, 1000.000002)])
def test_pcap_variants(decode, order, magic, time):
    assert decode.report(pcap(PACKETS, order=order, magic=magic))["frames"][0]["time"] == time


@pytest.mark.test_packages
def test_pcapng_with_two_kinds_of_interface_and_a_second_section(decode, tmp_path):
    (tmp_path / "a").write_bytes(on_link("ethernet", PACKETS[:2]))
    (tmp_path / "b").write_bytes(on_link("cooked", PACKETS[2:]))
    command = ["mergecap", "-a", "-F", "pcapng", "-w", "-", tmp_path / "a", tmp_path / "b"]
    merged = subprocess.run(command, capture_output=True, check=True).stdout
    report = decode.report(merged + big_endian_pcapng(PACKETS))
    assert [frame["time"] for frame in report["frames"]] == [1000, 1000.001, 8, 8.5]
    assert decode.written() == INNER_FRAMES * 2


@pytest.mark.parametrize("capture", [pcap(PACKETS), big_endian_pcapng(PACKETS)], ids=["pcap", "pcapng"])
def test_gzip(decode, capture):
    decode.report(gzip.compress(capture))
    assert decode.written() == INNER_FRAMES
    status, _, err = decode.run(gzip.compress(capture, compresslevel=0)[:-20], "--write", decode.output)
    assert (status, decode.written()) == (1, BULK.cut(1448))
    assert "ends in the middle of a record" in err


def on_devices(*sightings):
    """A capture of `any` that holds each packet on the device with the given index."""
    return pcap([ethertype(data) + struct.pack("!2xI12x", index) + data for index, data in sightings], 276)


UNCUT = split(partial_frame(BULK, 1448), 65535)[0].pack()
COPIED = {
    "a bridge": on_devices(*((index, packet) for packet in PACKETS for index in (2, 3))),
    "a late copy": on_devices(*((index, packet) for index in (2, 3) for packet in PACKETS)),
    "a bond that takes turns": on_devices(
        *((index, packet) for turn, packet in enumerate(PACKETS) for index in (2 + turn % 2, 4))
    ),
    "cut between the devices": on_devices((3, UNCUT), (3, PACKETS[3]), *((2, packet) for packet in PACKETS)),
    "no device names": on_link("cooked", [packet for packet in PACKETS for _ in range(2)]),
    "a router on one link": pcap(
        [MACS + tag(vlan) + ethertype(packet) + packet for packet in PACKETS for vlan in (1, 2)], 1
    ),
}


@pytest.mark.parametrize("name", COPIED)
def test_copies_from_other_devices_are_left_out(decode, name):
    summary = decode.report(COPIED[name])["summary"]
    assert (summary["copies"], summary["frames"], summary["problems"]) == (4, 2, {})
    assert decode.written() == INNER_FRAMES


def test_real_faults_show_once_among_copies(decode):
    packets = [PACKETS[0], PACKETS[0], flipped(PACKETS[1], 999), PACKETS[2]]
    summary = decode.report(on_devices(*((index, packet) for packet in packets for index in (2, 3))))[
        "summary"
    ]
    assert (summary["copies"], summary["problems"]) == (4, {"bad_checksum": 1, "incomplete": 1, "overlap": 1})


def test_other_bytes_under_the_same_frame_id_are_no_copy(decode):
    packets = [split(frame_header() + raw_frame(data))[0].pack() for data in (b"one", b"two")]
    assert decode.report(on_devices(*enumerate(packets)))["summary"]["frames"] == 2


def test_tcpdump_reads_the_written_frames(decode):
    decode.report(pcap(PACKETS))
    text = subprocess.run(
        ["tcpdump", "-envvr", decode.output], capture_output=True, check=True, text=True
    ).stdout
    assert (text.count("vlan 100, p 5"), text.count("(correct)"), text.count("udp sum ok")) == (3, 3, 1)


@pytest.mark.parametrize("tunnel", [TUNNEL4, TUNNEL6], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("sender", ["linux", "windows"])
def test_a_capture_taken_before_the_nic_did_its_work(decode, tunnel, sender):
    packet = split(partial_frame(BULK, 1448), 65535, tunnel)[0].pack()
    tcp = 20 if tunnel is TUNNEL4 else 40
    length = len(packet) - tcp if sender == "linux" else 0
    seed = naive_sum(tunnel.src.packed + tunnel.dst.packed + struct.pack("!HH", 6, length))
    packet = patched(packet, tcp + 16, seed.to_bytes(2))
    if sender == "windows":
        for field in (2, 10) if tunnel is TUNNEL4 else (4,):
            packet = patched(packet, field, b"\0\0")
    assert decode.report(pcap([packet]))["frames"][0]["checksum"] == "offloaded"
    assert decode.written() == BULK.cut(1448)


def test_problems_are_listed_under_their_packets(decode):
    packets = [
        *(PACKETS[0], PACKETS[0], flipped(PACKETS[1], 999), PACKETS[2]),
        split(frame_header(version=1) + raw_frame(b""), frame_id=5)[0].pack(),
        split(frame_header(flags=0x0E) + raw_frame(b""), frame_id=6)[0].pack(),
    ]
    report = decode.report(pcap(packets))
    assert [(problem["packet"], problem["reason"]) for problem in report["problems"]] == [
        (2, "overlap"),
        (3, "bad_checksum"),
        (5, "bad_version"),
        (1, "incomplete"),
    ]
    assert report["problems"][-1]["detail"] == "192.0.2.1 > 192.0.2.2 id 1: 1612 of 3072 bytes"
    assert ([frame["drop"] for frame in report["frames"]], decode.written()) == (["bad_offload"], [])
    assert "--ignore-checksums" in decode.run(pcap(packets))[1]
    assert decode.report(pcap(packets), "--ignore-checksums")["frames"][0]["checksum"] == "unchecked"


def test_an_incomplete_frame_is_reported_after_30_seconds_and_forgotten():
    decoder = Decoder([7471], verify=True)
    first, *_, ping = read_packets(io.BufferedReader(io.BytesIO(pcap(PACKETS))))

    def reasons(seconds):
        events = decoder.feed(replace(ping, time_ns=first.time_ns + seconds * 10**9))
        return [(event.packet, event.reason) for event in events if isinstance(event, Problem)]

    assert list(decoder.feed(first)) == []
    assert (reasons(29), reasons(30), reasons(61)) == ([], [(1, "incomplete")], [])
    assert list(decoder.leftovers()) == []


@pytest.mark.parametrize("packets", [[], PACKETS, PACKETS[:1], [PACKETS[0], *PACKETS, PACKETS[0]]])
def test_the_streamed_json_is_laid_out_like_a_whole_document(decode, packets):
    _, out, _ = decode.run(pcap(packets), "--json")
    assert out == json.dumps(json.loads(out), indent=2) + "\n"
    assert list(json.loads(out)) == ["format", "frames", "problems", "summary"]


def test_json_comes_out_before_the_capture_ends():
    command = [sys.executable, "-u", "-m", "ovs_stt", "decode", "--json", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pcap(PACKETS))
        process.stdin.flush()
        assert any(b'"packet": 4' in line for line in process.stdout)
        process.stdin.close()
        assert b'"summary"' in process.stdout.read()


def test_a_snap_length_keeps_the_headers_and_invents_no_bytes(decode):
    report = decode.report(pcap(PACKETS, snap_length=150))
    assert [(frame["truncated"], frame["inner"][:3]) for frame in report["frames"]] == [
        (True, "TCP"),
        (False, "UDP"),
    ]
    assert report["summary"]["problems"] == {"truncated": 1}
    assert decode.written() == [SEGMENTS[0].payload[18:110], PING.finished()]


@pytest.mark.parametrize("snap_length", [24, 39, 57])
def test_a_snap_length_inside_the_headers_gives_no_made_up_key(decode, snap_length):
    status, out, _ = decode.run(pcap(PACKETS[:3], snap_length=snap_length))
    assert (status, "key" in out, "tcpdump -s 0" in out) == (0, False, True)


def test_other_ports_are_other_traffic(decode):
    capture = pcap([replace(SEGMENTS[3], dst_port=port).pack() for port in (1, 2, 3, 4)] + [b"", b"noise"])
    assert "Nothing goes to TCP port 7471. Name another with --port." in decode.run(capture)[1]
    frames = decode.report(capture, "--port", "1,2", "--port", "4")["frames"]
    assert [frame["dst_port"] for frame in frames] == [1, 2, 4]


@pytest.mark.parametrize("port", ["0", "65536", "x", "1,", "²"])
def test_a_bad_port_is_a_usage_error(decode, port, capsys):
    with pytest.raises(SystemExit, match="2"):
        decode.run(pcap([]), "--port", port)
    assert "from 1 to 65535" in capsys.readouterr().err


@pytest.mark.parametrize("capture", [pcap(PACKETS), big_endian_pcapng(PACKETS)], ids=["pcap", "pcapng"])
def test_a_file_that_ends_early_is_decoded_as_far_as_it_goes(decode, capture):
    status, out, err = decode.run(capture[:-9], "--json", "--write", decode.output)
    assert (status, len(json.loads(out)["frames"]), decode.written()) == (1, 1, BULK.cut(1448))
    assert "ends in the middle of a record" in err


@pytest.mark.parametrize(
    ("capture", "message"),
    [
        (b"", "is empty"),
        (b"plain text", "is not a pcap"),
        (gzip.compress(b"plain text"), "is not a pcap"),
        (b"\x1f\x8b but no gzip", "invalid gzip data"),
        (bz2.compress(pcap([])), "compressed with bzip2; use `bzcat FILE"),
        (lzma.compress(pcap([])), "compressed with xz; use `xzcat FILE"),
        (bytes.fromhex("28b52ffd2400010000"), "compressed with zstd; use `zstdcat FILE"),
    ],
    ids=["empty", "text", "text in gzip", "bad gzip", "bzip2", "xz", "zstd"],
)
def test_what_is_no_capture_is_refused_before_anything_is_written(decode, capture, message):
    decode.output.write_text("precious")
    status, out, err = decode.run(capture, "--write", decode.output)
    assert (status, out, decode.output.read_text()) == (1, "", "precious")
    assert message in err


def test_an_unknown_link_type_is_named(decode):
    status, _, err = decode.run(pcap(PACKETS, link_type=127))
    assert (status, "has link type 127" in err) == (1, True)


def test_bad_paths(decode, tmp_path, capsys):
    for target, message in (
        (decode.input, "the capture itself"),
        (tmp_path, "cannot write"),
        ("-", "needs a file"),
    ):
        status, _, err = decode.run(pcap(PACKETS), "--write", target)
        assert (status, message in err, decode.input.read_bytes()) == (1, True, pcap(PACKETS))
    assert main(["decode", str(tmp_path / "absent")]) == 1
    assert "cannot read" in capsys.readouterr().err


def test_a_damaged_file_never_gives_a_traceback(decode):
    rng = random.Random(1)
    packets = [segment.pack() for segment in split(partial_frame(Inner(b"data"), 1448), 60)] + PACKETS[3:]
    captures = [
        on_link("two tags", packets),
        big_endian_pcapng(packets),
        gzip.compress(pcap(packets), mtime=0),
    ]
    statuses = set()
    for _ in range(200):
        capture = bytearray(rng.choice(captures))
        for _ in range(rng.randrange(1, 5)):
            capture[rng.randrange(len(capture))] = rng.choice([0, 0xFF, rng.randrange(256)])
        status, _, err = decode.run(
            capture, "-w", decode.output, rng.choice(["--json", "--ignore-checksums"])
        )
        assert len(err.splitlines()) == status
        statuses.add(status)
    assert statuses == {0, 1}
