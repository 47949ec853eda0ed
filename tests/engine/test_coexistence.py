"""The engine leaves the host's devices to their other users, and survives what those do to its own."""

import json
import socket
from contextlib import closing, suppress

import pytest

from ovs_stt.engine.tables import internal_devices
from ovs_stt.errors import SttError
from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink
from tests.support import Capture, exchange_tcp, ping, report, wait_until
from tests.support.link_pair import (
    DEVICE,
    FAR,
    KEY,
    NEAR,
    VXLAN_FAR,
    connect,
    exchange,
    link,
    programs_on,
    remove_programs,
    totals,
    vxlan_pair,
)
from tests.support.network import probe_frame, send_frame

CLASS = 0x10002


def qdiscs(host, device):
    return [
        each["kind"] for each in json.loads(host.run("tc", "-json", "qdisc", "show", "dev", device).stdout)
    ]


def connect_by_flow(lab):
    """A device in metadata mode on each host, as a flow port has. Its routes choose the peer."""
    for host, peer, own, other in (*lab.hosts, NEAR, FAR), (*lab.hosts[::-1], FAR, NEAR):
        link(host, "add", "flow0", "external")
        host.add_addresses("flow0", f"{own[0]}/32")
        host.ip(
            f"link set flow0 address 02:00:00:00:00:0{host.number}",
            f"route add {other[0]} encap ip id 1 dst {peer.address} dev flow0",
            f"neighbour add {other[0]} lladdr 02:00:00:00:00:0{peer.number} dev flow0",
        )
    ping(lab.hosts[0], FAR[0])


def test_with_tcx_no_qdisc_is_taken_on_another_programs_device(lab):
    a, _ = lab.hosts
    connect_by_flow(lab)
    for device in "eth0", "flow0":
        assert programs_on(a, device)
        assert qdiscs(a, device) == ["noqueue"]
    remove_programs(a, "flow0")
    remove_programs(a, internal_devices.EXIT_DEVICE)
    wait_until(
        lambda: len(programs_on(a, "flow0") + programs_on(a, internal_devices.EXIT_DEVICE)) == 4, "them"
    )
    ping(a, FAR[0])


@pytest.mark.parametrize("address", [FAR[0], VXLAN_FAR], ids=["stt", "vxlan"])
def test_a_packets_priority_reaches_the_nics_classes(lab, address):
    a, b = lab.hosts
    connect_by_flow(lab)
    commands = ["qdisc add dev eth0 root handle 1: htb default 1"]
    commands += [
        f"class add dev eth0 parent 1: classid 1:{number} htb rate 10gbit quantum 65536" for number in (1, 2)
    ]
    a.run("tc", "-batch", "-", input="\n".join(commands))

    def classified():
        shown = a.run("tc", "-s", "class", "show", "dev", "eth0", "classid", "1:2").stdout.split()
        return int(shown[shown.index("pkt") - 1])

    try:
        with (
            vxlan_pair(lab),
            a.socket(type=socket.SOCK_DGRAM) as near,
            b.socket(type=socket.SOCK_DGRAM) as far,
        ):
            ping(a, address)
            far.bind((address, 0))
            far.settimeout(5)
            for priority in CLASS, 0, CLASS, CLASS, 0:
                near.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, priority)
                near.sendto(b"x", far.getsockname())
                far.recv(1)
            assert classified() == 3
    finally:
        a.run("tc", "qdisc", "del", "dev", "eth0", "root")


@pytest.mark.parametrize("device", [DEVICE, "vx0"], ids=["stt", "vxlan"])
def test_a_drop_eligible_tag_arrives_unchanged(lab, device):
    a, b = lab.hosts
    connect(lab)
    plain = probe_frame("drop eligible")
    frame = plain[:12] + bytes.fromhex("8100 b005") + plain[12:]
    with vxlan_pair(lab), Capture(b, device, direction="in") as delivered:
        ping(a, VXLAN_FAR)
        send_frame(a, frame, device)
        arrived = wait_until(
            lambda: [each for each in delivered.frames() if b"eligible" in each], "the frame"
        )
    assert arrived == [frame]


HIDDEN = [*internal_devices.DEVICES, "stt0_sys"]


@pytest.mark.parametrize("change", ["mtu 576", "down", "master other", "down name renamed{}"])
def test_the_tunnels_go_on_when_another_program_configures_the_hidden_devices(lab, change):
    a, b = lab.hosts
    connect(lab)
    assert "stt0_sys" in a.ip("link show")
    a.ip("link add other up type bridge")
    try:
        for number, device in enumerate(HIDDEN):
            # Renaming takes two steps, between which the daemon may already have brought the device up.
            a.run("ip", "link", "set", device, *change.format(number).split(), check="name" not in change)

        def is_restored():
            shown = {each["ifname"]: each for each in a.ip_json("link show")}
            return all(
                (device := shown.get(name))
                and device["mtu"] == 65535
                and "UP" in device["flags"]
                and "master" not in device
                for name in HIDDEN
            )

        wait_until(is_restored, "the repair")
        exchange(a, b)
        assert report(a)["faults"] == []
    finally:
        a.ip("link delete other")


