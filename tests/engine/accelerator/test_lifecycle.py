"""Starting, stopping and killing the daemon, and what it leaves on the host."""

import json

import pytest

from ovs_stt.lab import STT_COMMAND
from tests.engine.accelerator.neighbours import NEXT, PASS, dropping_filter, tcx_program
from tests.support import exchange_tcp, report, wait_until
from tests.support.commands import add_tunnel as add_link
from tests.support.commands import refusal
from tests.support.overlay import (
    SIZE,
    UNDERLAY,
    BulkFlow,
    accelerate,
    accelerator,
    add_tunnel,
    count,
    exchange_as_stt,
    programs_on,
    states,
)
from tests.support.steady_ping import SteadyPing

PEER = "10.0.0.2"
WITHOUT_SYS_ADMIN = ("setpriv", "--bounding-set=-all,+bpf,+perfmon,+net_admin,+net_raw,+dac_override")


def traces(host):
    """All that the daemon could have changed. A qdisc may stay only where the kernel has no tcx."""
    links = [
        (link["ifname"], link.get("altnames"), programs_on(host, link["ifname"]))
        for link in host.ip_json("link show")
    ]
    settings = host.run("cat", "/proc/sys/net/ipv4/conf/lo/forwarding").stdout
    return (
        links,
        settings,
        host.run("ss", "-Hltn").stdout,
        sorted(path.name for path in host.rundir.iterdir()),
    )


def await_stt(flow, host):
    def has_risen(before):
        flow.await_progress()
        return count(host, "tx_bytes") - before > 500_000

    wait_until(lambda: has_risen(count(host, "tx_bytes")), "the flow to go as STT")


@pytest.fixture(params=["here", pytest.param("guest", marks=[pytest.mark.guest, pytest.mark.optin])])
def plain_lab(request, make_lab):
    lab = make_lab()
    add_tunnel(lab)
    return lab


def test_no_segment_or_ping_is_lost_when_either_end_starts_stops_or_dies(plain_lab, request):
    a, b = plain_lab.hosts
    if "guest" in request.node.name:
        # Before Linux 6.6, a device's first qdisc may cost a few.
        for host in a, b:
            host.run("tc", "-batch", "-", input="qdisc add dev eth0 clsact\nqdisc add dev tun0 clsact\n")
    before = [traces(host) for host in (a, b)]
    with SteadyPing(a, PEER) as pings, BulkFlow(a, b, PEER) as flow:
        plain_lab.each(lambda host: host.daemon.start("--accelerate", UNDERLAY))
        await_stt(flow, a)
        b.daemon.kill()
        b.daemon.restart()
        await_stt(flow, a)
        assert b.daemon.stop() == 0
        assert states(a) <= {"peer_off", "no_answer"}
        b.daemon.restart()
        await_stt(flow, a)
        a.daemon.kill()
        flow.await_progress()
        b.daemon.kill()
        removed = plain_lab.each(lambda host: host.stt("cleanup").stdout)
    assert (flow.lost, pings.lost) == (0, 0)
    assert all("the accelerator's programs on eth0" in each for each in removed)
    assert [traces(host) for host in (a, b)] == before


