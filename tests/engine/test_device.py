"""The device that `ovs-stt link add` makes, with real traffic."""

import os
import socket
import struct
from contextlib import closing

import pytest

from ovs_stt.lab import PROFILES
from ovs_stt.linux.sockets import SO_RCVBUFFORCE
from tests.support import (
    PATIENCE,
    Capture,
    can_ping,
    exchange_messages,
    exchange_tcp,
    exchange_udp,
    ping,
    report,
    send_udp_trains,
    set_gro_wait,
    wait_until,
)
from tests.support.link_pair import (
    DEVICE,
    FAR,
    KEY,
    NEAR,
    add_devices,
    all_in_the_kernel,
    connect,
    exchange,
    give_addresses,
    link,
    start_daemons,
    totals,
)
from tests.support.packet_socket import PacketSocket
from tests.support.packets import Inner
from tests.support.traffic import UDP_SEGMENT


def remotes(lab, outer):
    return [getattr(host, outer) for host in reversed(lab.hosts)]


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("outer", ["address", "address6"])
def test_received_bytes_equal_sent_bytes(lab, outer, profile):
    lab.set_profile(profile)
    connect(lab, remotes(lab, outer))
    with all_in_the_kernel(*lab.hosts) as growth:
        exchange(*lab.hosts)
    assert growth["tx_tso_frames"] > 0


@pytest.mark.parametrize("profile", ["tso", "split", "tx-off"])
@pytest.mark.parametrize("underlay_mtu", [1280, 1500, 9000])
def test_jumbo_frames_pass_whatever_the_underlay(lab, underlay_mtu, profile):
    lab.set_profile(profile)
    lab.set_mtu(underlay_mtu)
    connect(lab)
    a, b = lab.hosts
    assert a.ip_json(f"link show {DEVICE}")[0]["mtu"] == max(underlay_mtu, 1500)
    lab.each(lambda host: host.ip(f"link set {DEVICE} mtu 9000"))
    with all_in_the_kernel(a, b):
        exchange(a, b)
        exchange_udp(a, b, FAR[0], [8972])


@pytest.mark.parametrize("merging", ["rx-gro-list", "rx-udp-gro-forwarding"])
def test_what_gro_has_chained_together_is_forwarded_into_the_tunnel_intact(lab, merging):
    a, b = lab.hosts
    connect(lab)
    tenant = a.add_tenant("vm0", "203.0.113.2/24", bridge=None)
    a.add_addresses("vm0", "203.0.113.1/24")
    tenant.set_offloads("eth0", {"tx": False})
    a.set_offloads("vm0", {"gro": True, merging: True})
    # A sender in Python is too slow for GRO to merge anything, unless GRO waits.
    set_gro_wait(a, "vm0", 2_000_000)
    a.sysctl({"net.ipv4.conf.vm0.forwarding": 1, f"net.ipv4.conf.{DEVICE}.forwarding": 1})
    tenant.ip("route add default via 203.0.113.1")
    b.ip(f"route add 203.0.113.0/24 via {NEAR[0]}")
    ping(tenant, FAR[0])
    datagrams = [os.urandom(1400) for _ in range(20)]
    with Capture(a, "vm0", "greater 2000", "in") as merged:
        exchange_tcp(tenant, b, FAR[0], 200_000)
        with b.socket(type=socket.SOCK_DGRAM) as far, tenant.socket(type=socket.SOCK_DGRAM) as near:
            far.settimeout(PATIENCE)
            far.bind((FAR[0], 0))
            near.setsockopt(socket.SOL_UDP, UDP_SEGMENT, 1400)
            near.sendto(b"".join(datagrams), far.getsockname())
            assert [far.recv(2000) for _ in datagrams] == datagrams
    tenant.remove()
    assert {frame[23] for frame in merged.frames()} == {socket.IPPROTO_TCP, socket.IPPROTO_UDP}


