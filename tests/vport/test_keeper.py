"""While no daemon runs, the switch goes on: served by the keeper, or without one by the database itself."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from ovs_stt.lab.process import run_command
from tests.support import PATIENCE, can_ping, ping, report, wait_until
from tests.support.network import (
    add_flows,
    await_switch,
    column,
    connect_both_kinds,
    join,
    ping_both,
    port_commands,
    probe_frame,
    received_by,
    routes_that_outlast_new_devices,
    send_frame,
    set_flows,
    without_loss,
)


def keeper_pid(host):
    pids = run_command(["ip", "netns", "pids", host.netns]).stdout.split()
    for pid in pids:
        with contextlib.suppress(OSError):
            if b"keeper_process" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return int(pid)


def add_ordinary_port(host, name):
    host.switch.vsctl(f"--timeout={PATIENCE:.0f}", *port_commands(name, type="internal"))
    assert f"({name})" in host.switch.ofctl("show", "br0")


def test_the_keeper_serves_the_switch_through_a_restart_of_the_database(network):
    a, b = connect_both_kinds(network)
    log_before = a.switch.vswitchd.log()

    def ports():
        return [column(a, name, field) for name in ("stt0", "stt1") for field in ("ofport", "error")]

    before, status = ports(), column(a, "stt0", "status")
    with without_loss(*routes_that_outlast_new_devices(a, b), interval=0.02):
        a.daemon.stop()
        try:
            add_ordinary_port(a, "first")
            a.switch.database.kill()
            assert "(stt0)" in a.switch.ofctl("show", "br0")
            a.switch.database.start()
            add_ordinary_port(a, "second")
            assert (ports(), column(a, "stt0", "status")) == (before, status)
        finally:
            a.daemon.start()
        await_switch(a)
    log = a.switch.vswitchd.log().removeprefix(log_before)
    assert "stt.sock" not in log
    assert "deleted interface" not in log


def test_new_and_changed_stt_ports_wait_for_the_daemon(network):
    a, b = connect_both_kinds(network)
    a.daemon.kill()
    try:
        # The userspace datapath forgets idle neighbours.
        a.switch.appctl("tnl/neigh/flush")
        a.switch.appctl("revalidator/purge")
        a.switch.vsctl(*port_commands("new", remote_ip=b.address, key=7))
        a.switch.vsctl("set", "interface", "stt0", "options:key=2")
        for name in ("new", "stt0"):
            assert "needs the daemon" in column(a, name, "error")
        # The engine still has the old key, which the port must no longer use.
        assert not can_ping(a.red, b.red.address)
        ping(a.blue, b.blue.address)
    finally:
        a.daemon.start()
    await_switch(a)
    assert [column(a, name, "error") for name in ("new", "stt0")] == ["[]", "[]"]
    assert [port["in_key"] for port in report(a)["ports"]][:2] == ["0x7", "0x2"]


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_without_the_keeper_the_switch_uses_the_database_itself(network, end):
    a, b = connect_both_kinds(network)
    keeper, connections = keeper_pid(a), a.switch.vswitchd.log().count("stt.sock: connected")
    getattr(a.daemon, end)()
    try:
        wait_until((a.rundir / "stt.sock").is_symlink, "the link")
        if end == "kill":
            add_ordinary_port(a, "served")
        os.kill(keeper, signal.SIGKILL)
        wait_until(lambda: a.switch.vswitchd.log().count("stt.sock: connected") > connections, "the switch")
        add_ordinary_port(a, "direct")
        set_flows(a, *join("red", "blue"))
        received_by(a.blue, lambda: send_frame(a.red, probe_frame("local")), "local")
    finally:
        a.daemon.start()
    wait_until(lambda: report(a)["ovs"]["switch_connected"], "the switch to come back")
    await_switch(a)
    add_flows(a, b)
    ping_both(a, b)
