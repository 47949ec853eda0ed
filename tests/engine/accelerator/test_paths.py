"""A flow uses only a path that has been proved, and only with a peer that agrees."""

import pytest

from ovs_stt.engine.accelerator.messages import FIRST_SOURCE_PORT
from tests.support import Capture, exchange_tcp, stack_counters, wait_until
from tests.support.overlay import (
    SIZE,
    BulkFlow,
    accelerate,
    add_tunnel,
    count,
    dropped_between,
    drops,
    exchange_as_stt,
    exchange_until,
    nft,
    states,
)

PEER = "10.0.0.2"
STT_FRAMES = "tcp dst port 7471 and tcp[6:2] = 0 and tcp[23] != 4"


def test_all_paths_but_one_drop_stt(lab):
    a, b = lab.hosts
    good = FIRST_SOURCE_PORT + 5
    bad_paths = f"ip saddr {a.address} tcp dport 7471 tcp sport != {{ {good}-{good + 3} }}"
    with dropped_between(lab, bad_paths), Capture(a, "eth0", STT_FRAMES, "out") as frames:
        # The answers take the source port of their questions.
        exchange_as_stt(a, b, PEER, hosts=[a])
        before = count(a, "fallback_packets")
        for _ in range(20):
            exchange_tcp(a, b, PEER, 100_000)
    assert {int.from_bytes(frame[34:36]) for frame in frames.frames()} <= set(range(good, good + 4))
    assert count(a, "fallback_packets") == before


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("tcp dport 7471", "no_answer"),
        ("tcp dport 7471 meta length > 1000", "too_big"),
        # As a firewall that keeps to a window does: the sequence number holds the frame's length.
        ("tcp dport 7471 tcp sequence > 0x1000000", "too_big"),
    ],
)
def test_a_network_that_drops_stt_costs_only_speed(lab, rule, reason):
    a, b = lab.hosts
    with dropped_between(lab, rule):
        exchange_until(reason, a, b, PEER)
        assert count(a, "tx_packets") == 0
    exchange_as_stt(a, b, PEER)


def test_a_closed_tcp_port_costs_only_speed(lab):
    a, b = lab.hosts
    with nft(b, "inet", "chain in { type filter hook input priority 0; tcp dport 7471 drop; }"):
        exchange_until("no_answer", a, b, PEER)
        assert [count(host, "tx_packets") for host in (a, b)] == [0, 0]


def test_another_program_may_own_the_tcp_port(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    add_tunnel(lab)
    with b.socket() as listener:
        listener.bind(("", 7471))
        listener.listen()
        lab.each(accelerate)
        exchange_as_stt(a, b, PEER)
    assert stack_counters(b)["TcpExtListenDrops"] == 0


def test_each_end_keeps_to_its_lists(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    add_tunnel(lab)
    accelerate(a)
    accelerate(b, networks="192.0.2.128/25")
    exchange_until("peer_not_listed", a, b, PEER)
    assert states(b) == {"not_listed"}
    b.daemon.stop()
    accelerate(b, "--allow", "192.0.2.3")
    exchange_until("not_allowed", b, a, "10.0.0.1")
    assert ([count(host, "tx_packets") for host in (a, b)], drops(b)) == ([0, 0], {})


@pytest.mark.parametrize(
    "selector", ["proto udp dport 4789 dir fwd", "proto tcp dport 7471 dir in", "dir out mark 7"]
)
def test_ipsec_that_may_cover_either_protocol_keeps_the_real_tunnel(shared_lab, selector):
    a, b = shared_lab.hosts
    exchange_as_stt(a, b, PEER)
    b.ip(f"xfrm policy add src 192.0.2.0/24 dst 192.0.2.0/24 {selector} tmpl proto esp mode transport")
    try:
        if "fwd" in selector:
            exchange_as_stt(a, b, PEER)
        else:
            wait_until(lambda: states(b) == {"ipsec"})
            before = count(b, "tx_bytes")
            exchange_tcp(a, b, PEER, SIZE)
            assert count(b, "tx_bytes") == before
            wait_until(lambda: states(a) <= {"peer_ipsec", "no_answer"})
    finally:
        b.ip("xfrm policy flush")


def test_a_path_that_goes_bad_costs_some_segments_and_not_the_connection(lab):
    a, b = lab.hosts
    with BulkFlow(a, b, PEER) as flow:
        wait_until(lambda: count(a, "tx_bytes") > 500_000, "the flow to go as STT")
        with dropped_between(lab, "tcp dport 7471"):
            flow.await_progress()
            wait_until(lambda: states(a) == {"no_answer"})
    assert flow.lost > 0
