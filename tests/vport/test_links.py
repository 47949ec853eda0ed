"""OVS ports over every kind of link, with and without userspace TSO, and over a NIC that does the TSO."""

import os

import pytest

from ovs_stt.lab import PROFILES
from ovs_stt.lab.process import run_command
from tests.support import Capture, emulated_nics, exchange_all, exchange_tcp, ping, report, send_large_frames
from tests.support.network import WIDE_KEY, Network, join, port_commands, set_flows, stt_frames


@pytest.fixture(scope="module", params=[False, True], ids=["plain", "userspace-tso"])
def pair(make_module_lab, request):
    """Red over a fixed port, blue over a flow port."""
    network = Network(make_module_lab(), "netdev", tso=request.param)
    for host, peer in (network.hosts, network.hosts[::-1]):
        host.switch.vsctl(
            *port_commands("stt0", remote_ip=peer.address, key=WIDE_KEY),
            *port_commands("stt1", remote_ip=peer.address, key="flow"),
        )
        # OVS 3.5.0 forgets offloads unless some flow looks at more than the port.
        no_multicast_source = "priority=65535,dl_src=01:00:00:00:00:00/01:00:00:00:00:00,actions=drop"
        set_flows(host, *join("red"), *join("blue", "stt1"), no_multicast_source)
        # OVS 3.1 drops offloaded packets at every tunnel port of its own, and so at a backing port.
        host.blue.set_offloads("eth0", {"tx": False})
    return network


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("tenant", ["red", "blue"], ids=["fixed", "flow"])
def test_received_bytes_equal_sent_bytes(pair, profile, tenant):
    pair.lab.set_profile(profile)
    one, other = (getattr(host, tenant) for host in pair.hosts)
    exchange_all(one, one.addresses, other, other.addresses, 500_001)


def test_tshark_reads_the_key_and_finds_the_checksums_good(pair):
    a, b = pair.hosts
    pair.lab.set_profile("tx-off")
    with Capture(b, "eth0", "tcp port 7471", direction="in") as capture:
        ping(a.red, b.red.address, 8000)
        exchange_tcp(a.red, b.red, b.red.address, 50_000)
    # The STT dissector misjudges the checksum, which is TCP's in every respect.
    as_tcp = ["--disable-heuristic", "stt_ip", "-o", "ip.try_heuristic_first:FALSE"]
    assert set(capture.fields("tcp.checksum.status", options=as_tcp)) == {("1",)}
    keys = {int(key, 16) for (key,) in capture.fields("stt.context_id", where="stt.context_id")}
    assert keys - {0} == {WIDE_KEY}


def test_only_userspace_tso_gives_large_frames(pair):
    a, b = pair.hosts
    pair.lab.set_profile("tso")
    send_large_frames(a.red)
    with Capture(a, "eth0", direction="out") as capture:
        exchange_tcp(a.red, b.red, b.red.address, 500_000)
    assert (max(sent.segment.frame_length for sent in stt_frames(capture)) > 2000) == a.switch.tso


@pytest.mark.optin
@pytest.mark.guest("13", "testing")
@pytest.mark.parametrize("version", [4, 6])
def test_a_newer_switch_cuts_tso_frames_for_a_flow_port(make_lab, version):
    network = Network(make_lab(), "netdev", tso=True)
    a, b = network.hosts
    for host, peer in ((a, b), (b, a)):
        host.switch.add_stt_port(remote_ip=peer.address if version == 4 else peer.address6, key="flow")
        set_flows(host, *join("red"))
    exchange_all(a.red, a.red.addresses, b.red, b.red.addresses, 500_001)
    assert [report(host)["drops"]["bad_offload"] for host in (a, b)] == [0, 0]


@pytest.mark.guest
@pytest.mark.parametrize("shared_network", ["system"], indirect=True)
def test_an_e1000_does_the_tso_behind_the_kernel_datapath(network):
    a, b, _ = network.hosts
    ends = list(zip((a, b), emulated_nics("e1000"), strict=True))
    try:
        for host, nic in ends:
            run_command(["ip", "link", "set", nic, "netns", host.netns, "name", "nic"])
            host.add_addresses("nic", f"203.0.113.{host.number}/24")
            peer = f"203.0.113.{3 - host.number}"
            host.switch.vsctl(
                *port_commands("stt0", remote_ip=peer, key=WIDE_KEY),
                *port_commands("stt1", remote_ip=peer, key="flow"),
            )
            set_flows(host, *join("red"), *join("blue", "stt1"))
        for one, other in ((a.red, b.red), (a.blue, b.blue)):
            send_large_frames(one)
            ping(one, other.address)
            slow = [report(host)["counters"]["slow_path_segments"] for host in (a, b)]
            with Capture(a, "nic", direction="out") as capture:
                exchange_all(one, [one.address], other, [other.address])
            assert max(map(len, capture.frames())) > 3 * 1514
            assert [report(host)["counters"]["slow_path_segments"] for host in (a, b)] == slow
    finally:
        for host, nic in ends:
            host.ip("link set nic down", f"link set nic netns {os.getpid()} name {nic}")
