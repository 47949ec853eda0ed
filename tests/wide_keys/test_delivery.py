"""What the switch's flows see of a wide key on the kernel datapath."""

import functools

import pytest

from tests.support import exchange_all, exchange_tcp, ping, report, wait_until
from tests.support.network import WIDE_KEY_OPTION, probe_frame, send_frame, set_flows
from tests.support.wide_key_pair import BLUE_KEY, RED_KEY, Listener, await_form

pytestmark = pytest.mark.guest

EDGE_KEYS = (0xFFFFFE, 0xFFFFFF, 0x1000000, 2**32 - 1, 2**32, 2**32 + 0xFFFFFF, 2**64 - 1)


def in_option(key):
    return {"tun_id": 0xFFFFFF, "tun_metadata0": key}


def assert_tso_is_kept(sender, receiver, address):
    def received():
        counts = receiver.ip_json(f"link show dev {receiver.device}")[0]["stats64"]["rx"]
        return counts["packets"], counts["bytes"]

    packets, size = received()
    exchange_tcp(sender, receiver, address, 1_000_000)
    packets_after, size_after = received()
    assert (size_after - size) / (packets_after - packets) > 1514


def test_an_idle_port_counts_no_drop(pair):
    pair.ping()
    before = [report(host)["drops"] for host in pair.hosts]
    pair.ping()
    assert [report(host)["drops"] for host in pair.hosts] == before
    # The host's own chatter on a new device would count as these. Other drops are of earlier tests' frames.
    assert [drops["kernel_refused"] + drops["no_destination"] for drops in before] == [0, 0]


@pytest.mark.parametrize("ipv6", [False, True], ids=["over-ipv4", "over-ipv6"])
def test_keys_that_differ_in_the_top_bit_reach_different_tenants(pair, ipv6):
    a, b = pair.hosts
    pair.connect(ipv6)
    with Listener(b.red) as red, Listener(b.blue) as blue:
        for_blue = blue.await_frame(functools.partial(send_frame, a.blue), "blue")
        for_red = red.await_frame(functools.partial(send_frame, a.red), "red")
        assert not red.has(for_blue)
        assert not blue.has(for_red)
    exchange_all(a.blue, a.blue.addresses, b.blue, b.blue.addresses, 200_000)
    assert_tso_is_kept(a.blue, b.blue, b.blue.address)
    # A flow that the kernel refused would leave every frame to ovs-vswitchd.
    assert "failed to put" not in b.switch.vswitchd.log()


def test_any_key_is_sent_and_received(pair):
    a, b = pair.hosts
    to_b = f"set_field:{b.address}->tun_dst,output:stt0"
    frames = [
        bytes([2, 0, 0, 0, 0, number]) + probe_frame(hex(key))[6:] for number, key in enumerate(EDGE_KEYS)
    ]
    matches = {key: f"dl_dst={frame[:6].hex(':')}" for key, frame in zip(EDGE_KEYS, frames, strict=True)}
    set_flows(a, *(f"{match},actions=set_field:{key:#x}->tun_id,{to_b}" for key, match in matches.items()))
    set_flows(b, *(f"{match},tun_id={key:#x},actions=output:red" for key, match in matches.items()))
    with Listener(b.red) as red:
        for frame in frames:
            wait_until(lambda frame=frame: red.has(frame) or send_frame(a.red, frame), repr(frame))
            assert frame in red.frames


def test_a_tagged_frame_keeps_its_tag_and_its_tso_form(pair):
    a, b = pair.hosts
    for host in pair.hosts:
        host.blue.ip("link add name vlan7 link eth0 type vlan id 7")
        host.blue.add_addresses("vlan7", f"203.0.113.{host.number}/24")
    try:
        ping(a.blue, "203.0.113.2")
        assert_tso_is_kept(a.blue, b.blue, "203.0.113.2")
    finally:
        pair.lab.each(lambda host: host.blue.ip("link delete vlan7"))


@pytest.mark.parametrize("family", ["", "ipv6_"], ids=["ipv4", "ipv6"])
def test_the_peer_may_be_this_host(pair, family):
    a = pair.a
    own = a.address6 if family else a.address
    set_flows(
        a,
        f"in_port=red,actions=set_field:{BLUE_KEY:#x}->tun_id,set_field:{own}->tun_{family}dst,output:stt0",
        f"in_port=stt0,tun_id={BLUE_KEY:#x},tun_{family}src={own},tun_{family}dst={own},actions=output:blue",
    )
    with Listener(a.blue) as blue:
        blue.await_frame(functools.partial(send_frame, a.red), "self")


def test_a_bridge_that_maps_the_option_gets_the_key_there(pair):
    a, b = pair.hosts
    b.switch.ofctl("add-tlv-map", "br0", WIDE_KEY_OPTION)
    b.switch.add_bridge("br1", "fail_mode=secure")
    try:
        b.switch.add_stt_port("br1", "stt1", remote_ip="flow", key="flow", dst_port=7472)
        pair.connect(fields=in_option, hosts=[b])
        await_form(b, "option")
        await_form(b, "tun_id")
        pair.ping()
        assert_tso_is_kept(a.blue, b.blue, b.blue.address)

        set_flows(b, f"in_port=red,actions=set_field:0xffffff->tun_id,set_field:{a.address}->tun_dst,stt0")
        frame = probe_frame("no option")
        wait_until(lambda: send_frame(b.red, frame) or report(b)["drops"]["wide_key_missing"], "the drop")
    finally:
        b.switch.vsctl("del-br", "br1")
        set_flows(b)
        b.switch.ofctl("del-tlv-map", "br0")
    pair.connect()
    await_form(b, "tun_id")
    pair.ping()


def test_ports_for_single_peers_share_a_device_and_keep_their_own_frames(pair):
    a, b = pair.hosts
    peers = {"to_a": a.address, "to_a6": a.address6, "to_other": "192.0.2.99"}
    for name, address in peers.items():
        b.switch.add_stt_port("br0", name, remote_ip=address, key="flow")
    try:
        set_flows(
            b,
            f"in_port=red,actions=set_field:{RED_KEY:#x}->tun_id,output:to_a",
            f"in_port=blue,actions=set_field:{BLUE_KEY:#x}->tun_id,output:to_a",
            f"in_port=to_a,tun_id={RED_KEY:#x},actions=output:red",
            f"in_port=to_a,tun_id={BLUE_KEY:#x},actions=output:blue",
        )
        pair.ping()
        ports = {port["name"]: port for port in report(b)["ports"] if port["name"] in peers}
        assert len({port["device"] for port in ports.values()}) == 1
        for counter in "rx_packets", "tx_packets":
            assert [name for name, port in ports.items() if port["counters"][counter]] == ["to_a"]

        swap = (
            "set",
            "interface",
            "to_a",
            "options:remote_ip=192.0.2.99",
            "--",
            "set",
            "interface",
            "to_other",
        )
        b.switch.vsctl(*swap, f"options:remote_ip={a.address}")
        b.switch.vsctl("del-port", "to_a")
        set_flows(b, f"in_port=blue,actions=set_field:{BLUE_KEY:#x}->tun_id,output:to_other")
        with Listener(a.blue) as blue:
            blue.await_frame(functools.partial(send_frame, b.blue), "swapped")
    finally:
        b.switch.vsctl(*(word for name in peers for word in ("--", "--if-exists", "del-port", name)))