def test_frames_of_the_largest_mtu_pass(make_lab):
    """In a lab of its own: these take the slow path, whose timeouts would be counted in the next test."""
    lab = start_daemons(make_lab(profile="tx-off"))
    connect(lab)
    lab.each(lambda host: host.ip(f"link set {DEVICE} mtu 65000"))
    exchange_udp(*lab.hosts, FAR[0], [16_000, 40_001, 64_972])
    exchange_tcp(*lab.hosts, FAR[0])


@pytest.mark.parametrize("profile", ["tso", "wire", "tx-off"])
def test_tcp_with_ip_options_or_a_small_mss(lab, profile):
    lab.set_profile(profile)
    connect(lab)
    a, b = lab.hosts
    record_route = bytes([1, 7, 7, 4, 0, 0, 0, 0])
    for option in (
        (socket.IPPROTO_IP, socket.IP_OPTIONS, record_route),
        (socket.SOL_TCP, socket.TCP_MAXSEG, 100),
    ):
        data = os.urandom(60_000)
        with all_in_the_kernel(a, b), a.socket() as near, b.socket() as listener:
            listener.bind((FAR[0], 0))
            listener.listen()
            near.setsockopt(*option)
            near.settimeout(PATIENCE)
            near.connect(listener.getsockname())
            with listener.accept()[0] as far:
                far.settimeout(PATIENCE)
                near.sendall(data)
                near.shutdown(socket.SHUT_WR)
                assert b"".join(iter(lambda: far.recv(65536), b"")) == data


@pytest.mark.parametrize("profile", ["tso", "wire", "tx-off"])
@pytest.mark.parametrize("size", [1200, 1452])
@pytest.mark.parametrize("family", [0, 1], ids=["ipv4", "ipv6"])
def test_udp_gso_arrives_as_its_datagrams_in_order(lab, family, size, profile):
    lab.set_profile(profile)
    connect(lab)
    a, b = lab.hosts
    ping(a, FAR[family])
    with all_in_the_kernel(a, b):
        send_udp_trains(a, b, FAR[family], size)


@pytest.mark.parametrize("timestamps", [0, 1])
@pytest.mark.parametrize("outer", ["address", "address6"])
def test_small_tcp_packets_of_every_size(lab, outer, timestamps):
    """TCP leaves room in front of its packets, which a packet socket does not, and the engine uses it."""
    lab.set_profile("tx-off")
    connect(lab, remotes(lab, outer))
    a, b = lab.hosts
    a.sysctl({"net.ipv4.tcp_timestamps": timestamps})
    try:
        with all_in_the_kernel(a, b):
            for address in FAR:
                exchange_messages(a, b, address)
    finally:
        a.sysctl({"net.ipv4.tcp_timestamps": 1})


@pytest.mark.parametrize("profile", ["wire", "split"])
def test_tso_frames_from_a_packet_socket_stay_in_order_behind_a_veth(lab, profile):
    """As a userspace switch sends them. The kernel leaves such a socket on the last segment alone."""
    lab.set_profile(profile)
    connect(lab)
    a, b = lab.hosts
    b.ip(f"address flush dev {DEVICE}")
    with closing(PacketSocket(a, DEVICE)) as near, closing(PacketSocket(b, DEVICE)) as far:
        for size in 3000, 20_000, 65_000:
            inner, delivered = Inner(os.urandom(size)), []
            with all_in_the_kernel(a, b):
                near.send(inner.unfinished(), inner.offload(1448))
                while sum(map(len, delivered)) < size:
                    frame = far.receive(PATIENCE).frame
                    if frame[:12] == inner.finished()[:12]:
                        delivered.append(frame[inner.l4_offset + 20 :])
            assert b"".join(delivered) == inner.payload


