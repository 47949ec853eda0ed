"""The setting on a real switch with the kernel datapath."""

import json
import re
import urllib.request

import pytest

from tests.engine.accelerator.support import UNDERLAY, Stream, carried_by, programs_on
from tests.support import exchange_all, exchange_tcp, ping, report, wait_until

pytestmark = pytest.mark.guest

OVN_OPTION = "{class=0x102,type=0x80,len=4}->tun_metadata0"
ANTREA_OPTION = "{class=0x104,type=0x80,len=4}->tun_metadata1"
TENANT, TUNNEL = 1, 2
# The type and options of the port, what the sending flow sets, and what the receiving one insists on.
FORMS = {
    "neutron": (
        "vxlan df_default=true egress_pkt_mark=0 in_key=flow out_key=flow local_ip={me} remote_ip={peer}",
        "set_tunnel:0xffffff",
        "tun_id=0xffffff,tun_src={peer},tun_dst={me}",
    ),
    "antrea": (
        "geneve csum=false key=flow remote_ip=flow",
        "set_field:{peer}->tun_dst",
        "tun_id=0,tun_src={peer},tun_dst={me}",
    ),
    "ovn": (
        "geneve csum=true key=flow remote_ip={peer}",
        "set_tunnel:0xabcdef,set_field:0xfedc8001->tun_metadata0",
        "tun_id=0xabcdef,tun_metadata0=0xfedc8001,tun_src={peer},tun_dst={me},pkt_mark=0",
    ),
    "fixed-ipv6": (
        "geneve key=7 dst_port=16081 remote_ip={peer6} tos=0x20 ttl=9",
        "set_tunnel:1",
        "tun_id=7,tun_ipv6_src={peer6},tun_ipv6_dst={me6}",
    ),
}
UNSUPPORTED = {
    "another option": (
        "geneve key=5 remote_ip={peer}",
        "set_field:0x11223344->tun_metadata1",
        "tun_metadata1=0x11223344",
    ),
    "two options": (
        "geneve key=5 remote_ip={peer}",
        "set_field:1->tun_metadata0,set_field:2->tun_metadata1",
        "tun_metadata0=1,tun_metadata1=2",
    ),
    "oam": ("geneve key=5 remote_ip={peer}", "set_field:+oam->tun_flags", "tun_flags=+oam"),
    "group policy": ("vxlan key=5 exts=gbp remote_ip={peer}", "set_field:77->tun_gbp_id", "tun_gbp_id=77"),
}


def set_accelerate(host, value):
    host.switch.vsctl("set", "open_vswitch", ".", f'other_config:stt-accelerate="{value}"')


def accelerator(host):
    return report(host)["accelerator"]


def states(host):
    return {peer["reason"] or peer["state"] for peer in accelerator(host)["peers"]}


@pytest.fixture(scope="module")
def switches(make_module_lab):
    lab = make_module_lab()

    def start(host):
        host.switch.database.start()
        host.daemon.start("--metrics", 9471)
        host.switch.start("system")
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.switch.ofctl("add-tlv-map", "br0", f"{OVN_OPTION},{ANTREA_OPTION}")
        host.add_tenant("vm", f"10.0.0.{host.number}/24", f"fd00::{host.number}/64", mtu=1400)
        host.switch.vsctl("set", "interface", "vm", f"ofport_request={TENANT}")

    lab.each(start)
    return lab


def connect(lab, form):
    """Returns the two tenants."""

    def configure(host):
        (peer,) = set(lab.hosts) - {host}
        names = {"me": host.address, "peer": peer.address, "me6": host.address6, "peer6": peer.address6}
        port, actions, match = (part.format(**names) for part in form)
        kind, *options = port.split()
        options = ['options:{}="{}"'.format(*option.split("=")) for option in options]
        host.switch.vsctl("--if-exists", "del-port", "tunnel")
        host.switch.add_port("br0", "tunnel", f"type={kind}", f"ofport_request={TUNNEL}", *options)
        set_accelerate(host, UNDERLAY)
        flows = (
            f"in_port={TENANT},actions={actions},output:{TUNNEL}\nin_port={TUNNEL},{match},actions={TENANT}\n"
        )
        host.run("ovs-ofctl", "replace-flows", "br0", "-", input=flows)

    lab.each(configure)
    return [host.tenants[0] for host in lab.hosts]


def wait_for_stt(near, far):
    def is_stt_both_ways():
        before = [_sent_as_stt(tenant.host) for tenant in (near, far)]
        ping(near, far.address)
        return all(
            _sent_as_stt(tenant.host) > count for tenant, count in zip((near, far), before, strict=True)
        )

    wait_until(is_stt_both_ways, "STT")


