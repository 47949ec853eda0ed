"""Flow ports, on both datapaths."""

import pytest

from ovs_stt.errors import SttError
from tests.doctor.helpers import doctor
from tests.support import (
    Capture,
    can_ping,
    exchange_all,
    exchange_tcp,
    ping,
    report,
    send_large_frames,
    wait_until,
)
from tests.support.network import (
    SECOND_ADDRESS,
    WIDE_KEY,
    column,
    is_udp,
    join,
    port_commands,
    probe_frame,
    probe_from,
    received_by,
    send_frame,
    send_stt,
    sent_by,
    set_flows,
    stt_frames,
)

SET_WIDE_KEY = f"set_field:0xffffff->tun_id,set_field:{WIDE_KEY:#x}->tun_metadata0"
MATCH_WIDE_KEY = f"tun_id=0xffffff,tun_metadata0={WIDE_KEY:#x}"


def ipv6_destination(network):
    """What flows on the first host see as tun_ipv6_dst."""
    return network.hosts[0].address6 if network.datapath == "system" else "fe80::7374:7401"


@pytest.mark.kernel_datapath
def test_three_hosts_and_two_tenants(network):
    def configure(host):
        result = host.run(
            "ovs-vsctl", "add-port", "br0", "stt0", "--", "set", "interface", "stt0", "type=stt"
        )
        assert (result.stdout, result.stderr) == ("", "")
        peers = [peer for peer in network.hosts if peer is not host]
        flood = ",".join(f"set_field:{peer.address}->tun_dst,output:stt0" for peer in peers)
        flows = []
        for tenant, set_key, match_key in (
            ("red", "set_field:100->tun_id", "tun_id=100"),
            ("blue", SET_WIDE_KEY, MATCH_WIDE_KEY),
        ):
            flows.append(f"in_port={tenant},actions={set_key},{flood}")
            flows += [
                f"in_port=stt0,{match_key},tun_src={peer.address},tun_dst={host.address},actions={tenant}"
                for peer in peers
            ]
        set_flows(host, *flows)

    network.lab.each(configure)
    a, b, c = network.hosts
    with Capture(a, "eth0") as underlay, Capture(b.red, "eth0") as red, Capture(b.blue, "eth0") as blue:
        for peer in (b, c):
            for one, other in ((a.red, peer.red), (a.blue, peer.blue)):
                ping(one, other.address)
                ping(other, one.address6, 8000)
        exchange_tcp(a.blue, c.blue, c.blue.address, 100_000)
    # The fifth byte of a tenant's MAC address is its colour.
    assert {frame[10] for frame in red.frames()} == {0}
    assert {frame[10] for frame in blue.frames()} == {1}
    assert {(sent.frame[10], sent.key) for sent in stt_frames(underlay)} == {(0, 100), (1, WIDE_KEY)}
    assert not any(map(is_udp, underlay.frames()))


@pytest.mark.parametrize("field", ["tun", "tun_ipv6"])
@pytest.mark.kernel_datapath
def test_a_flow_port_talks_to_a_fixed_one(network, field):
    a, b, _ = network.hosts
    ours, theirs = (a.address, b.address) if field == "tun" else (a.address6, b.address6)
    a.switch.add_stt_port()
    seen_as = ours if field == "tun" else ipv6_destination(network)
    set_flows(
        a,
        f"in_port=red,actions=set_field:7->tun_id,set_field:{theirs}->{field}_dst,output:stt0",
        f"in_port=stt0,tun_id=7,{field}_src={theirs},{field}_dst={seen_as},actions=output:red",
    )
    b.switch.add_stt_port(remote_ip=ours, key=7)
    set_flows(b, *join("red"))
    send_large_frames(a.red)
    slow_before = [report(host)["counters"]["slow_path_segments"] for host in (a, b)]
    with Capture(a, "eth0", direction="out") as capture:
        exchange_all(a.red, [a.red.address], b.red, [b.red.address])
    assert [report(host)["counters"]["slow_path_segments"] for host in (a, b)] == slow_before
    if network.datapath == "system":
        assert max(sent.segment.frame_length for sent in stt_frames(capture)) > 10_000