@pytest.mark.parametrize("size", [1200, 1472])
def test_a_udp_sender_behind_a_slow_link_is_slowed_not_dropped(lab, size):
    lab.set_profile("wire")
    connect(lab)
    a, b = lab.hosts
    datagrams = [os.urandom(size) for _ in range(1500)]
    # The queue holds a fifth of the flood, and more than the socket may have outstanding.
    a.run(
        "tc",
        "qdisc",
        "add",
        "dev",
        a.underlay,
        "root",
        "tbf",
        *["rate", "50mbit", "burst", "16k", "limit", "400k"],
    )
    try:
        with a.socket(type=socket.SOCK_DGRAM) as near, b.socket(type=socket.SOCK_DGRAM) as far:
            far.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 24)
            far.settimeout(5)
            far.bind((FAR[0], 0))
            for datagram in datagrams:
                near.sendto(datagram, far.getsockname())
            assert sorted(far.recv(65536) for _ in datagrams) == sorted(datagrams)
    finally:
        a.run("tc", "qdisc", "del", "dev", a.underlay, "root")


def test_tshark_reads_the_key_and_finds_the_checksums_good(lab):
    lab.set_profile("tx-off")
    connect(lab)
    a, b = lab.hosts
    with Capture(b, b.underlay, "tcp") as capture:
        ping(a, FAR[0], 8000)
        exchange_tcp(a, b, FAR[0], 100_000)
    keys = {int(key, 16) for (key,) in capture.fields("stt.context_id", where="stt.context_id")}
    assert keys == {KEY}
    as_tcp = ["--disable-heuristic", "stt_ip", "-o", "ip.try_heuristic_first:FALSE"]
    verdicts = capture.fields("tcp.checksum.status", "ip.checksum.status", options=as_tcp)
    assert len(verdicts) > 100
    assert set(verdicts) == {("1", "1")}


def test_it_shows_both_directions_in_a_capture_and_in_its_statistics(lab):
    connect(lab)
    a, _ = lab.hosts
    with Capture(a, DEVICE, "icmp") as capture:
        ping(a, FAR[0], 1000)
    assert {frame[34] for frame in capture.frames()} == {8, 0}
    statistics = a.ip_json(f"link show {DEVICE}")[0]
    assert min(statistics["stats64"][way]["bytes"] for way in ("rx", "tx")) > 1000
    assert statistics["qdisc"] == "noqueue"


@pytest.mark.parametrize("profile", ["tso", "tx-off"])
def test_it_joins_a_linux_bridge(make_lab, profile):
    lab = make_lab(profile=profile)
    lab.each(lambda host: host.daemon.start())
    add_devices(lab)
    tenants = []
    for host, addresses in zip(lab.hosts, (NEAR, FAR), strict=True):
        tenants.append(host.add_tenant("vm0", f"{addresses[0]}/24", f"{addresses[1]}/64", bridge=None))
        host.ip("link add br0 up type bridge", *(f"link set {port} master br0" for port in ("vm0", DEVICE)))
        # The kernel must cut and sum what the engine delivered, as a NIC without offloads would need.
        host.set_offloads("vm0", {"tx": False})
    ping(tenants[0], FAR[0])
    with all_in_the_kernel(*lab.hosts):
        exchange(*tenants)


@pytest.mark.parametrize("profile", ["tso", "split", "tx-off"])
@pytest.mark.parametrize("outer", ["address", "address6"])
def test_it_moves_to_a_tenants_namespace_and_back(lab, outer, profile):
    lab.set_profile(profile)
    add_devices(lab, remotes(lab, outer))
    a, b = lab.hosts
    tenant = lab.add_namespace(f"{outer}-{profile}")
    b.ip(f"link set {DEVICE} netns {tenant.netns}")
    give_addresses(a, DEVICE, NEAR)
    give_addresses(tenant, DEVICE, FAR)
    wait_until(lambda: report(b)["ports"][0]["attached"], "the moved device")
    with all_in_the_kernel(a, b):
        exchange(a, tenant)

    # Skipping the device's queue must not make it take frames for another address.
    a.ip(f"neighbour replace {FAR[0]} dev {DEVICE} lladdr 02:00:00:00:00:99")
    assert not can_ping(a, FAR[0], timeout=0.3)
    a.ip(f"neighbour delete {FAR[0]} dev {DEVICE}")

    tenant.ip(f"link set {DEVICE} netns {b.netns}")
    give_addresses(b, DEVICE, FAR)
    ping(a, FAR[0])


