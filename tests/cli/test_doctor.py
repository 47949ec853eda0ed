"""Each finding is caused, found, and where its fix can be run as it stands, fixed."""

import contextlib
import io
import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest

from ovs_stt.cli.client import call
from ovs_stt.cli.main import main
from ovs_stt.lab import STT_COMMAND
from tests.cli.helpers import USER_PATH, add_tunnel, refusal, start_tunnel
from tests.support import IN_GUEST, Capture, can_ping, exchange_tcp, ping, wait_until


def doctor(host, *peer):
    """The findings by their ids. It runs in this process, which saves importing pyroute2 each time."""
    output = io.StringIO()
    with host.entered(), mock.patch.dict(os.environ, host.environment), contextlib.redirect_stdout(output):
        status = main(["doctor", *peer, "--json"])
    report = json.loads(output.getvalue())
    problems = [finding for finding in report["findings"] if finding["level"] != "note"]
    assert (status, report["healthy"]) == ((1, False) if problems else (0, True))
    assert all(finding["fix"] for finding in problems)
    return {finding["id"]: finding for finding in report["findings"]}


def only(name, host, *peer):
    findings = doctor(host, *peer)
    assert list(findings) == [name], findings
    return findings[name]


def apply_fix(host, finding, **placeholders):
    command = finding["fix"]
    for placeholder, value in placeholders.items():
        command = command.replace(placeholder, value)
    host.run("sh", "-c", command, env={"PATH": USER_PATH})


@pytest.fixture(scope="module")
def shared_tunnel(make_module_lab):
    return start_tunnel(make_module_lab())


@pytest.fixture
def tunnel(shared_tunnel):
    """For tests that mend what they break."""
    yield shared_tunnel
    assert doctor(shared_tunnel[0]) == {}


def test_a_healthy_host_is_clean_and_no_probe_reaches_a_tenant(shared_tunnel):
    a, b = shared_tunnel
    drops = [host.daemon.show()["drops"] for host in (a, b)]
    with Capture(b, "stt1", "not arp") as capture:
        report = a.stt("doctor", b.address).stdout
    assert capture.frames() == []
    assert [host.daemon.show()["drops"] for host in (a, b)] == drops
    assert "ok:      Peer 192.0.2.2 answers on STT port 7471, through eth0.\n" in report
    assert report.endswith("\nNo problems found.\n")


def test_no_daemon(make_lab):
    host = make_lab().hosts[0]
    result = host.stt("doctor", check=False)
    assert result.returncode == 1
    assert result.stdout.startswith("error:   No daemon is running")
    assert "    fix: systemctl start ovs-stt" in result.stdout
    only("no_daemon", host)


def test_a_daemon_whose_files_were_removed(tunnel):
    a, _ = tunnel
    (a.rundir / "stt.sock").unlink()
    assert "were removed" in only("daemon_fault", a)["message"]
    (a.rundir / "ovs-stt.pid").unlink()
    assert f"(pid {a.daemon.pid})" in only("daemon_fault", a)["message"]
    a.daemon.restart()


def test_a_daemon_in_another_namespace(shared_tunnel):
    a, b = shared_tunnel
    result = b.run(*STT_COMMAND, "doctor", env={"OVS_RUNDIR": str(a.rundir)}, check=False)
    assert f"nsenter --net -t {a.daemon.pid}" in refusal(result)


def test_offloads_off(tunnel):
    a, _ = tunnel
    a.set_offloads("eth0", {"tx": False, "tso": False})
    apply_fix(a, only("offloads_off", a))


def test_an_underlay_that_cannot_do_tso(tunnel):
    a, _ = tunnel
    # A tap device has only the offloads that its reader asks for.
    a.ip("tuntap add tap0 mode tap")
    a.add_addresses("tap0", "203.0.113.1/24")
    finding = doctor(a, "203.0.113.2")["no_tso"]
    a.ip("link delete tap0")
    assert finding["message"].startswith("tap0 ")
    assert (finding["level"], finding["fix"]) == ("note", None)


