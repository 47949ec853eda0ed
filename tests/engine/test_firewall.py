"""The host's INPUT rules decide who may send STT, as they do for VXLAN."""

import fcntl
import struct
import time
from contextlib import closing
from ipaddress import ip_address

import pytest

from ovs_stt.engine import Engine
from ovs_stt.engine.spec import FLOW, MetadataBacking, PortSpec
from ovs_stt.linux.firewall_rules import Chain, command_to_accept
from ovs_stt.protocol import TunnelInfo, encode
from tests.engine.test_admission import MARKED_FRAME, send_segment
from tests.engine.test_applying import switch_port
from tests.support import PATIENCE, Capture, can_ping, mac_of, ping, report, send_udp_trains, wait_until
from tests.support.link_pair import (
    DEVICE,
    FAR,
    NEAR,
    VXLAN_FAR,
    all_in_the_kernel,
    connect,
    exchange,
    link,
    start_daemons,
    totals,
    vxlan_pair,
)

TUNSETIFF, IFF_TUN_WITH_NO_INFO = 0x400454CA, 0x1001
# In seconds. After this long a sender has no verdict any more.
VERDICT_LIFETIME = 1.6
# As ufw and firewalld begin their chains.
STATEFUL = (
    "policy drop; ct state established,related accept; ct state invalid drop; meta l4proto ipv6-icmp accept"
)


def set_input_rules(host, rules="", head="policy accept"):
    chain = f'type filter hook input priority 0; {head}; iifname {{ "{DEVICE}", "vx0" }} accept; {rules}'
    host.run("nft", "-f", "-", input=f"flush ruleset\ntable inet filter {{ chain input {{ {chain}\n}}; }}\n")


def wait_until_closed(source, address=FAR[0]):
    wait_until(lambda: not can_ping(source, address, timeout=0.3), "the refusal")


@pytest.fixture
def lab(lab):
    with vxlan_pair(lab):
        yield lab
    lab.each(lambda host: host.run("nft", "flush", "ruleset"))


@pytest.mark.parametrize(
    "kernel", ["here", pytest.param("guest", marks=pytest.mark.guest(only_if_marked=True))]
)
def test_a_new_rule_stops_a_neighbour_within_two_seconds_and_show_says_how_to_accept_it(lab, kernel):
    a, b = lab.hosts
    set_input_rules(b)
    connect(lab)
    ping(a, VXLAN_FAR)
    set_input_rules(b, f"ip saddr {a.address} drop")
    deadline = time.monotonic() + 2
    while time.monotonic() < deadline:
        can_ping(a, FAR[0], timeout=0.1)
    with Capture(b, DEVICE, direction="in") as delivered:
        assert not can_ping(a, FAR[0], timeout=0.3)
        assert not can_ping(a, VXLAN_FAR, timeout=0.3)
    assert delivered.frames() == []

    shown = report(b)
    (refused,) = shown["refused_senders"]
    assert (refused["remote"], refused["local"], refused["device"]) == (a.address, b.address, "eth0")
    assert shown["drops"]["firewall_refused"] >= refused["packets"] > 0
    assert shown["fault_codes"] == ["firewall"]
    assert refused["rule"] in shown["faults"][0]
    assert f"to accept them: {refused['rule']}" in b.switch.appctl("--target=ovs-stt", "stt/show")
    b.run("sh", "-c", refused["rule"])
    ping(a, FAR[0])
    assert report(b)["refused_senders"] == report(b)["faults"] == []


@pytest.mark.parametrize("version", [4, 6])
def test_one_accept_rule_is_enough_behind_a_rule_that_drops_invalid_packets(lab, version):
    a, b = lab.hosts
    for host in lab.hosts:
        set_input_rules(host, "tcp dport 7471 accept", STATEFUL)
        host.sysctl({"net.netfilter.nf_conntrack_tcp_loose": 0})
    before = totals(a, b)
    connect(lab, [b.address6, a.address6] if version == 6 else None)
    exchange(a, b)
    assert not (totals(a, b) - before)["firewall_refused"]