def test_devices_that_share_a_peer_are_told_apart_by_key(lab):
    a, b = lab.hosts
    # The keys agree in their low 32 bits, and both networks use the same addresses.
    networks = {}
    for name, key in ("red", 7), ("blue", 7 + (1 << 63)):
        for host, peer, addresses in (a, b, NEAR), (b, a, FAR):
            link(host, "add", name, "remote", peer.address, "key", key)
            tenant = networks[name, host] = lab.add_namespace(f"{name}-{host.name}")
            host.ip(f"link set {name} netns {tenant.netns}")
            give_addresses(tenant, name, addresses)
    for name, other in ("red", "blue"), ("blue", "red"):
        with Capture(networks[other, b], other, "ip") as overheard:
            exchange_tcp(networks[name, a], networks[name, b], FAR[0])
        assert overheard.frames() == []


def test_a_device_deleted_with_ip_takes_its_port_along(lab):
    connect(lab)
    a, _ = lab.hosts
    a.ip(f"link delete {DEVICE}")
    wait_until(lambda: report(a)["ports"] == [], "the port to go")
    link(a, "add", DEVICE, "remote", lab.hosts[1].address, "key", KEY)
    give_addresses(a, DEVICE, NEAR)
    lab.hosts[1].ip(f"neighbour flush dev {DEVICE}")
    ping(a, FAR[0])


@pytest.mark.parametrize("bypass", [False, True])
def test_two_endpoints_on_one_host(lab, bypass):
    a, _ = lab.hosts
    ends = a.address, "192.0.2.101"
    a.ip(f"address replace {ends[1]}/24 dev {a.underlay}")
    tenants = {}
    for name, (local, remote), key, addresses in (
        ("near", ends, 5, NEAR),
        ("far", ends[::-1], 5, FAR),
        ("other", ends[::-1], 6, FAR),
    ):
        link(
            a, "add", name, "remote", remote, "local", local, "key", key, "local_bypass", str(bypass).lower()
        )
        tenant = tenants[name] = lab.add_namespace(f"{name}-{bypass}")
        a.ip(f"link set {name} netns {tenant.netns}")
        give_addresses(tenant, name, addresses)
    before = totals(a)
    with Capture(a, "lo", "tcp port 7471") as encapsulated, Capture(tenants["other"], "other", "ip") as other:
        exchange(tenants["near"], tenants["far"])
    assert other.frames() == []
    assert bool(encapsulated.frames()) is not bypass
    assert bool((totals(a) - before)["bypassed_frames"]) is bypass


@pytest.mark.parametrize("profile", ["split", "tx-off"])
def test_an_mss_too_large_for_the_receiving_port_is_lowered(lab, profile):
    lab.set_profile(profile)
    connect(lab)
    a, b = lab.hosts
    b.ip(f"link set {DEVICE} mtu 1400", f"route replace 198.51.100.0/24 dev {DEVICE} advmss 1460")
    # Without TSO on the hidden end, the kernel cuts what the engine delivers.
    b.set_offloads(b.ip_json(f"link show {DEVICE}")[0]["link"], {"tso": False})
    report(b)
    mss = 1448
    data = os.urandom(4 * mss)
    with a.socket() as near, b.socket() as listener, Capture(b, DEVICE, "tcp", "in") as delivered:
        listener.bind((FAR[0], 0))
        listener.listen()
        near.connect(listener.getsockname())
        assert near.getsockopt(socket.SOL_TCP, socket.TCP_MAXSEG) == mss
        with listener.accept()[0] as far:
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 5, 0))
            near.sendall(data)
            assert far.recv(len(data), socket.MSG_WAITALL) == data
    assert max(map(len, delivered.frames())) == 14 + 1400
