"""The daemon, the switch and the database each restart, or start in any order."""

import itertools
import re

import pytest

from ovs_stt.lab.process import run_command
from tests.support import report, wait_until
from tests.support.network import (
    Network,
    add_flows,
    await_switch,
    column,
    connect_both_kinds,
    devices,
    ofports,
    ping_both,
    port_commands,
    routes_that_outlast_new_devices,
    set_options,
    without_loss,
)


def test_nothing_is_lost_when_the_daemon_is_killed(network):
    a, b = connect_both_kinds(network)
    a.switch.add_stt_port(name="stale", remote_ip=b.address, key=2)
    before = ofports(a)
    log_before = a.switch.vswitchd.log()
    with without_loss(*routes_that_outlast_new_devices(a, b), interval=0.01):
        a.daemon.kill()
        # The switch's main loop goes on, which it would not if it had lost its connection.
        assert "(stt0)" in a.switch.ofctl("--timeout=60", "show", "br0")
        a.switch.vsctl("--no-wait", "del-port", "stale", *port_commands("fresh", remote_ip=b.address, key=3))
        a.daemon.start()
        await_switch(a)
    assert ofports(a) == before
    log = a.switch.vswitchd.log().removeprefix(log_before)
    assert re.findall(r"deleted interface (\S+)", log) == ["stale"]
    assert "stt.sock" not in log
    assert [port["name"] for port in report(a)["ports"]] == ["fresh", "stt0", "stt1"]
    assert "stale" not in devices(a)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_flow_port_loses_nothing_in_a_restart_of_the_daemon_and_the_database(network, end):
    a, b = connect_both_kinds(network)
    with without_loss((a.blue, b.blue, b.blue.address), interval=0.005):
        getattr(a.daemon, end)()
        a.switch.database.kill()
        a.switch.database.start()
        a.daemon.start()
        await_switch(a)


def test_the_switch_goes_on_reporting_to_a_new_daemon(make_lab):
    a, b = connect_both_kinds(Network(make_lab(), "netdev"))
    a.daemon.restart()
    set_options(a, "stt0", remote_ip=b.address, key=1, ttl=5)
    a.switch.vsctl("set", "interface", "stt0", "bfd:enable=true")
    wait_until(lambda: "state=down" in column(a, "stt0", "bfd_status"), "the switch's reports to go on")
    assert "connection closed" not in a.switch.vswitchd.log()


def test_the_switch_and_the_database_restart(network):
    a, b = connect_both_kinds(network)
    numbers = [column(a, name, "ofport") for name in ("stt0", "stt1")]
    network.restart_switch(a)
    add_flows(a, b)
    ping_both(a, b)
    a.switch.database.kill()
    wait_until(lambda: not report(a)["ovs"]["database_connected"], "the daemon to miss the database")
    a.switch.database.start()
    set_options(a, "stt0", remote_ip=b.address, key=1, ttl=5)
    assert report(a)["ports"][0]["ttl"] == 5
    assert [column(a, name, "ofport") for name in ("stt0", "stt1")] == numbers
    ping_both(a, b)


@pytest.mark.optin
def test_any_order_of_starting(make_lab):
    network = Network(make_lab(), "netdev")
    a, b = connect_both_kinds(network)
    services = (a.daemon, a.switch.database, a.switch.vswitchd)
    for order in itertools.permutations(services):
        for service in order:
            service.stop()
        a.stt("cleanup")
        for service in order:
            service.start()
        await_switch(a)
        add_flows(a, b)
        ping_both(a, b)


@pytest.mark.optin
@pytest.mark.guest
def test_a_starting_switch_makes_real_geneve_devices_before_ours(make_lab):
    """A NIC gives its Geneve offload to the first."""
    (a,) = make_lab(hosts=1).hosts
    a.switch.database.start()
    commands = ["add-br", "br0", *port_commands("real", type="geneve", remote_ip="192.0.2.2")]
    for key in range(4):
        commands += port_commands(f"stt{key}", remote_ip="flow", key=key)
    a.switch.vsctl("--no-wait", *commands)
    a.switch.start("system")
    await_switch(a)
    made = [link["ifname"] for link in a.ip_json("link show type geneve")]
    assert (made[0], len(made)) == ("genev_sys_6081", 6)


def test_a_switch_that_had_bypassed_the_relay(make_lab):
    a, b = make_lab().hosts
    a.switch.start(relay=False)
    a.switch.add_bridge()
    a.switch.vsctl(*port_commands("stt0"), *port_commands("stt1", remote_ip=b.address), check=False)
    a.daemon.start()
    assert report(a)["ovs"] == {"database_connected": True, "switch_connected": False, "errors": {}}
    a.switch.vswitchd.stop()
    a.switch.start()
    await_switch(a)
    assert [column(a, name, "error") for name in ("stt0", "stt1")] == ["[]", "[]"]
    assert [port["attached"] for port in report(a)["ports"]] == [True, True]


@pytest.mark.parametrize("switch", ["running", "killed"])
@pytest.mark.parametrize(
    "datapath", ["netdev", pytest.param("system", marks=[pytest.mark.guest, pytest.mark.optin])]
)
def test_cleanup_removes_every_trace(make_lab, datapath, switch):
    (a,) = make_lab(hosts=1).hosts
    a.switch.start(datapath)
    a.switch.add_bridge()
    a.ip("link add vm0 type veth peer name vm1")
    a.switch.add_port("br0", "vm0")
    before = {name for name in devices(a) if not name.endswith("_sys")}
    a.switch.vsctl(*port_commands("stt0"), *port_commands("stt1", remote_ip="192.0.2.2"))
    a.daemon.kill()
    if switch == "killed":
        a.switch.vswitchd.kill()
    assert "nftables" in a.stt("cleanup").stdout
    assert devices(a) == before
    assert a.run("nft", "list", "tables").stdout == ""
    assert a.run("cat", "/proc/sys/net/ipv6/conf/vm0/disable_ipv6").stdout == "0\n"
    assert not list(a.rundir.glob("stt*.sock"))
    running = {str(service.pid) for service in (a.switch.database, a.switch.vswitchd) if service.running}
    wait_until(lambda: set(run_command(["ip", "netns", "pids", a.netns]).stdout.split()) == running)
    if switch == "running":
        assert "sttbr" not in a.switch.appctl("ovs/route/show") + a.switch.appctl("dpif/show")
        assert "ovs-stt cleanup" in column(a, "stt0", "error")
