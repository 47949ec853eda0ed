"""A sender gains nothing that plain UDP would not give it."""

import random
import socket
import struct
from ipaddress import ip_address

import pytest

from ovs_stt.protocol import checksum
from tests.support import Capture, mac_of, wait_until
from tests.support.overlay import accelerate, accelerator, add_tunnel, drops
from tests.support.packets import patched, random_inner

VNI_42 = bytes.fromhex("08000000 00002a00")
MSS = 1000


def frame_of(inner, udp_port=4789, kind=1, version=0x81, mss=MSS, tag=b"", named_port=None, tunnel=VNI_42):
    header = struct.pack(
        "!BBBBH2x4s4xH", version, 0x0E, inner.l4_offset, kind, mss, tag, named_port or udp_port
    )
    return header + struct.pack("!HH4x", 50000, udp_port) + tunnel + inner.unfinished()


def segment(frame, offset=0, size=None, source="192.0.2.1", destination="192.0.2.2", frame_id=1, length=None):
    payload = frame[offset : offset + size] if size else frame[offset:]
    addresses = ip_address(source).packed + ip_address(destination).packed
    tcp = (
        struct.pack(
            "!HHHHIBBHHH", 0xF003, 7471, length or len(frame), offset, frame_id, 0x50, 0x10, 0x8181, 0, 0
        )
        + payload
    )
    tcp = patched(tcp, 16, checksum(addresses + tcp, 6 + len(tcp)).to_bytes(2))
    ip = struct.pack("!BBHHHBBH", 0x45, 0, 20 + len(tcp), 0, 0x4000, 64, 6, 0) + addresses
    return patched(ip, 10, checksum(ip).to_bytes(2)) + tcp


@pytest.fixture(scope="module")
def receiver(make_module_lab):
    lab = make_module_lab(profile="tx-off")
    add_tunnel(lab)
    a, b = lab.hosts
    accelerate(b, networks="192.0.2.0/25")
    b.sysctl({"net.ipv6.conf.tun0.disable_ipv6": 1})
    a.ip("link delete tun0")
    with a.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire:
        address = "eth0", 0x0800, 0, 0, bytes.fromhex(mac_of(b).replace(":", ""))
        b.send = lambda *packets: [wire.sendto(packet, address) for packet in packets]
        yield b


def tcp_frame(seed, size):
    rng = random.Random(seed)
    return random_inner(rng, 1, protocol=6, tags=b"", payload=rng.randbytes(size))


def payload_of(frames, inner, tag=b""):
    """The TCP payload of the frames that left the tunnel, in the order of their sequence numbers."""
    at, start = inner.l4_offset + len(tag), inner.header_length + len(tag)
    first = int.from_bytes(inner.finished()[inner.l4_offset + 4 :][:4])
    ordered = sorted(frames, key=lambda frame: (int.from_bytes(frame[at + 4 : at + 8]) - first) % 2**32)
    return b"".join(frame[start:] for frame in ordered)


@pytest.mark.parametrize("seed", range(12))
def test_a_frame_in_any_order_of_segments_arrives_whole(receiver, seed):
    rng = random.Random(seed)
    inner, size = tcp_frame(seed, rng.randrange(1, 9000)), rng.randrange(300, 1400)
    tag = rng.choice([b"", bytes.fromhex("8100 f005"), bytes.fromhex("88a8 0005")])
    frame = frame_of(inner, tag=tag)
    packets = [segment(frame, offset, size, frame_id=seed) for offset in range(0, len(frame), size)]
    rng.shuffle(packets)
    with Capture(receiver, "tun0", "", "in") as arrived:
        receiver.send(*packets)
        wait_until(lambda: payload_of(arrived.frames(), inner, tag) == inner.payload)
    assert {frame[:12] + frame[12 : 12 + len(tag)] for frame in arrived.frames()} == {
        inner.finished()[:12] + tag
    }


GOOD = tcp_frame(99, 500)
SYN = patched(frame_of(GOOD), 18 + 16 + GOOD.l4_offset + 13, b"\x02")
REFUSED = {
    "an unlisted sender": (segment(frame_of(GOOD), source="192.0.2.200"), "not_accelerated"),
    "another UDP service": (segment(frame_of(GOOD, udp_port=53)), "not_accelerated"),
    "another UDP service, under the tunnel's name": (
        segment(frame_of(GOOD, udp_port=53, named_port=4789)),
        "malformed_frame",
    ),
    "another kind of tunnel": (
        segment(frame_of(GOOD, kind=2, tunnel=bytes.fromhex("00006558 00002a00"))),
        "not_accelerated",
    ),
    "an unknown kind": (segment(frame_of(GOOD, kind=3)), "malformed_frame"),
    "the released version": (segment(frame_of(GOOD, version=0x80)), "bad_version"),
    "a tiny MSS": (segment(frame_of(GOOD, mss=127)), "bad_offload"),
    "a tag that is none": (segment(frame_of(GOOD, tag=b"\x08\x00\x00\x05")), "malformed_frame"),
    "a SYN": (segment(SYN), "bad_offload"),
    "cut headers": (segment(frame_of(GOOD), size=60), "bad_offload"),
    "too long for an IP packet": (segment(frame_of(GOOD), length=65500), "malformed_frame"),
    "beyond its frame": (segment(frame_of(GOOD), length=100), "malformed_segment"),
    "a damaged byte": (patched(segment(frame_of(GOOD)), 300, b"\x00\x00\x01"), "bad_checksum"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_segment_is_counted_and_reaches_nothing(receiver, name):
    packet, reason = REFUSED[name]
    before = accelerator(receiver)["drops"][reason]
    with receiver.socket(type=socket.SOCK_DGRAM) as service, Capture(receiver, "tun0", "", "in") as arrived:
        service.bind(("", 53))
        service.setblocking(False)
        receiver.send(packet, segment(frame_of(GOOD)))
        wait_until(arrived.frames)
        with pytest.raises(BlockingIOError):
            service.recv(1)
    assert (len(arrived.frames()), accelerator(receiver)["drops"][reason] - before) == (1, 1)


def test_segments_for_another_host_are_left_alone(receiver):
    before = drops(receiver)
    receiver.sysctl({"net.ipv4.ip_forward": 1})
    receiver.ip("neighbour add 192.0.2.9 lladdr 02:00:00:00:00:09 dev eth0")
    packet = segment(frame_of(GOOD), destination="192.0.2.9")
    with Capture(receiver, "eth0", "tcp and dst host 192.0.2.9", "out") as forwarded:
        receiver.send(packet)
        assert wait_until(forwarded.frames)[0][34:] == packet[20:]
    assert drops(receiver) == before


def test_the_backing_device_of_a_port_is_never_served(make_lab):
    host = make_lab().hosts[0]
    host.daemon.start("--accelerate", "192.0.2.0/24")
    host.stt("link", "add", "stt1", "external")
    assert host.ip_json("link show dev stt1")[0]["linkinfo"]["info_kind"] == "vxlan"
    assert (accelerator(host)["devices"], accelerator(host)["left_alone"]) == ([], [])
