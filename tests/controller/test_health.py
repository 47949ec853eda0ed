"""Faults of tunnels and hosts, and the commands that show them."""

import json
import signal

from tests.controller.site import WITH_STATUS
from tests.support import wait_until


def tunnels_down(site):
    return {
        each["host"]: each["tunnels_down"]
        for each in site.controller.status()["switches"]
        if each["connected"]
    }


def command(site, *arguments):
    return site.hosts["a"].stt("controller", *arguments, check=False)


def test_blocked_stt_shows_in_the_log_the_status_and_the_metrics(site):
    site.wait_until_healthy()
    a, b, _ = site.lab.hosts
    rule = ("rule", "add", "to", a.address, "blackhole")
    b.run("ip", *rule, "ipproto", "tcp", "dport", "7471")
    site.controller.process.wait_for_output("host a: the tunnel to b is down")
    wait_until(lambda: tunnels_down(site) == {"a": ["b"], "b": ["a"], "c": []}, "both ends")
    assert site.metric("tunnel_down", host="a", peer="b") == site.metric("switch_tunnels_down", host="b") == 1
    status = command(site, "--status")
    assert status.returncode == 1
    assert status.stdout.splitlines()[1].split()[:8] == f"a {1:016x} in sync - 1 of 2".split()
    assert "host b: the tunnel to a is down" in status.stdout

    b.run("ip", "rule", "del", *rule[2:])
    site.wait_until_healthy()
    site.controller.process.wait_for_output("host a: no longer: the tunnel to b is down")
    assert command(site, "--status", site.controller.path).stdout.endswith("No problems.\n")


def test_a_dead_host_is_reported_though_its_connection_stays_open(site):
    vswitchd = site.hosts["c"].switch.vswitchd.process
    vswitchd.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: tunnels_down(site) == {"a": ["c"], "b": ["c"]}, "the report")
        assert site.metric("switch_connected", host="c") == 0
        site.controller.process.wait_for_output("host c: has stopped answering")
    finally:
        vswitchd.send_signal(signal.SIGCONT)
    site.wait_until_healthy()


def test_a_mistyped_address_and_a_missing_port_are_named(site):
    site.reload(
        WITH_STATUS.replace("192.0.2.3", "192.0.2.33, connects_from: 192.0.2.3").replace(
            "b/red0", "b/red0, b/rde1"
        )
    )
    assert site.problems("b", "port_missing") == ["the file lists rde1, which the bridge lacks"]
    (problem,) = wait_until(lambda: site.problems("c", "wrong_address"), "the report")
    assert "sends from 192.0.2.3, but the file gives its address as 192.0.2.33" in problem
    site.controller.process.wait_for_output(f"host c: {problem}")
    site.controller.process.wait_for_output("host b: the file lists rde1")


def test_two_hosts_with_each_others_address_are_named_though_every_probe_is_answered(site):
    swapped = WITH_STATUS.replace("2, address: 192.0.2.2", "2, address: 192.0.2.3, connects_from: 192.0.2.2")
    swapped = swapped.replace("3, address: 192.0.2.3", "3, address: 192.0.2.2, connects_from: 192.0.2.3")
    site.reload(swapped.replace(", c/red0", "").replace('"*/blue*"', "a/blue0, c/blue0"))
    wait_until(lambda: site.problems("b", "wrong_address") and site.problems("c", "wrong_address"), "both")
    assert tunnels_down(site) == {"a": [], "b": [], "c": []}


def test_the_preview_shows_what_the_reload_then_does(site, tmp_path):
    def members():
        switches = site.controller.status()["switches"]
        return {(each["host"], port["name"], port["network"]) for each in switches for port in each["ports"]}

    assert command(site, "--preview", site.controller.path).stdout == "A reload would change nothing.\n"
    draft, before = tmp_path / "draft.yaml", members()
    draft.write_text(
        WITH_STATUS.replace("100", "101").replace(", c/red0", "").replace('*"]', '*", "[bc]/?ed9", c/red0]')
    )
    lines = command(site, "--preview", draft).stdout.splitlines()
    assert lines[0] == "network red: key: 0x64 -> 0x65"
    assert lines[-2:] == ["port c/red0 leaves red", "port c/red0 joins blue"]
    assert members() == before
    site.reload(draft.read_text())
    assert members() ^ before == {("c", "red0", "red"), ("c", "red0", "blue")}

    draft.write_text(draft.read_text().replace(":6653", ":6654"))
    refused = command(site, "--preview", draft, "--json")
    assert (refused.returncode, "restart" in json.loads(refused.stdout)["refusal"]) == (1, True)
    absent = command(site, "--status", "--at", "9654")
    assert absent.stderr.startswith("ovs-stt: no controller answers at 127.0.0.1:9654")


def test_status_lists_ports_in_no_network_and_flows_that_shadow_ours(site):
    host = site.hosts["b"]
    host.add_tenant("rde0")
    site.wait_until_healthy()
    host.switch.ofctl("add-flow", "br0", "cookie=0x71,priority=45000,in_port=red0,tcp,tp_dst=25,actions=drop")
    host.switch.ofctl("add-flow", "br0", "cookie=0x72,priority=45000,in_port=stt0,tun_id=9,actions=drop")
    host.switch.ofctl("add-flow", "br0", "cookie=0x73,table=7,priority=45000,actions=drop")
    status = command(site, "--status")
    assert status.returncode == 0
    assert "host b: note: in no network: rde0\n" in status.stdout
    assert "(table 0, priority 45000, cookie 0x71) shadows the controller's for red0\n" in status.stdout
    assert "cookie 0x73" not in status.stdout

    host.switch.ofctl("add-flow", "br0", "cookie=0x74,priority=45000,in_port=red0,actions=drop")
    (problem,) = site.problems("b", "flows_shadowed")
    assert "cookie=0x74" in host.run("sh", "-c", problem.split("`")[1].replace("BRIDGE", "br0")).stdout
    host.switch.ofctl("add-flow", "br0", "cookie=0x75,table=205,priority=9,ip,actions=drop")
    assert "table 205" in site.problems("b", "flows_shadowed")[1]
    host.switch.ofctl("del-flows", "br0", "cookie=0x70/0xfffffffffffffff0")
    assert not site.problems("b", "flows_shadowed")