def test_more_peers_than_are_probed(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    peers = [f"192.0.2.{number}" for number in range(100, 117)]
    b.add_addresses("eth0", *(f"{peer}/24" for peer in peers))
    # Or its device would announce itself from an address that no port names.
    b.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    call(b.rundir, "stt/link-add", "stt1", "remote", a.address, "key", "1")
    for number, peer in enumerate(peers):
        call(a.rundir, "stt/link-add", f"stt{number}", "remote", peer, "key", "1")
    finding = only("not_probed", a)
    assert "16 of 17 peers" in finding["message"]
    apply_fix(a, finding, PEER=peers[-1])


def test_a_probe_that_the_hosts_own_firewall_refuses(tunnel):
    a, _ = tunnel
    chain = "chain output { type filter hook output priority 0; tcp dport 7471 drop; }"
    a.run("nft", "-f", "-", input=f"table inet filter {{ {chain}; }}\n")
    ping(a, "198.51.100.2")
    apply_fix(a, only("not_probed", a))


def test_no_route(tunnel):
    a, b = tunnel
    finding = only("no_route", a, "203.0.113.9")
    apply_fix(a, finding, GATEWAY=b.address)
    only("peer_unreachable", a, "203.0.113.9")


def test_a_port_that_is_down(tunnel):
    a, _ = tunnel
    a.ip("link set stt1 down")
    apply_fix(a, only("port_down", a))


def test_no_carrier(tunnel):
    a, b = tunnel
    b.ip("link set eth0 down")
    wait_until(lambda: not a.daemon.show()["ports"][0]["path"]["carrier_up"], "the carrier to go")
    only("no_carrier", a)
    b.add_addresses("eth0", f"{b.address6}/64")
    ping(a, "198.51.100.2")


def test_a_peer_without_a_port(tunnel):
    a, b = tunnel
    a.stt("link", "add", "lonely", "remote", b.address, "key", "5", "dstport", "7500")
    apply_fix(b, only("peer_not_listening", a), NAME="lonely", KEY="5")


def test_ipsec_policy(tunnel):
    a, b = tunnel
    a.ip(f"xfrm policy add dst {b.address} dir out priority 10 tmpl proto esp mode transport")
    apply_fix(a, wait_until(lambda: doctor(a).get("ipsec_policy"), "the finding"))
    ping(a, "198.51.100.2")
    a.ip("xfrm policy flush")


@pytest.mark.parametrize("preference", [100, 1])
def test_another_programs_filter_ahead_of_ours(tunnel, preference):
    a, _ = tunnel
    pass_all = f"protocol ip pref {preference} u32 match u32 0 0 classid 1:1"
    a.run("tc", "filter", "add", "dev", "eth0", "ingress", *pass_all.split())
    assert not can_ping(a, "198.51.100.2")
    apply_fix(a, doctor(a)["foreign_filter"])
    ping(a, "198.51.100.2")


def test_mtu_mismatch_from_both_ends(tunnel):
    a, b = tunnel
    # IPv6 probes are answered only while a port names the sender.
    for host, peer in ((a, b), (b, a)):
        host.stt("link", "add", "stt6", "remote", peer.address6, "key", "6")
    b.ip("link set eth0 mtu 1400")
    for address in (a.address, a.address6):
        assert f"on the way from {address}:" in only("path_mtu", b, address)["message"]
    finding = only("path_mtu", a, b.address)
    assert "packets of 1400 bytes pass, but those of 1500 vanish" in finding["message"]
    apply_fix(a, finding)
    exchange_tcp(a, b, "198.51.100.2", 100_000)


@pytest.mark.parametrize("corrected_on", ["receiver", "sender"])
def test_a_key_that_matches_no_port(make_lab, corrected_on):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    for host, peer in ((a, b), (b, a)):
        host.stt("link", "add", "stt1", "remote", peer.address, "key", 2**40 + host.number)
    b.sysctl({"net.ipv6.conf.stt1.disable_ipv6": 1})
    b.add_addresses("stt1", "198.51.100.2/24")
    assert not can_ping(b, "198.51.100.1")
    finding = only("unknown_key", a)
    assert "(0x10000000002) from 192.0.2.2" in finding["message"]
    assert "stt1 expects 0x10000000001" in finding["message"]
    if corrected_on == "receiver":
        apply_fix(a, finding)
    else:
        b.stt("link", "del", "stt1")
        assert "unknown_key" in doctor(a)
        b.stt("link", "add", "stt1", "remote", a.address, "key", 2**40 + a.number)
        b.add_addresses("stt1", "198.51.100.2/24")
    a.add_addresses("stt1", "198.51.100.1/24")
    ping(b, "198.51.100.1")
    assert doctor(a) == {}


def test_allow_list(make_lab):
    a, b = start_tunnel(make_lab())
    a.stt("link", "add", "flow0", "external")
    assert "flow0" in only("no_allow_list", a)["message"]
    a.daemon.stop()
    a.daemon.start("--allow", "203.0.113.0/24")
    fix = only("peer_not_allowed", a)["fix"]
    assert only("peer_silent", b)["level"] == "note"
    a.daemon.stop()
    a.daemon.start(*fix.split()[2:])
    assert doctor(a) == doctor(b) == {}


def test_the_way_to_a_peer_is_not_among_the_underlays(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.connect(a, "eth1", b, "eth1")
    a.daemon.start("--underlay", "eth1")
    assert "--underlay eth0" in doctor(a, b.address)["not_listening"]["fix"]


def test_wrong_device(make_lab):
    lab = make_lab()
    a, b = start_tunnel(lab)
    lab.connect(a, "eth1", b, "eth1")
    a.add_addresses("eth1", "203.0.113.1/24")
    b.add_addresses("eth1", "203.0.113.2/24")
    b.ip(f"route add {a.address} via 203.0.113.1 src {b.address}")
    sender = b.spawn("ping", "-i", "0.01", "-w", "60", "198.51.100.1")
    wait_until(lambda: a.daemon.show()["drops"]["wrong_device"], "drops")
    assert doctor(a)["wrong_device"]["level"] == "error"
    sender.stop()
    a.daemon.stop()
    a.daemon.start("--underlay", "eth0,eth1")
    assert doctor(a)["wrong_device"]["level"] == "note"


@pytest.mark.parametrize("family", [4, 6])
def test_a_stateful_firewall(make_lab, family):
    lab = make_lab()
    a, b = lab.hosts
    firewall = lab.add_namespace("firewall")
    a.ip("link delete eth0")
    near, far, prefix = (
        ("192.0.2.", "203.0.113.", 24) if family == 4 else ("2001:db8:a::", "2001:db8:b::", 64)
    )
    for host, network in ((a, near), (b, far)):
        lab.connect(host, "eth0", firewall, f"to-{host.name}")
        host.add_addresses("eth0", f"{network}1/{prefix}")
        firewall.add_addresses(f"to-{host.name}", f"{network}9/{prefix}")
        host.ip(f"route add default via {network}9")
    firewall.sysctl({"net.ipv4.ip_forward": 1, "net.ipv6.conf.all.forwarding": 1})
    iptables = "iptables" if family == 4 else "ip6tables"
    firewall.run(iptables, "-A", "FORWARD", "-m", "conntrack", "--ctstate", "INVALID", "-j", "DROP")
    firewall.sysctl({"net.netfilter.nf_conntrack_tcp_loose": 0})
    lab.each(lambda host: host.daemon.start())
    add_tunnel(a, b, addresses=(f"{near}1", f"{far}1"))
    ping(a, f"{far}1")
    assert not can_ping(a, "198.51.100.2")

    apply_fix(firewall, only("stateful_firewall", a, f"{far}1"))
    ping(a, "198.51.100.2")
    assert doctor(a, f"{far}1") == {}

    # A smaller MTU is no problem where the path says so.
    firewall.ip("link set to-b mtu 1400")
    b.ip("link set eth0 mtu 1400")
    assert doctor(a, f"{far}1") == {}


def test_the_peers_own_firewall_is_not_blamed(tunnel):
    a, b = tunnel
    for host in (a, b):
        host.run("iptables", "-A", "INPUT", "-p", "tcp", "!", "--syn", "-j", "DROP")
    ping(a, "198.51.100.2")


def test_the_switch(make_lab):
    a, b = start_tunnel(make_lab())
    a.switch.start(relay=False)
    assert f"unix:{a.rundir}/stt.sock" in only("relay_bypassed", a)["fix"]

    a.switch.vswitchd.stop()
    a.switch.start()
    a.switch.add_bridge("br0")
    a.switch.add_stt_port("br0", "stt0", remote_ip=b.address, key=1)
    b.stt("link", "add", "stt0", "remote", a.address, "key", "1")
    assert only("userspace_tso_off", a)["level"] == "note"

    a.add_tenant("jumbo", mtu=9000)
    apply_fix(a, doctor(a)["port_mtu"])
    a.switch.vsctl("set", "interface", "stt0", "options:key=red")
    assert "bad stt 'key'" in doctor(a)["port_refused"]["message"]
    a.switch.vsctl("set", "interface", "stt0", "options:key=1")
    only("userspace_tso_off", a)

    a.switch.database.stop()
    wait_until(lambda: "switch_disconnected" in doctor(a), "the finding")
    a.switch.database.start()
    a.switch.vswitchd.stop()
    assert "switch_down" in doctor(a)


def test_a_bridge_that_depends_on_guard_flows_for_a_link_local_address(make_lab):
    a = make_lab().hosts[0]
    a.switch.start()
    a.switch.add_bridge("br0")
    a.add_tenant("red0")
    a.switch.add_stt_port("br0", "stt0")
    assert "carrier_exposed" not in doctor(a)
    a.ip("link set br0 up")
    apply_fix(a, wait_until(lambda: doctor(a).get("carrier_exposed"), "the finding"))
    assert "carrier_exposed" not in doctor(a)


@pytest.mark.guest
def test_small_socket_buffers(make_lab):
    """In the guest, because the setting belongs to the whole machine."""
    assert IN_GUEST
    a = make_lab().hosts[0]
    a.switch.start(tso=True)
    a.switch.add_bridge("br0")
    a.switch.add_stt_port("br0", "stt0", remote_ip=a.address, key=1)
    setting = Path("/proc/sys/net/core/rmem_default")
    usual = setting.read_text()
    try:
        setting.write_text("212992")
        advised = re.match(r"sysctl -w net.core.rmem_default=(\d+)", doctor(a)["small_buffers"]["fix"])[1]
        setting.write_text(advised)
        assert "small_buffers" not in doctor(a)
    finally:
        setting.write_text(usual)
