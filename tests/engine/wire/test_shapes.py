"""The shapes that drivers and GRO give a packet. tests/tools/guest has those that need an emulated NIC."""

import ctypes
import random
import socket
import struct
from contextlib import closing
from dataclasses import replace

import pytest

from ovs_stt.linux import libbpf, tc
from ovs_stt.linux.netlink import Netlink
from ovs_stt.protocol import Offload, checksum
from tests.engine.wire.tcp_stream import streams
from tests.support import ping
from tests.support.link_pair import (
    DEVICE,
    FAR,
    all_in_the_kernel,
    connect,
    exchange,
    give_addresses,
    link,
    start_daemons,
)
from tests.support.packets import (
    TIMESTAMPS,
    UDP,
    Inner,
    frame_header,
    partial_frame,
    patched,
    with_outer_options,
)

DATA = random.Random(0).randbytes(65000)
BULK = Inner(DATA, tcp_options=TIMESTAMPS)


def test_a_merged_packet_with_no_gso_size_is_cut_to_the_mss(rig, tunnel, red):
    """As Hyper-V's driver delivers them."""
    datagram = Inner(DATA[:30000], protocol=UDP)
    with rig.link_mtu(65535):
        for size in 65535, 30000, 4000:
            outcome = rig.receive(rig.split(partial_frame(BULK, 1448), size, tunnel))
            assert (streams(outcome.frames[red]), outcome.slow) == (streams([BULK.finished()]), 0)
            assert max(map(len, outcome.frames[red])) == BULK.header_length + 1448
            for frame in partial_frame(datagram), frame_header() + datagram.finished():
                assert rig.receive(rig.split(frame, size, tunnel)).frames == {red: [datagram.finished()]}


def run_underlay_program(host, frame, gso_size):
    """Only a test run can make a packet with a GSO size and no type. Returns what is left in the packet."""
    with host.entered(), closing(Netlink()) as netlink:
        ifindex = socket.if_nametoindex(host.underlay)
        (program,) = libbpf.tcx_programs(ifindex, libbpf.TCX_INGRESS) or [
            each.program_id for each in tc.filters(netlink, ifindex, tc.Hook.INGRESS)
        ]
        # A struct __sk_buff, and a struct bpf_test_run_opts.
        context = ctypes.create_string_buffer(struct.pack("=40xI132xI", ifindex, gso_size), 180)
        packet, result = ctypes.create_string_buffer(frame, len(frame)), ctypes.create_string_buffer(4096)
        layout = struct.Struct("NPPIIP8xI4xI4x")
        places = map(ctypes.addressof, (packet, result))
        request = layout.pack(layout.size, *places, len(frame), 4096, ctypes.addressof(context), 180, 0)
        options = ctypes.create_string_buffer(request)
        with libbpf.opened_program(program) as fd:
            assert libbpf.library().bpf_prog_test_run_opts(fd, options) == 0
    return result.raw[: layout.unpack_from(options)[4]]


def test_a_merged_packet_with_no_gso_type_is_cut_to_the_mss(rig, tunnel, red):
    """As mlx5's LRO delivers them."""
    inner, last = replace(BULK, payload=DATA[:3000]), []
    frame = rig.wire.frame_for(*rig.split(partial_frame(inner, 1000), 65535, tunnel))
    outcome = rig.observe(lambda: last.append(run_underlay_program(rig.host, frame, 1000)))
    assert ([*outcome.frames[red], last[-1]], outcome.drops) == (inner.cut(1000), {})


@pytest.mark.parametrize("link", ["tso"])
@pytest.mark.parametrize("options", [0, 12, 36, 40])
def test_merged_segments_stay_merged_whatever_the_lengths_of_the_headers(rig, tunnel, red, link, options):
    """The kernel drops, or reads far beyond, a GSO packet whose transport offset is stale."""
    tcp = 34 if tunnel.src.version == 4 else 54
    inners = [
        Inner(DATA[:20000], version, tcp_options=b"\1" * inner_options, ip_options=b"\1" * ip_options)
        for version, ip_options in [(4, 0), (4, 8), (6, 0)]
        for inner_options in (0, 12, 40)
    ]

    def send_in_two_halves(inner):
        for segment in rig.split(partial_frame(inner, 1200), [9600], tunnel):
            frame = rig.wire.frame_for(with_outer_options(segment, tcp_options=b"\1" * options))
            seed = checksum(segment.src.packed + segment.dst.packed, 6 + len(frame) - tcp) ^ 0xFFFF
            offload = Offload(checksum_start=tcp, checksum_offset=16, mss=1400)
            rig.wire.send(patched(frame, tcp + 16, seed.to_bytes(2)), offload)

    outcome = rig.observe(lambda: [send_in_two_halves(inner) for inner in inners])
    assert streams(outcome.frames[red]) == streams([inner.finished() for inner in inners])
    assert [arrival.mss for arrival in outcome.arrivals[red]] == [1200] * 2 * len(inners)


@pytest.mark.parametrize("link", ["wire"])
@pytest.mark.parametrize("mss", [1440, 1300], ids=["same-size", "smaller-mss"])
def test_a_chain_of_rx_gro_list_stays_merged(rig, tunnel, red, link, mss):
    rig.host.set_offloads("eth0", {"rx-gro-list": True})
    try:
        first, *rest = [segment.pack() for segment in rig.split(partial_frame(BULK, mss), 1440, tunnel)]
        # Sent apart, so that one chain starts with the frame and one does not.
        outcome = rig.receive(
            [first, *rest[:20], *rig.split(frame_header(1) + bytes(60), tunnel=tunnel), *rest[20:]]
        )
    finally:
        rig.host.set_offloads("eth0", {"rx-gro-list": False})
    assert streams(outcome.frames[red]) == streams([BULK.finished()])
    assert any(arrival.mss == mss for arrival in outcome.arrivals[red])


@pytest.fixture(scope="module")
def summing_lab(make_module_lab):
    """To check a VXLAN packet's checksum, the kernel sums it, and passes the sum on as CHECKSUM_COMPLETE."""
    lab = make_module_lab(profile="tx-off", mtu=1600)
    for host, peer in lab.hosts, lab.hosts[::-1]:
        host.ip(f"link add name vx0 type vxlan id 1 remote {peer.address} dstport 4789 udpcsum dev eth0")
        host.ip("link set dev vx0 mtu 1500")
        host.set_offloads("eth0", {"rx": False})
        give_addresses(host, "vx0", [f"203.0.113.{host.number}", f"2001:db8:2::{host.number}"])
    return start_daemons(lab)


@pytest.mark.parametrize("gro", ["off", "on", "list"])
@pytest.mark.parametrize("outer", ["203.0.113.{}", "2001:db8:2::{}"], ids=["ipv4", "ipv6"])
def test_with_checksum_complete_the_tenants_stack_takes_every_packet(summing_lab, outer, gro):
    lab = summing_lab
    a, b = lab.hosts
    lab.each(lambda host: host.set_offloads("vx0", {"gro": gro != "off", "rx-gro-list": gro == "list"}))
    tenant = lab.add_namespace(f"tenant{len(lab.namespaces)}")
    ping(a, outer.format(2))
    connect(lab, [outer.format(2), outer.format(1)])
    try:
        # There the packet meets the stack with no step between that would mend it.
        b.ip(f"link set dev {DEVICE} netns {tenant.netns}")
        give_addresses(tenant, DEVICE, FAR)
        ping(a, FAR[0])
        with all_in_the_kernel(a, b):
            exchange(a, tenant)
    finally:
        lab.each(lambda host: link(host, "del", DEVICE))
