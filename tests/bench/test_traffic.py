"""The generators count rightly: what they report is checked against the kernel's own counters."""

import re
import socket
from contextlib import ExitStack

import pytest

from ovs_stt.bench import switched
from ovs_stt.bench.contenders import Link, cpus, route_between
from ovs_stt.bench.port_scale import time_adding
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.traffic import Bulk, Datagrams, Flood, RequestResponse
from ovs_stt.errors import SttError
from tests.engine.wire.rig import on_cpu
from tests.support import stack_counters

SHORT = Settings(seconds=0.2)


@pytest.fixture
def make_route():
    with ExitStack() as stack:

        def make(link):
            lab = link.build(stack)
            sender, receiver = lab.hosts
            return route_between(sender, receiver, lab, receiver.address), sender, receiver

        yield make


def test_datagrams_are_counted_where_they_arrive(make_route):
    route, sender, receiver = make_route(Link(loss=0.5))
    sample = Flood(64).measure(route, SHORT)
    sent, received = stack_counters(sender)["UdpOutDatagrams"], stack_counters(receiver)["UdpInDatagrams"]
    assert 0 < received < sent
    assert sample.value == pytest.approx(100 * received / sent)
    assert sample.work * 1e6 == pytest.approx(received)


def test_a_datagram_rate_is_in_thousands_a_second():
    assert Datagrams().value(sent=9000, received=3000, seconds=0.5) == 6


def test_a_flood_waits_for_what_is_still_queued(make_route):
    route, _, _ = make_route(Link(sender_rate=20_000_000))
    assert Flood(1472).measure(route, SHORT).value == 100


@pytest.mark.parametrize("flows", [1, 200])
def test_each_answer_is_one_segment_each_way_on_that_many_connections(make_route, flows):
    route, sender, _ = make_route(Link())
    answered = round(RequestResponse(flows).measure(route, SHORT).work * 1e6)
    counters = stack_counters(sender)
    assert counters["TcpActiveOpens"] == flows
    # Beside the answered ones, each connection sends a SYN, a last request and perhaps a FIN.
    assert answered > 0
    assert answered + flows <= counters["TcpExtTCPOrigDataSent"] <= answered + 3 * flows


@pytest.mark.parametrize("seconds", [1, 0.9], ids=["iperf3", "generator"])
def test_bulk_reports_what_got_through_a_bottleneck(make_route, seconds):
    route, _, receiver = make_route(Link(bottleneck=50_000_000))
    sample = Bulk(5).measure(route, Settings(seconds=seconds))
    assert 0 < sample.value < 0.05
    arrived = stack_counters(receiver)["IpExtInOctets"]
    assert 0.5 * arrived < sample.work * 1000 * 1e9 / 8 <= arrived


def test_a_short_stream_reports_its_retransmissions(make_route):
    route, sender, _ = make_route(Link(loss=0.01))
    sample = Bulk().measure(route, Settings(seconds=0.9))
    assert 0 < sample.retransmissions <= stack_counters(sender)["TcpRetransSegs"]


def test_the_congestion_control_holds_from_a_connections_start(make_route):
    route, sender, receiver = make_route(Link())
    route.use_congestion_control("reno")
    with receiver.socket() as listener, sender.socket() as client:
        listener.bind((receiver.address, 0))
        listener.listen()
        client.connect(listener.getsockname())
        assert "reno" in sender.run("ss", "-tin").stdout


@pytest.mark.parametrize(
    ("seconds", "complaint"), [(1, "iperf3 to 192.0.2.2 failed"), (0.2, "No route to host")]
)
def test_a_dead_route_is_an_error_not_a_zero(make_route, seconds, complaint):
    route, sender, _ = make_route(Link())
    sender.ip(f"route add unreachable {route.address}")
    with pytest.raises(SttError, match=complaint):
        Bulk().measure(route, Settings(seconds=seconds))


def test_the_labs_switch_gets_large_socket_buffers():
    with ExitStack() as stack:
        build, *_ = switched.vxlan_port(Link()).variants.values()
        host = build(stack).sender.shell.host
        sizes = re.findall(r"rb(\d+)", host.run("ss", "--packet", "--all", "--memory").stdout)
    assert len(sizes) >= 2 and set(sizes) == {str(switched.SOCKET_BUFFER)}


def test_a_port_that_the_switch_refuses_is_not_timed_as_ready(make_lab):
    (host,) = make_lab(hosts=1).hosts
    host.switch.start(relay=False)
    host.switch.add_bridge()
    assert time_adding(host, {"good": ["type=internal"]}) > 0
    with pytest.raises(SttError, match=r"did not take 1 of the ports; absent: .*No such device"):
        time_adding(host, {"fine": ["type=internal"], "absent": []})


def test_with_rps_each_host_receives_on_the_cpu_of_its_end(make_route):
    route, sender, receiver = make_route(Link())
    sender_cpu, receiver_cpu = cpus()
    with sender.socket(type=socket.SOCK_DGRAM) as near, receiver.socket(type=socket.SOCK_DGRAM) as far:
        far.settimeout(5)
        far.bind((receiver.address, 0))
        near.connect(far.getsockname())
        far.connect(near.getsockname())
        for rps, expected in (True, receiver_cpu), (False, sender_cpu):
            route.steer(rps)
            with on_cpu(sender_cpu):
                near.send(b"x")
            far.recv(1)
            assert far.getsockopt(socket.SOL_SOCKET, socket.SO_INCOMING_CPU) == expected