def test_an_idle_senders_first_frames_are_neither_lost_nor_reordered_nor_captured_twice(lab):
    a, b = lab.hosts
    lab.set_profile("wire")
    for host in lab.hosts:
        set_input_rules(host, "tcp dport 7471 accept", STATEFUL)
        host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    try:
        for host, peer, own in (a, b, NEAR), (b, a, FAR):
            link(host, "add", DEVICE, "remote", peer.address, "key", 1)
            host.add_addresses(DEVICE, f"{own[0]}/24")
    finally:
        lab.each(lambda host: host.sysctl({"net.ipv6.conf.default.disable_ipv6": 0}))
    a.ip(f"neighbour replace {FAR[0]} lladdr {mac_of(b, DEVICE)} dev {DEVICE}")
    with Capture(b, "eth0", "tcp", "in") as wire, all_in_the_kernel(a, b):
        send_udp_trains(a, b, FAR[0], 1000)
        time.sleep(VERDICT_LIFETIME)
        send_udp_trains(a, b, FAR[0], 1000)
    segments = [frame for frame in wire.frames() if len(frame) > 60]
    assert len(segments) == len(set(segments)) > 0


@pytest.mark.parametrize(
    "rule", ['iifname "vm0" drop', "ip daddr 10.0.0.1 drop", "ip saddr 10.0.0.2 tcp dport 7471 drop"]
)
def test_a_container_behind_the_host_is_dropped_by_device_address_or_port(lab, rule):
    a, b = lab.hosts
    link(b, "add", "flow0", "external")
    container = b.add_tenant("vm0", "10.0.0.2/24", bridge=None)
    b.add_addresses("vm0", "10.0.0.1/24")

    def send():
        send_segment(container, container.device, mac_of(b, "vm0"), "10.0.0.2", "10.0.0.1", key=7)

    try:
        set_input_rules(b, rule)
        before = totals(b)
        with Capture(b, "flow0", "ether proto 0x88b6") as delivered:
            wait_until(lambda: send() or (totals(b) - before)["firewall_refused"], "the refusal")
            assert (delivered.frames(), (totals(b) - before)["peer_lookups"]) == ([], 0)
            assert [each["device"] for each in report(b)["refused_senders"]] == ["vm0"]
            assert report(b)["faults"] == []
            send_segment(a, "eth0", mac_of(b), a.address, b.address, key=7)
            wait_until(lambda: delivered.frames() == [MARKED_FRAME], "another sender's frame")
            set_input_rules(b)
            wait_until(lambda: send() or len(delivered.frames()) > 1, "the container's frame with no rule")
    finally:
        container.remove()


def test_the_rules_apply_on_a_device_with_no_link_header(lab):
    """Such as WireGuard's."""
    _, b = lab.hosts
    with b.entered(), open("/dev/net/tun", "r+b", buffering=0) as tun:
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"tun0", IFF_TUN_WITH_NO_INFO))
        b.add_addresses("tun0", "10.0.0.1/24")
        set_input_rules(b, "ip saddr 10.0.0.3 drop")
        for number in 2, 3:
            link(b, "add", f"from{number}", "remote", f"10.0.0.{number}", "key", 1)
        refused = totals(b)["firewall_refused"]
        with (
            Capture(b, "from2", "ether proto 0x88b6") as accepted,
            Capture(b, "from3", "ether proto 0x88b6") as other,
        ):
            for number in 3, 2:
                tunnel = TunnelInfo(src=ip_address(f"10.0.0.{number}"), dst=ip_address("10.0.0.1"), key=1)
                tun.write(encode(MARKED_FRAME, tunnel, frame_id=1)[0].pack())
            wait_until(lambda: accepted.frames() == [MARKED_FRAME], "the accepted sender's first frame")
        assert (other.frames(), totals(b)["firewall_refused"]) == ([], refused + 1)