def test_fixed_options_override_the_flow(network):
    a, b, c = network.hosts
    a.switch.vsctl(
        *port_commands("stt0", remote_ip=b.address, key="flow"),
        *port_commands("stt1", remote_ip="flow", in_key=1, out_key=WIDE_KEY),
    )
    choice = f"set_field:9->tun_id,set_field:{c.address}->tun_dst,set_field:{SECOND_ADDRESS}->tun_src,"
    set_flows(a, *join("red", "stt0", choice), *join("blue", "stt1", choice))
    seen = [probe_from(tenant, tenant.name) for tenant in (a.red, a.blue)]
    assert [(str(sent.segment.src), str(sent.segment.dst), sent.key) for sent in seen] == [
        (a.address, b.address, 9),
        (a.address, c.address, WIDE_KEY),
    ]


@pytest.mark.kernel_datapath
def test_flows_choose_and_see_the_local_address(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port(remote_ip="flow", local_ip="flow", key="flow")
    a.ip(f"address add {SECOND_ADDRESS}/24 dev eth0")
    try:
        to_b = f"set_field:{b.address}->tun_dst,output:stt0"
        set_flows(
            a,
            f"in_port=red,actions=set_field:{SECOND_ADDRESS}->tun_src,{to_b}",
            f"in_port=blue,actions={to_b}",
            f"in_port=stt0,tun_dst={SECOND_ADDRESS},actions=output:red",
            f"in_port=stt0,tun_dst={a.address},actions=output:blue",
        )
        for tenant, address in ((a.red, SECOND_ADDRESS), (a.blue, a.address)):
            assert str(probe_from(tenant, tenant.name).segment.src) == address
            received_by(tenant, lambda: send_stt(b, address, probe_frame("back")), "back")  # noqa: B023
        set_flows(a, f"in_port=red,actions=set_field:{b.address6}->tun_ipv6_dst,output:stt0")
        assert str(probe_from(a.red, "six").segment.dst) == b.address6
    finally:
        a.ip(f"address delete {SECOND_ADDRESS}/24 dev eth0")


@pytest.mark.parametrize(
    ("key", "actions", "forwarded"),
    [(WIDE_KEY, "set_field:5->tun_id,", 5), (WIDE_KEY, "", WIDE_KEY), (0xFFFFFF, "", 0xFFFFFF)],
    ids=["narrowed", "kept", "boundary"],
)
@pytest.mark.kernel_datapath
def test_forwarding_a_wide_key(network, key, actions, forwarded):
    a, b, c = network.hosts
    a.switch.add_stt_port()
    set_flows(a, f"in_port=stt0,actions={actions}set_field:{c.address}->tun_dst,in_port")
    frame = probe_frame("onward")
    sent = sent_by(a, lambda: send_stt(b, a.address, frame, key=key), frame)
    assert (str(sent.segment.dst), sent.key) == (c.address, forwarded)


def test_a_wide_key_arrives_over_ipv6(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port()
    match = f"{MATCH_WIDE_KEY},tun_ipv6_src={b.address6},tun_ipv6_dst={ipv6_destination(network)}"
    set_flows(a, f"in_port=stt0,{match},actions=output:red")
    frame = probe_frame("wide")
    assert (
        received_by(a.red, lambda: send_stt(b, a.address6, frame, b.address6, key=WIDE_KEY), "wide") == frame
    )


def test_no_key_is_taken_for_another(network):
    a, b, _ = network.hosts
    a.switch.add_bridge("br1", "fail_mode=secure")
    a.switch.add_stt_port("br1")
    a.switch.vsctl(
        *port_commands("to1", "br0", "patch", peer="to0"), *port_commands("to0", "br1", "patch", peer="to1")
    )
    set_flows(a, *join("red", "to1"))
    no_option = f"set_field:0xffffff->tun_id,set_field:{b.address}->tun_dst,"
    under_its_whole_key = f"priority=65535,tun_id={1 << 32 | 5:#x},actions=drop"
    set_flows(a, *join("to0", "stt0", no_option), under_its_whole_key, bridge="br1")

    def send():
        send_stt(b, a.address, probe_frame("unmapped"), key=1 << 32 | 5)
        send_stt(b, a.address, probe_frame("narrow"), key=5)

    with Capture(a.red, "eth0") as capture:
        received_by(a.red, send, "narrow")
    assert not [frame for frame in capture.frames() if b"unmapped" in frame]
    if network.datapath == "system":
        assert probe_from(a.red).key == 0xFFFFFF
        return
    dropped = report(a)["drops"]["wide_key_missing"]
    with Capture(a, "eth0", direction="out") as capture:
        frame = probe_frame("keyless")
        wait_until(lambda: send_frame(a.red, frame) or report(a)["drops"]["wide_key_missing"] > dropped)
    assert stt_frames(capture) == []


@pytest.mark.kernel_datapath
def test_a_plain_wide_tun_id(network):
    """The userspace datapath cuts it to blue's key before we see it."""
    a, b, _ = network.hosts
    a.switch.add_stt_port(remote_ip=b.address, key="flow")
    key = 0x1122334455000064
    set_flows(a, *join("red", actions=f"set_field:{key:#x}->tun_id,"))
    if network.datapath == "system":
        assert probe_from(a.red).key == key
        return
    (fault,) = wait_until(lambda: report(a)["faults"], "the fault")
    assert f"in_port={column(a, 'red', 'ofport')},actions=" in fault
    assert f"{key:#x}" in fault
    assert fault in doctor(a)["wide_tun_id"]["message"]
    dropped = report(a)["drops"]["wide_key_cut"]
    with Capture(a, "eth0", direction="out") as capture:
        frame = probe_frame("cut")
        wait_until(lambda: send_frame(a.red, frame) or report(a)["drops"]["wide_key_cut"] > dropped)
    assert stt_frames(capture) == []
    set_flows(a, *join("blue", actions="set_field:0x64->tun_id,"))
    assert probe_from(a.blue).key == 0x64
    wait_until(lambda: not report(a)["faults"], "the fault to go")


def test_a_fixed_peers_frames_have_its_address(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port(remote_ip=b.address, key="flow")
    set_flows(a, f"in_port=stt0,tun_id=4,tun_src={b.address},actions=red")
    received_by(a.red, lambda: send_stt(b, a.address, probe_frame("fields"), key=4), "fields")


def test_a_frame_that_is_sent_on_with_no_new_peer_does_not_come_back(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port()
    set_flows(a, "in_port=stt0,actions=red,in_port")
    with Capture(a.red, "eth0", direction="in") as capture:
        received_by(a.red, lambda: send_stt(b, a.address, probe_frame("first")), "first")
        send_stt(b, a.address, probe_frame("once"))
        received_by(a.red, lambda: send_stt(b, a.address, probe_frame("last")), "last")
    assert sum(b"once" in frame for frame in capture.frames()) == 1


def test_a_users_own_option_may_come_before_the_wide_key(network):
    a, b, _ = network.hosts
    own = "{class=0xffff,type=0x01,len=4}->tun_metadata1"
    a.switch.ofctl("add-tlv-map", "br0", own)
    a.switch.add_stt_port(remote_ip=b.address, key="flow")
    set_flows(a, *join("red", actions=f"set_field:3->tun_metadata1,{SET_WIDE_KEY},"))
    assert probe_from(a.red).key == WIDE_KEY


def test_a_flow_port_hears_nothing_without_its_flows(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port()
    b.switch.add_stt_port(remote_ip=a.address, key=2)
    set_flows(b, *join("red"))
    out = f"in_port=red,actions=set_field:2->tun_id,set_field:{b.address}->tun_dst,output:stt0"
    set_flows(a, out, "in_port=stt0,tun_id=3,actions=output:red")
    assert not can_ping(a.red, b.red.address)
    set_flows(a, out, "in_port=stt0,tun_id=2,actions=output:red")
    ping(a.red, b.red.address)


def test_a_second_bare_port_clashes(network):
    a = network.hosts[0]
    a.switch.add_stt_port(name="first")
    with pytest.raises(SttError, match="first"):
        a.switch.add_stt_port(name="second")
    a.switch.vsctl("del-port", "first")
    assert column(a, "second", "error") == "[]"
    assert [port["name"] for port in report(a)["ports"]] == ["second"]
