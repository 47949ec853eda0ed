"""The daemon and the devices that carry STT."""

import signal
from unittest import mock

import pytest

from ovs_stt.lab import STT_COMMAND
from tests.doctor.helpers import apply_fix, doctor, only, problems
from tests.support import Capture, can_ping, emulated_nics, exchange_tcp, ping
from tests.support.commands import refusal, start_tunnel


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
    assert "error:   No daemon is running" in result.stdout
    assert "    fix: systemctl start ovs-stt" in result.stdout
    assert list(doctor(host)) == ["gain_none", "no_daemon"]


def test_a_daemon_whose_files_were_removed(tunnel):
    a, _ = tunnel
    (a.rundir / "stt.sock").unlink()
    assert "were removed" in only("daemon_fault", a)["message"]
    (a.rundir / "ovs-stt.pid").unlink()
    assert f"(pid {a.daemon.pid})" in only("daemon_fault", a)["message"]
    a.daemon.restart()


def test_a_daemon_that_hangs(tunnel):
    a, _ = tunnel
    a.daemon.process.send_signal(signal.SIGSTOP)
    try:
        with mock.patch("ovs_stt.daemon.client._REPLY_SECONDS", 0.2):
            assert "does not answer" in only("daemon_fault", a)["message"]
    finally:
        a.daemon.process.send_signal(signal.SIGCONT)


def test_a_daemon_in_another_namespace(shared_tunnel):
    a, b = shared_tunnel
    result = b.run(*STT_COMMAND, "doctor", env={"OVS_RUNDIR": str(a.rundir)}, check=False)
    assert f"nsenter --net -t {a.daemon.pid}" in refusal(result)


def test_offloads_off(tunnel):
    a, _ = tunnel
    a.set_offloads("eth0", {"tx": False, "tso": False})
    apply_fix(a, only("offloads_off", a))


def test_an_underlay_with_a_small_tso_limit(tunnel):
    a, _ = tunnel
    a.ip("link set eth0 gso_max_size 62780")
    finding = only("small_tso", a)
    a.ip("link set eth0 gso_max_size 65536")
    assert (finding["level"], finding["fix"].split()[5]) == ("note", "62688")


@pytest.mark.guest
@pytest.mark.optin
def test_lro_that_forces_copies(make_lab):
    """QEMU has neither of the drivers in question, so vmxnet3 stands in for them."""
    a, b = start_tunnel(make_lab(nics=emulated_nics("vmxnet3")))
    a.set_offloads("eth0", {"lro": True})
    assert problems(a) == {}
    with mock.patch("ovs_stt.doctor.underlay.COPIED_LRO_DRIVERS", ["vmxnet3"]):
        apply_fix(a, only("slow_lro", a))
        assert problems(a) == {}
    exchange_tcp(a, b, "198.51.100.2", 100_000)


def test_an_underlay_that_cannot_do_tso(tunnel):
    a, _ = tunnel
    # A tap device has only the offloads that its reader asks for.
    a.ip("tuntap add tap0 mode tap")
    a.add_addresses("tap0", "203.0.113.1/24")
    finding = doctor(a, "203.0.113.2")["no_tso"]
    a.ip("link delete tap0")
    assert finding["message"].startswith("tap0 ")
    assert (finding["level"], finding["fix"]) == ("note", None)


@pytest.mark.guest
@pytest.mark.optin
@pytest.mark.parametrize("preference", [100, 1])
def test_another_programs_filter_ahead_of_ours(tunnel, preference):
    """In Debian 12's guest, since its kernel has no tcx."""
    a, _ = tunnel
    pass_all = f"protocol ip pref {preference} u32 match u32 0 0 classid 1:1"
    a.run("tc", "filter", "add", "dev", "eth0", "ingress", *pass_all.split())
    assert not can_ping(a, "198.51.100.2")
    apply_fix(a, doctor(a)["foreign_filter"])
    ping(a, "198.51.100.2")


def test_the_way_to_a_peer_is_not_among_the_underlays(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.connect(a, "eth1", b, "eth1")
    a.daemon.start("--underlay", "eth1")
    findings = doctor(a, b.address)
    assert "--underlay eth0" in findings["not_listening"]["fix"]
    assert "leaves by eth0" in findings["not_underlay"]["message"]


def test_a_filter_cannot_hide_stt_from_tcx(tunnel):
    a, _ = tunnel
    a.run("tc", "qdisc", "add", "dev", "eth0", "clsact")
    try:
        pass_all = "protocol ip pref 1 u32 match u32 0 0 classid 1:1"
        a.run("tc", "filter", "add", "dev", "eth0", "ingress", *pass_all.split())
        ping(a, "198.51.100.2")
        assert doctor(a) == {}
    finally:
        a.run("tc", "qdisc", "del", "dev", "eth0", "clsact")