def test_a_stopped_daemon_leaves_nothing_and_needs_no_sys_admin(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    add_tunnel(lab)
    before, qdiscs = traces(a), a.run("tc", "qdisc").stdout
    accelerate(b)

    def start():
        daemon = a.spawn(*WITHOUT_SYS_ADMIN, *STT_COMMAND, "run", "--accelerate", UNDERLAY)
        daemon.wait_for(lambda: "is ready" in daemon.output(), "the start")
        return daemon

    with tcx_program(a, "neighbour", "ingress", NEXT):
        start().kill()
        assert [programs_on(a, device) for device in ("eth0", "tun0")] == [2, 0]
        daemon = start()
        exchange_as_stt(a, b, PEER)
        assert daemon.stop() == 0
        assert programs_on(a, "eth0") == 1
    assert (traces(a), a.run("tc", "qdisc").stdout) == (before, qdiscs)


def test_ports_start_on_demand_and_share_the_tcp_port(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    add_tunnel(lab)
    lab.each(lambda host: host.daemon.start("--accelerate", UNDERLAY))
    assert not report(a)["serves_ports"]
    add_link(a, b)
    exchange_tcp(a, b, "198.51.100.2", SIZE)
    exchange_as_stt(a, b, PEER)
    assert not any(report(b)["drops"].values())


def test_a_switch_that_connects_gets_the_relay(make_lab):
    host = make_lab().hosts[0]
    host.switch.database.start()
    host.daemon.start("--accelerate", UNDERLAY)
    host.switch.start()
    host.switch.add_bridge("br0")
    host.switch.add_stt_port("br0", "stt0", remote_ip="192.0.2.2", key=1)
    assert [port["name"] for port in report(host)["ports"]] == ["stt0"]


def test_with_no_relay_there_are_no_ports_and_no_second_daemon(shared_lab, tmp_path):
    a, _ = shared_lab.hosts
    assert "without --no-relay" in refusal(a.stt("link", "add", "stt1", "external", check=False))
    second = a.run(
        *STT_COMMAND,
        "run",
        "--accelerate",
        UNDERLAY,
        "--no-relay",
        env={"OVS_RUNDIR": str(tmp_path)},
        check=False,
    )
    assert "already running in this network namespace" in refusal(second)


def test_the_setting_is_read_from_a_database_that_never_met_the_relay(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    add_tunnel(lab)
    accelerate(b)
    a.daemon.start("--no-relay")
    a.switch.database.start()

    def set_to(value):
        a.switch.vsctl("--no-wait", "set", "open_vswitch", ".", f'other_config:stt-accelerate="{value}"')
        wait_until(lambda: (accelerator(a) or {}).get("setting") == value)

    assert accelerator(a) is None
    set_to(UNDERLAY)
    exchange_as_stt(a, b, PEER)
    set_to("192.0.2.1/24")
    assert "host bits" in accelerator(a)["error"]
    wait_until(lambda: programs_on(a, "eth0") == 0)
    assert (accelerator(a)["networks"], states(b) <= {"peer_off", "no_answer", "idle"}) == ([], True)


def doctor(host):
    findings = json.loads(host.stt("doctor", "--json", "--watch=0", check=False).stdout)["findings"]
    return {finding["id"]: finding for finding in findings}


def test_beside_a_program_that_deletes_filters_and_ends_the_chain(lab):
    """As Cilium does."""
    a, b = lab.hosts
    with tcx_program(a, "cil_from_netdev", "ingress", PASS), tcx_program(a, "cil_to_netdev", "egress", PASS):
        a.run("tc", "qdisc", "add", "dev", "eth0", "clsact")
        a.run("tc", "filter", "delete", "dev", "eth0", "egress")
        wait_until(lambda: len(accelerator(a)["neighbours"]) == 2)
        exchange_as_stt(b, a, "10.0.0.1", hosts=[b])
        assert count(a, "tx_packets") == 0
        finding = doctor(a)["accelerator_neighbour"]
        assert (finding["level"], "cil_to_netdev at egress" in finding["message"]) == ("warning", True)


def test_a_program_that_puts_itself_first_sees_the_tunnels_packets_again(shared_lab):
    a, b = shared_lab.hosts
    with tcx_program(b, "usurper", "ingress", PASS, first=True):
        wait_until(lambda: accelerator(b)["neighbours"])
        exchange_as_stt(a, b, PEER)


def test_beside_a_program_that_deletes_the_qdisc(plain_lab):
    """As Calico does. Where there is no tcx, ours go with it."""
    a, b = plain_lab.hosts
    plain_lab.each(accelerate)
    with dropping_filter(a, "egress", "tcp port 9"):
        exchange_as_stt(a, b, PEER)
        assert "a bpf filter at egress" in doctor(a)["accelerator_neighbour"]["message"]
        a.run("tc", "qdisc", "delete", "dev", "eth0", "clsact")
    exchange_as_stt(a, b, PEER)
    assert "had to put its programs back on eth0" in doctor(a)["accelerator_neighbour"]["message"]


@pytest.mark.parametrize(
    ("profile", "forecast"), [("tso", "gain_large"), ("wire", "gain_none"), ("modern", "gain_none")]
)
def test_the_doctor_says_what_to_expect_with_no_daemon(make_lab, profile, forecast):
    lab = make_lab(profile=profile)
    add_tunnel(lab)
    findings = doctor(lab.hosts[0])
    assert set(findings) == {"no_daemon", forecast}
    assert "For tun0 over eth0" in findings[forecast]["message"]
