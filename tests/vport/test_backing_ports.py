"""A backing port's Geneve packets stay inside the host, and no others get in. Real tunnels work beside it."""

import contextlib
import socket
import struct

import pytest

from ovs_stt.errors import SttError
from tests.support import PATIENCE, Capture, exchange_tcp, mac_of, ping, wait_until
from tests.support.link_pair import remove_programs
from tests.support.network import (
    Network,
    await_switch,
    backing_udp_port,
    blocked_ports,
    column,
    connect_both_kinds,
    devices,
    is_udp,
    join,
    probe_frame,
    probe_from,
    received_by,
    repeat_until,
    send_frame,
    send_stt,
    set_flows,
    set_options,
    stt_frames,
)


def send_geneve(sender, address, port, frame):
    with sender.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.sendto(struct.pack("!HHI", 0, 0x6558, 0) + frame, (address, port))


def assert_closed_to_geneve(host, sender, port):
    def send():
        for address in (host.address, host.address6):
            send_geneve(sender, address, port, probe_frame("forged"))
        send_stt(sender, host.address, probe_frame("honest"))

    with Capture(host.red, "eth0") as capture:
        for _ in range(3):
            received_by(host.red, send, "honest")
    assert not [frame for frame in capture.frames() if b"forged" in frame]


def test_the_udp_port_is_blocked_and_the_block_comes_back(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port()
    set_flows(a, *join("red"))
    port = backing_udp_port(a)
    assert_closed_to_geneve(a, b, port)
    for damage in ("flush ruleset", "flush chain inet ovs_stt output"):
        a.run("nft", *damage.split())
        wait_until(lambda: a.run("nft", "list", "ruleset").stdout.count("@carriers drop") == 2, "the block")
    for address in (b.address, b.address6):
        with pytest.raises(PermissionError):
            send_geneve(a, address, port, b"")
    # A client elsewhere may have the same port by chance, and must get its replies.
    with a.socket(socket.AF_INET, socket.SOCK_DGRAM) as server, b.socket(type=socket.SOCK_DGRAM) as client:
        client.bind((b.address, port))
        client.settimeout(PATIENCE)
        for reply in (b"short", b"an ordinary reply"):
            server.sendto(reply, (b.address, port))
            assert client.recv(100) == reply


@pytest.mark.parametrize("shared_network", [pytest.param("system", marks=pytest.mark.guest)], indirect=True)
def test_a_bare_backing_port_stays_closed_while_the_daemon_is_down(network):
    a, b, _ = network.hosts
    a.switch.add_stt_port(remote_ip=b.address, key="flow")
    port = backing_udp_port(a)
    device = f"genev_sys_{port}"
    a.daemon.kill()
    try:
        # Without the engine's programs, the device is as the switch makes it.
        remove_programs(a, device)
        set_flows(a, *join("red"))

        def knock(label):
            send_frame(a.red, probe_frame(label))
            for address in (a.address, a.address6):
                send_geneve(b, address, port, probe_frame(label))

        with Capture(a, "eth0", direction="out") as out, Capture(a.red, "eth0", direction="in") as tenant:
            with Capture(a, device, direction="out") as offered:
                repeat_until(
                    lambda: knock("blocked"), lambda: len(offered.frames()) > 3, "the switch to send"
                )
            # Without the block the same packets do pass, so it was the block that stopped them.
            a.run("nft", "flush", "ruleset")
            for capture in (out, tenant):
                repeat_until(lambda: knock("open"), lambda: b"open" in b"".join(capture.frames()), "a leak")  # noqa: B023
        assert b"blocked" not in b"".join(out.frames() + tenant.frames())
    finally:
        a.daemon.start()
    wait_until(lambda: port in blocked_ports(a), "the block")
    assert probe_from(a.red).key == 0


@pytest.mark.parametrize("options", [{"key": 0}, {"key": "flow"}], ids=["fixed", "flow"])
def test_a_tenant_cannot_inject_stt(network, options):
    """Red sends STT for blue's port: into its own port, and through the tunnel to the other host."""
    a, b, _ = network.hosts
    network.connect(a, b, **options)
    for host, peer in ((a, b), (b, a)):
        host.switch.add_stt_port(name="stt1", remote_ip=peer.address, key=9)
        set_flows(host, *join("red"), *join("blue", "stt1"))
    with Capture(a.blue, "eth0") as near, Capture(b.blue, "eth0") as far, Capture(b.red, "eth0") as passed:
        for host, peer in ((a, b), (b, a)):
            names = devices(host) & {"eth0", "red", "stt0"}
            for mac in (mac_of(host, name) for name in names):
                route = f"{host.address} dev eth0"
                a.red.ip(f"route replace {route}", f"neighbour replace {route} lladdr {mac}")
                send_stt(a.red, host.address, probe_frame("injected"), source=peer.address, key=9)
            a.red.ip(f"route delete {host.address}")
        wait_until(lambda: stt_frames(passed), "red's packets to cross the tunnel as plain frames")
        ping(a.blue, b.blue.address)
    assert b"injected" not in b"".join(near.frames() + far.frames())


@contextlib.contextmanager
def reachable_by_native_tunnels(network, hosts):
    """The userspace datapath needs the underlay on a bridge of its own."""
    moved = hosts if network.datapath == "netdev" else []

    def move_addresses(host, old, new):
        host.ip(f"address flush dev {old} scope global")
        host.add_addresses(new, f"{host.address}/24", f"{host.address6}/64")
        for other in network.hosts:
            other.ip("neighbour flush all")

    for host in moved:
        mac = mac_of(host, "eth0")
        host.switch.add_bridge("br-phy", f"other_config:hwaddr={mac}")
        host.switch.add_port("br-phy", "eth0")
        # The switch reads a copy of each packet; the original must not reach the host's stack as well.
        drop = (
            "table netdev lab { chain c { type filter hook ingress device eth0 priority 0; policy drop; }; }"
        )
        host.run("nft", "-f", "-", input=drop + "\n")
        move_addresses(host, "eth0", "br-phy")
    if moved:
        network.lab.set_profile("tx-off")
    try:
        yield
    finally:
        for host in moved:
            move_addresses(host, "br-phy", "eth0")
            host.run("nft", "delete", "table", "netdev", "lab")
        if moved:
            network.lab.set_profile("tso")


@pytest.mark.parametrize("native", ["geneve", "vxlan"])
def test_real_tunnels_work_beside_a_flow_port(network, native):
    a, b, _ = network.hosts
    with reachable_by_native_tunnels(network, [a, b]):
        network.connect(a, b, key="flow")
        # The real tunnel asks for the very UDP port that the backing port has, which must move.
        taken = backing_udp_port(a)
        for host, peer in ((a, b), (b, a)):
            options = (f"options:remote_ip={peer.address}", f"options:dst_port={taken}")
            host.switch.add_port("br0", "native", f"type={native}", *options)
            set_flows(host, *join("red"), *join("blue", "native"))
        with Capture(a, "eth0", direction="out") as capture:
            ping(a.blue, b.blue.address)
            ping(a.red, b.red.address)
            exchange_tcp(a.red, b.red, b.red.address, 50_000)
        assert {int.from_bytes(frame[36:38]) for frame in filter(is_udp, capture.frames())} == {taken}
        assert {sent.frame[10] for sent in stt_frames(capture)} == {0}


@pytest.fixture
def userspace(make_lab):
    return Network(make_lab(), "netdev")


def test_an_underlay_bridge_lets_no_geneve_in(userspace):
    a, b = userspace.hosts
    with reachable_by_native_tunnels(userspace, [a]):
        a.switch.vsctl("set", "bridge", "br-phy", "protocols=OpenFlow13")
        a.switch.add_stt_port()
        set_flows(a, *join("red"))
        port = backing_udp_port(a)
        assert_closed_to_geneve(a, b, port)
        assert a.switch.ofctl("-OOpenFlow13", "dump-flows", "br-phy").count("actions=") == 1


def test_a_chosen_source_gives_way_to_real_tunnels(userspace):
    a, b = userspace.hosts
    with reachable_by_native_tunnels(userspace, [a]):
        a.switch.add_stt_port(remote_ip="flow", local_ip="flow")
        choice = f"set_field:{a.address}->tun_src,set_field:{b.address}->tun_dst,"
        set_flows(a, *join("red", actions=choice))
        with Capture(a, "eth0") as capture:
            assert str(probe_from(a.red).segment.dst) == b.address
        assert not any(map(is_udp, capture.frames()))
        a.switch.add_port("br0", "native", "type=vxlan", f"options:remote_ip={b.address}")
        assert "tunnel native" in column(a, "stt0", "error")
        assert "dev br-phy" in a.switch.appctl("ovs/route/lookup", b.address)
        with pytest.raises(SttError, match="set a fixed local_ip"):
            a.switch.add_stt_port(name="stt1", remote_ip="flow", local_ip="flow", key=1)
        set_options(a, "stt0", remote_ip="flow", local_ip=a.address)
        assert column(a, "stt0", "error") == "[]"


@pytest.mark.optin
@pytest.mark.guest("testing")
def test_a_chosen_source_is_not_led_astray_by_the_hosts_rules(userspace):
    """OVS reads such rules from 3.7 on."""
    a, b = userspace.hosts
    a.ip("route add 192.0.2.0/24 dev eth0 table 7", f"rule add from {a.address} table 7")
    a.switch.add_stt_port(remote_ip="flow", local_ip="flow")
    set_flows(a, *join("red", actions=f"set_field:{a.address}->tun_src,set_field:{b.address}->tun_dst,"))
    assert "lookup 7" in a.switch.appctl("ovs/route/rule/show")
    assert str(probe_from(a.red).segment.dst) == b.address
    a.switch.vsctl("del-port", "stt0")
    assert "User" not in a.switch.appctl("ovs/route/rule/show") + a.switch.appctl("ovs/route/rule/show", "-6")


def test_the_helper_bridge_is_repaired(userspace):
    a, b = userspace.hosts
    userspace.connect(a, b, key="flow")
    ping(a.red, b.red.address)
    for damage in (
        # First, since another repair would restore the addresses too, and say nothing of them.
        lambda: a.ip("address flush dev sttbr_sys"),
        lambda: a.switch.appctl("tnl/neigh/flush"),
        lambda: a.switch.ofctl("del-flows", "sttbr_sys"),
        lambda: a.ip("link delete sttgw_sys"),
    ):
        damage()
        await_switch(a)
        a.switch.appctl("revalidator/purge")
        ping(a.red, b.red.address)
    assert "sttbr_sys has lost an address" in a.daemon.log()


@pytest.mark.parametrize("shared_network", ["netdev"], indirect=True)
def test_a_flow_port_goes_on_when_another_program_configures_its_veth_pair(network):
    a, b = connect_both_kinds(network)
    for device in "sttsw_sys", "sttgw_sys":
        a.ip(f"link set {device} mtu 576 down")
        ping(a.blue, b.blue.address, size=1400)