def test_what_the_host_says_on_a_hidden_device_is_no_drop_and_reaches_no_peer(lab):
    a, _ = lab.hosts
    connect(lab)
    before = totals(a)
    with Capture(a, "eth0", direction="out") as wire:
        for device in internal_devices.DEVICES:
            # The exit device's program drops it at once, which the sender learns.
            with suppress(OSError):
                send_frame(a, probe_frame("chatter"), device)
        ping(a, FAR[0])
    assert not [frame for frame in wire.frames() if b"chatter" in frame]
    assert set(totals(a) - before) <= {"rx_segments", "tx_segments"}


def test_offloads_that_someone_turns_on_at_the_plain_device_go_off_again(lab):
    a, _ = lab.hosts
    a.set_offloads(internal_devices.PLAIN_DEVICE, {"tx": True, "tso": True})
    wait_until(
        lambda: "tx-checksumming: off" in a.run("ethtool", "-k", internal_devices.PLAIN_DEVICE).stdout, "it"
    )


def test_an_external_link_takes_a_udp_port_that_is_free(lab):
    a, _ = lab.hosts
    with a.socket(type=socket.SOCK_DGRAM) as other:
        other.bind(("", 65535))
        link(a, "add", "flow0", "external")
        a.ip("link set flow0 down")
        link(a, "add", "flow1", "external", "dstport", 7500)
        a.ip("link set flow0 up")
    ports = [
        a.ip_json(f"link show {name}")[0]["linkinfo"]["info_data"]["port"] for name in ("flow0", "flow1")
    ]
    assert ports == [65534, 65533]


class TestWithoutTcx:
    """As before Linux 6.6."""

    @pytest.fixture
    def attach(self, engine, monkeypatch):
        monkeypatch.setattr(tc, "has_tcx", lambda: False)
        host = engine.lab.hosts[0]
        host.ip("link add d0 type bridge")
        with closing(Netlink()) as netlink:

            def attach(hook, **options):
                program = engine._datapath.programs["stt_nic_out"]
                tc.attach(netlink, socket.if_nametoindex("d0"), hook, f"stt_{hook.name}", program, **options)
                return [
                    each.name
                    for each in tc.filters(netlink, socket.if_nametoindex("d0"), hook)
                    if each.handle
                ]

            yield attach

    def test_egress_under_someone_elses_classic_qdisc_is_refused_with_the_remedy(self, engine, attach):
        engine.lab.hosts[0].run("tc", "qdisc", "add", "dev", "d0", "ingress")
        assert attach(tc.Hook.INGRESS) == ["stt_INGRESS"]
        with pytest.raises(SttError, match="tc qdisc del dev d0 ingress"):
            attach(tc.Hook.EGRESS)
        assert (
            "stt_EGRESS" not in engine.lab.hosts[0].run("tc", "filter", "show", "dev", "d0", "ingress").stdout
        )

    def test_our_own_classic_qdisc_gives_way_to_clsact(self, engine, attach):
        attach(tc.Hook.INGRESS, classic_qdisc=True)
        assert "ingress" in qdiscs(engine.lab.hosts[0], "d0")
        assert attach(tc.Hook.EGRESS) == ["stt_EGRESS"]
        assert "stt_INGRESS" in engine.lab.hosts[0].run("tc", "filter", "show", "dev", "d0", "ingress").stdout


def test_a_userspace_switch_goes_on_forwarding_while_peers_are_dead(make_lab):
    host = make_lab(hosts=2).hosts[0]
    host.switch.start()
    host.switch.add_bridge("br0")
    host.switch.add_stt_port("br0", "stt0", remote_ip="192.0.2.98", key=KEY)
    host.switch.add_stt_port("br0", "stt1", remote_ip="192.0.2.99", key=KEY)
    noisy, one, other = (host.add_tenant(f"t{number}", f"10.0.0.{number}/24") for number in (1, 2, 3))
    ping(one, other.address)
    with (
        noisy.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender,
        Capture(other, "eth0", "ether proto 0x88b5") as seen,
    ):
        # Several times what the switch's socket may have under way, within one round of ARP.
        for sent in range(20, 501, 20):
            for _ in range(20):
                sender.sendto(probe_frame("broadcast").ljust(1000), ("eth0", 0))
            wait_until(lambda: len(seen.frames()) == sent, "every broadcast", timeout=2)  # noqa: B023
    exchange_tcp(one, other, other.address, 100_000)
