"""Segments that a router has cut into IP fragments."""

import random
import time
from dataclasses import replace

import pytest

from tests.support import Capture, exchange_udp, ping, stack_counters, wait_until
from tests.support.link_pair import FAR, NEAR, all_in_the_kernel, exchange
from tests.support.packets import (
    CE,
    ECT_0,
    UDP,
    Inner,
    flipped,
    frame_header,
    partial_frame,
    patched,
    pieces_of,
    with_ipv4_field,
)

DATA = random.Random(0).randbytes(6000)
DATAGRAM = Inner(DATA[:1300], protocol=UDP, tos=ECT_0)


def fragments_of(rig, segment, size):
    packet = replace(segment, ip_id=rig.next_id() % 2**16, dont_fragment=False).pack()
    header, body, fragments = packet[:20], packet[20:], []
    for offset in range(0, len(body), size):
        part = body[offset : offset + size]
        more = 0x2000 if offset + size < len(body) else 0
        sized = patched(header, 2, (20 + len(part)).to_bytes(2))
        fragments.append(with_ipv4_field(sized + part, 6, (more | offset // 8).to_bytes(2)))
    return fragments


def one_segment(rig):
    return rig.split(frame_header() + DATAGRAM.finished())[0]


@pytest.mark.parametrize("link", ["tx-off", "wire"])
@pytest.mark.parametrize("size", [8, 552, 1376])
def test_every_kind_of_frame_is_delivered(rig, link, size):
    bulk, jumbo = Inner(DATA), Inner(DATA, protocol=UDP)
    tcp = rig.split(partial_frame(bulk, 1440))
    segments = [one_segment(rig), *tcp, *rig.split(partial_frame(jumbo))[::-1]]
    outcome = rig.receive([fragment for segment in segments for fragment in fragments_of(rig, segment, size)])
    assert outcome.frames == {"red4": [DATAGRAM.finished(), *pieces_of(bulk, tcp, 1440), jumbo.finished()]}
    assert (outcome.slow, outcome.drops) == (0, {})


def test_the_fragments_of_several_segments_may_alternate(rig):
    packets = [fragments_of(rig, one_segment(rig), 552) for _ in range(3)]
    outcome = rig.receive([fragment for turn in zip(*packets, strict=True) for fragment in turn])
    assert outcome.frames == {"red4": [DATAGRAM.finished()] * 3}


@pytest.mark.parametrize("index", range(3))
def test_a_damaged_fragment_costs_its_segment(rig, index):
    fragments = fragments_of(rig, one_segment(rig), 552)
    fragments[index] = flipped(fragments[index], 8 * 100)
    outcome = rig.receive(fragments)
    assert (outcome.frames, outcome.drops) == ({}, {"bad_checksum": 1})


@pytest.mark.parametrize("index", range(3))
def test_a_mark_on_any_fragment_counts(rig, index):
    fragments = fragments_of(rig, one_segment(rig), 552)
    fragments[index] = with_ipv4_field(fragments[index], 1, bytes([CE]))
    assert rig.receive(fragments).frames == {"red4": [replace(DATAGRAM, tos=CE).finished()]}


def test_a_repeated_fragment_counts_once_and_a_missing_one_is_not_made_up(rig):
    first, second, last = fragments_of(rig, one_segment(rig), 552)
    outcome = rig.receive([first, second, second, last])
    assert (outcome.frames, outcome.drops) == ({"red4": [DATAGRAM.finished()]}, {"overlap": 1})
    first, _, last = fragments_of(rig, one_segment(rig), 552)
    outcome = rig.receive([first, last])
    assert (outcome.frames, outcome.drops) == ({}, {"malformed_segment": 1})


def test_the_fragments_of_other_tcp_reach_the_hosts_stack(rig):
    before = stack_counters(rig.host)["IpReasmOKs"]
    outcome = rig.receive(fragments_of(rig, replace(one_segment(rig), dst_port=7472), 552))
    assert (outcome.frames, outcome.drops) == ({}, {})
    assert stack_counters(rig.host)["IpReasmOKs"] == before + 1


def test_traffic_passes_a_router_that_fragments(make_lab):
    lab = make_lab(profile="wire")
    router, ends = lab.add_namespace("router"), ["203.0.113.1", "203.0.113.129"]
    router.sysctl({"net.ipv4.ip_forward": 1})
    for host, address, gateway in zip(lab.hosts, ends, ["203.0.113.2", "203.0.113.130"], strict=True):
        lab.connect(host, "up0", router, host.name + "0")
        host.set_offloads("up0", {"tso": False})
        host.add_addresses("up0", f"{address}/25")
        router.add_addresses(host.name + "0", f"{gateway}/25")
        host.ip(f"route add 203.0.113.0/24 via {gateway}")
        router.ip(f"route add {address} dev {host.name}0 mtu lock 1400")
    tenants = []
    for host, remote, addresses in zip(lab.hosts, ends[::-1], (NEAR, FAR), strict=True):
        host.switch.start()
        host.switch.add_bridge("br0")
        host.switch.add_stt_port("br0", "stt1", remote_ip=remote, key=1, df_default="false")
        tenants.append(host.add_tenant("tenant", f"{addresses[0]}/24", f"{addresses[1]}/64", bridge="br0"))
    ping(tenants[0], FAR[0])
    # The first segment after a pause waits for the firewall's verdict, and its later fragments with it.
    lab.each(lambda host: host.run("iptables", "-A", "INPUT", "-p", "tcp", "--dport", 7471, "-j", "ACCEPT"))
    with Capture(lab.hosts[1], "up0", "tcp", "in") as wire:
        wait_until(
            lambda: (seen := len(wire.frames()), time.sleep(1.6)) and seen == len(wire.frames()), "a pause"
        )
    with all_in_the_kernel(*lab.hosts):
        exchange_udp(*tenants, FAR[0], [1350])
        exchange(*tenants)
    assert stack_counters(router)["IpFragOKs"] > 100