def _sent_as_stt(host):
    return sum(peer["counters"]["tx_packets"] for peer in accelerator(host)["peers"])


@pytest.mark.parametrize("form", FORMS)
def test_the_switch_gets_what_the_real_tunnel_would_give_it(switches, form):
    near, far = connect(switches, FORMS[form])
    # In a slow guest, a pause between two steps would otherwise outlast the lease.
    with Stream(near, far, far.address, interval=0.1):
        wait_for_stt(near, far)
        with carried_by(near.host, "stt") as wire:
            exchange_all(near, near.addresses, far, far.addresses, tcp_size=300_000)
    assert max(map(len, wire.frames())) > 3000, "no TSO"
    if form == "fixed-ipv6":
        outer = wire.frames()[0][14:]
        assert (int.from_bytes(outer[:2]) >> 4 & 0xFC, outer[7]) == (0x20, 9)


@pytest.mark.parametrize("form", UNSUPPORTED)
def test_a_frame_that_stt_cannot_describe_takes_the_real_tunnel_and_is_counted(switches, form):
    def unsupported():
        return sum(peer["counters"]["unsupported_packets"] for peer in accelerator(near.host)["peers"])

    near, far = connect(switches, UNSUPPORTED[form])
    wait_until(lambda: "accelerated" in states(near.host), "the peer's answer")
    before = unsupported()
    with carried_by(near.host, "udp"):
        ping(near, far.address)
    assert unsupported() > before


@pytest.mark.optin
def test_it_outlives_the_daemon_and_the_switch_and_goes_without_a_trace(switches):
    near, far = connect(switches, FORMS["ovn"])
    a, b = switches.hosts
    wait_for_stt(near, far)
    with Stream(near, far, far.address, 0.05) as forth, Stream(far, near, near.address, 0.05) as back:
        b.daemon.kill()
        wait_until(lambda: "peer_daemon_down" in states(a), "the lease's end")
        with carried_by(a, "udp"), carried_by(b, "udp"):
            forth.wait_until_flowing()
        b.daemon.restart()
        wait_for_stt(near, far)
        b.switch.vsctl("remove", "open_vswitch", ".", "other_config", "stt-accelerate")
        wait_until(lambda: accelerator(b) is None, "the end of draining")
    assert forth.lost == back.lost == []
    wait_until(lambda: len(b.ip_json("link show type geneve")) == 1, "the helper bridge to go")
    for device in "genev_sys_6081", "lo":
        assert programs_on(b, device) == 0

    set_accelerate(b, UNDERLAY)
    b.switch.vswitchd.restart()
    b.switch.vsctl("set", "bridge", "br0", "external_ids:restarted=yes")
    b.switch.ofctl("add-tlv-map", "br0", f"{OVN_OPTION},{ANTREA_OPTION}")
    near, far = connect(switches, FORMS["ovn"])
    wait_for_stt(near, far)
    exchange_tcp(near, far, far.address, 300_000)


def test_the_operator_is_told_each_peers_state_and_what_is_wrong(switches):
    near, far = connect(switches, FORMS["neutron"])
    a, b = switches.hosts
    wait_for_stt(near, far)
    b.switch.vsctl("set", "interface", "tunnel", "options:psk=secret")
    wait_until(lambda: "peer_ipsec" in states(a), "the refusal")
    with carried_by(a, "udp"), carried_by(b, "udp"):
        ping(near, far.address)

    shown = a.switch.appctl("--target=ovs-stt", "stt/show")
    assert "peer 192.0.2.2, vxlan 4789: real tunnel, since it expects IPsec from this host" in shown
    with (
        a.entered(),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            "http://127.0.0.1:9471/metrics"
        ) as page,
    ):
        metrics = page.read().decode()
    labels = 'remote="192.0.2.2",type="vxlan",udp_port="4789"'
    assert (
        float(re.search(rf"^ovs_stt_accelerator_peer_tx_bytes_total{{{labels}}} (.*)", metrics, re.M)[1]) > 0
    )
    assert re.search(r'^ovs_stt_accelerator_peer_state{reason="peer_ipsec".*"fallback".*} 1', metrics, re.M)

    set_accelerate(b, "192.0.2.2/24")
    assert "has host bits set: write 192.0.2.0/24" in b.switch.appctl("--target=ovs-stt", "stt/show")
    findings = json.loads(b.stt("doctor", "--json", check=False).stdout)["findings"]
    assert "accelerator_refused" in {finding["id"] for finding in findings}
    ping(near, far.address)