def test_a_stopped_daemon_keeps_what_was_open_and_opens_nothing(make_lab):
    lab = start_daemons(make_lab())
    a, b = lab.hosts
    set_input_rules(b)
    connect(lab)
    a.add_addresses("eth0", "192.0.2.7/24", "192.0.2.8/24", "192.0.2.9/24")
    for number in 7, 8, 9:
        link(b, "add", f"from{number}", "remote", f"192.0.2.{number}", "key", 1)

    def arrives(number):
        with Capture(b, f"from{number}", "ether proto 0x88b6") as delivered:
            send_segment(a, "eth0", mac_of(b), f"192.0.2.{number}", b.address, key=1)
            ping(a, FAR[0])
        return bool(delivered.frames())

    assert arrives(7)
    # 7 was accepted and has been idle since, 8 has never sent, and neither has 9, which no rule stops.
    set_input_rules(b, "ip saddr { 192.0.2.7, 192.0.2.8 } drop")
    b.daemon.stop()
    time.sleep(VERDICT_LIFETIME)
    assert [arrives(number) for number in (7, 8, 9)] == [False, False, True]


def test_new_rules_act_while_only_the_keeper_lives(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    set_input_rules(b)
    lab.each(lambda host: host.daemon.start() if host is a else host.switch.start())
    # The keeper had started before this TCP port was taken.
    connect(lab, None, "dstport", 7500)
    wait_until(
        lambda: b.run("ss", "-Htlnp", "sport = 7500").stdout.count("pid=") == 2, "the keeper to hold it"
    )
    b.daemon.kill()
    set_input_rules(b, f"ip saddr {a.address} drop")
    wait_until_closed(a)
    set_input_rules(b)
    ping(a, FAR[0])
    b.daemon.start()
    ping(a, FAR[0])
    assert report(b)["faults"] == []


def test_a_socket_left_from_an_engine_that_has_been_removed_hides_no_verdict(make_lab):
    a, b = make_lab().hosts
    set_input_rules(b)
    with b.entered():
        with closing(Engine.start()) as removed:
            (held,) = removed.listening_sockets()
        engine = Engine.start()
    with held, closing(engine), b.entered():
        engine.set_port(PortSpec("flow0", "link", MetadataBacking("flow0", create=True), FLOW, in_key=FLOW))
        for number in range(100, 120):
            send_segment(a, "eth0", mac_of(b), f"192.0.2.{number}", b.address)
        wait_until(lambda: engine.port_status("flow0").counters.rx_packets == 20, "every sender's frame")


def test_a_tcp_port_that_was_taken_meanwhile_is_a_fault_until_it_is_free(make_lab):
    host = make_lab().hosts[0]
    with host.entered(), closing(Engine.start()) as engine:
        engine.set_port(switch_port("p0", 0))
    with host.socket() as other:
        other.bind(("", 7471))
        other.listen()
        with host.entered():
            engine = Engine.start()
        faults, sockets = engine.faults(), engine.listening_sockets()
    with closing(engine):
        assert (len(faults), sockets) == (1, [])
        assert "cannot take TCP port 7471" in faults[0]
        wait_until(lambda: not engine.faults(), "the port", timeout=PATIENCE)
        (listener,) = engine.listening_sockets()
        with listener:
            assert listener.getsockname()[1] == 7471


@pytest.mark.unit
@pytest.mark.parametrize(
    ("chains", "start"),
    [
        ([], "iptables -I INPUT -s 192.0.2.1 -p tcp --dport 7471 -j ACCEPT"),
        ([("ip6", "filter", "in6"), ("ip", "filter", "INPUT")], "iptables -I INPUT "),
        (
            [("ip", "filter", "INPUT"), ("ip", "filter", "ufw-user-input")],
            "ufw prepend allow proto tcp from ",
        ),
        ([("inet", "firewalld", "filter_INPUT")], "firewall-cmd "),
        ([("inet", "site", "in")], "nft insert rule inet site in ip saddr 192.0.2.1 tcp dport 7471 accept"),
    ],
)
def test_the_rule_is_for_the_tool_that_owns_the_chain(chains, start):
    command = command_to_accept([Chain(*chain) for chain in chains], ip_address("192.0.2.1"), 7471)
    assert command.startswith(start)
    assert command.count("7471") == 1
