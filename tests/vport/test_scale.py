"""Many ports, many changes, and none. Speed is the benchmark's business."""

import os
import time
from pathlib import Path

import pytest

from tests.support import ping, report, wait_until
from tests.support.link_pair import tables_of
from tests.support.network import Network, column, devices, join, port_commands, set_flows

MEMORY_LIMIT_KB = 100 << 10


def process_field(pid, name):
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[name].split()[0])


def cpu_seconds(pid):
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


def map_entries(host):
    """The sizes of the daemon's hash tables. Its LRU caches may fill, and its arrays cannot grow."""
    with tables_of(host) as tables:
        sizes = {
            name: len(table.keys())
            for name, table in tables.items()
            if "map_type:\t1\n" in Path(f"/proc/self/fdinfo/{table.fd}").read_text()
        }
    assert sizes
    return sizes


@pytest.mark.optin
def test_a_thousand_ports_in_one_transaction(make_lab):
    network = Network(make_lab(), "netdev")
    a, b = network.hosts
    network.connect(a, b, key=1000)
    commands = [
        word for key in range(1000) for word in port_commands(f"p{key}", remote_ip=b.address, key=key)
    ]
    # On a busy machine ovs-vsctl also warns about its own timing.
    assert [
        line for line in a.run("ovs-vsctl", *commands).stderr.splitlines() if "|timeval|" not in line
    ] == []
    assert [port["attached"] for port in report(a)["ports"]] == [True] * 1001
    assert a.switch.vsctl("--bare", "--columns=name", "find", "interface", "mac_in_use=[]") == ""
    assert a.switch.vsctl("--bare", "--columns=name", "find", "interface", "type=stt", "link_state!=up") == ""
    a.switch.add_stt_port(name="one-more", remote_ip=b.address, key=1001)
    assert column(a, "one-more", "link_state") == "up"
    b.switch.add_stt_port(name="p999", remote_ip=a.address, key=999)
    for host in (a, b):
        set_flows(host, *join("red"), *join("blue", "p999"))
    ping(a.red, b.red.address)
    ping(a.blue, b.blue.address)
    assert process_field(a.daemon.pid, "VmHWM") < MEMORY_LIMIT_KB


def test_an_idle_daemon_plans_nothing_and_uses_little_cpu(make_lab):
    (a,) = Network(make_lab(hosts=1), "netdev").hosts
    a.switch.vsctl(*port_commands("stt0"), *port_commands("stt1", remote_ip="192.0.2.2"))
    a.switch.vsctl(*port_commands("clashing"), *port_commands("bad", key="x"), check=False)
    a.run("ovs-appctl", "-t", "ovs-stt", "vlog/set", "vport:dbg")
    log, before = a.daemon.log(), cpu_seconds(a.daemon.pid)
    # One window, longer than every short timer and than the switch's period for statistics.
    time.sleep(6)
    assert cpu_seconds(a.daemon.pid) - before < 0.02 * 6
    assert a.daemon.log() == log


@pytest.mark.timeout(400)
@pytest.mark.parametrize("rounds", [30, pytest.param(500, marks=pytest.mark.optin)])
def test_ports_that_come_and_go_under_traffic_leak_nothing(make_lab, rounds):
    network = Network(make_lab(), "netdev")
    a, b = network.hosts
    network.connect(a, b)
    ping(a.red, b.red.address)
    b.switch.add_stt_port(name="stt1", remote_ip=a.address, key=1)
    set_flows(b, *join("red"), *join("blue", "stt1"))
    # One stream crosses a port that stays, and one arrives at a port that comes and goes.
    steady = a.red.spawn("ping", "-i", "0.02", "-w", "390", b.red.address)
    b.blue.spawn("ping", "-q", "-b", "-i", "0.005", "-w", "390", "198.51.100.255")

    def churn(count):
        for number in range(count):
            key = "flow" if number % 10 == 0 else 1
            assert a.run("ovs-vsctl", *port_commands("stt1", remote_ip=b.address, key=key)).stderr == ""
            a.switch.vsctl("del-port", "stt1")

    def holdings():
        return devices(a), len(os.listdir(f"/proc/{a.daemon.pid}/fd")), map_entries(a)

    churn(rounds // 10)
    before, memory = holdings(), process_field(a.daemon.pid, "VmRSS")
    churn(rounds)
    wait_until(lambda: holdings() == before, f"the daemon to hold {before} again")
    # Garbage that waits for Python's collector comes to a few megabytes, whatever the number of rounds.
    assert process_field(a.daemon.pid, "VmRSS") - memory < 8192
    assert steady.running
    ping(a.red, b.red.address)
