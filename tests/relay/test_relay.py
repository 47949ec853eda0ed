"""The relay between a real database and switch, with an engine whose failures we can arrange."""

import asyncio
import contextlib
import os
import signal
import socket
import stat
import threading
import time
from pathlib import Path

import pytest

from ovs_stt.errors import SttError
from ovs_stt.ovs.jsonrpc import MAX_MESSAGE_BYTES
from ovs_stt.relay import server, session
from ovs_stt.relay.server import MAX_CLIENTS, MAX_FAILURES
from ovs_stt.relay.view import View
from ovs_stt.vport import Adapter
from tests.relay.stub_engine import StubEngine
from tests.support import PATIENCE, wait_until
from tests.support.network import column, port_commands

FIXED = ("type=stt", "options:remote_ip=192.0.2.2")
NOBODY = 65534


class ThreadedAdapter(Adapter):
    """Serves on an event loop of its own."""

    def start(self):
        with contextlib.ExitStack() as stack:
            loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
            thread = threading.Thread(target=loop.run_forever, name="relay", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            served = contextlib.AsyncExitStack()
            asyncio.run_coroutine_threadsafe(served.enter_async_context(self.serving()), loop).result()
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(served.aclose(), loop).result())
            self.close = stack.pop_all().close

    def healthy(self):
        return self.responsive() and not self._running[0].bypassed


@pytest.fixture
def host(make_lab):
    (host,) = make_lab(hosts=1).hosts
    host.engine = StubEngine(host)
    host.adapter = ThreadedAdapter(host.engine, host.rundir)
    host.switch.database.start()
    with host.entered():
        host.adapter.start()
    host.switch.vswitchd.start()
    host.switch.add_bridge()
    yield host
    host.engine.running.set()
    host.adapter.close()


def has_ofport(host, name):
    return column(host, name, "ofport") not in ("[]", "-1")


def relay_client(host):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE)
    client.connect(str(host.rundir / "stt.sock"))
    return client


def assert_switch_is_served(host):
    host.switch.add_port("br0", "probe", *FIXED)
    host.switch.vsctl("del-port", "probe")
    assert host.adapter.healthy()
    assert host.switch.vswitchd.log().count("stt.sock: connected") == 1


def test_the_database_keeps_the_real_row(host):
    host.switch.add_port("br0", "stt0", *FIXED, "options:seq=true")
    host.switch.add_port("br0", "stt1", "type=stt")
    assert host.switch.vsctl("show").count("type: stt") == 2
    assert column(host, "stt0", "options") == '{remote_ip="192.0.2.2", seq="true"}'
    assert column(host, "stt0", "status") == """{warning="unknown stt argument 'seq'"}"""
    assert column(host, "stt1", "options") == "{}"
    assert "stt" in host.switch.vsctl("get", "open_vswitch", ".", "iface_types").strip("[]").split(", ")
    assert host.switch.vsctl("list-br") == "br0"
    assert host.adapter.status() == {"database_connected": True, "switch_connected": True, "errors": {}}


def test_a_bad_row_is_reported_and_can_be_mended(host):
    result = host.run(
        "ovs-vsctl",
        *port_commands("stt0", remote_ip="192.0.2.2", key="red"),
        *port_commands("other", type="internal"),
        check=False,
    )
    assert "stt0: bad stt 'key' 'red'" in result.stderr
    assert "other" not in result.stderr
    assert column(host, "stt0", "ofport") == "-1"
    assert list(host.adapter.status()["errors"]) == ["stt0"]
    host.switch.vsctl("set", "interface", "stt0", "options:key=1", "options:psk=x")
    assert "clear text" in column(host, "stt0", "error")
    host.switch.vsctl("remove", "interface", "stt0", "options", "psk")
    assert has_ofport(host, "stt0")
    assert column(host, "stt0", "error") == "[]"
    host.switch.vsctl("set", "interface", "stt0", "options:key=red")
    assert host.engine.ports() == {}


@pytest.mark.parametrize("failure", [SttError("no room"), ZeroDivisionError("no room")], ids=repr)
def test_a_failing_engine_costs_only_the_new_port(host, failure):
    host.switch.add_port("br0", "stt0", *FIXED)
    host.engine.failure = failure
    with pytest.raises(SttError, match=r"stt1: .*no room"):
        host.switch.add_port("br0", "stt1", *FIXED, "options:key=1")
    host.switch.add_port("br0", "other", "type=internal")
    assert has_ofport(host, "stt0")
    assert host.adapter.healthy()


@pytest.mark.parametrize("columns", [FIXED, ("type=stt",)], ids=["fixed", "flow"])
def test_a_hung_engine_holds_up_no_other_row(host, monkeypatch, columns):
    monkeypatch.setitem(session.TIMEOUTS, session.State.AWAITING_ENGINE, 1.0)
    host.engine.running.clear()
    host.switch.vsctl(
        *("--no-wait", "add-port", "br0", "stt0", "--", "set", "interface", "stt0", *columns),
        *("--", "add-port", "br0", "other", "--", "set", "interface", "other", "type=internal"),
    )
    wait_until(lambda: "(other)" in host.switch.ofctl("show", "br0"), "the switch to add the other port")
    host.switch.add_port("br0", "later", "type=internal")
    assert "not answering" in column(host, "stt0", "error")
    host.engine.running.set()
    wait_until(lambda: has_ofport(host, "stt0"), "the port")
    assert column(host, "stt0", "error") == "[]"


def test_other_clients_see_the_database_as_it_is(host):
    host.switch.add_port("br0", "stt0", "type=stt")
    assert host.switch.vsctl(f"--db=unix:{host.rundir}/stt.sock", "show") == host.switch.vsctl("show")


def test_the_socket_is_no_more_open_than_the_database(host):
    def permissions(name):
        status = (host.rundir / name).stat()
        return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)

    assert permissions("stt.sock") == permissions("db.sock")
    os.chown(host.rundir / "db.sock", NOBODY, NOBODY)
    os.chmod(host.rundir / "db.sock", 0o600)
    wait_until(lambda: permissions("stt.sock") == (NOBODY, NOBODY, 0o600), "the new permissions")


def test_without_a_database_the_socket_is_private(tmp_path, make_lab):
    (host,) = make_lab(hosts=1).hosts
    rundir = tmp_path / ("long" * 30)
    rundir.mkdir()
    adapter = ThreadedAdapter(StubEngine(host), rundir)
    with host.entered(), contextlib.closing(adapter):
        adapter.start()
        assert stat.S_IMODE((rundir / "stt.sock").stat().st_mode) == 0o600
        assert adapter.status() == {"database_connected": False, "switch_connected": False, "errors": {}}
        with pytest.raises(SttError, match="another relay"):
            ThreadedAdapter(StubEngine(host), rundir).start()
    assert list(rundir.iterdir()) == []


def test_an_endless_message_is_cut_off(host, caplog):
    with relay_client(host) as client, pytest.raises(ConnectionError):
        client.sendall(b'{"method":"echo","params":["' + b"a" * (MAX_MESSAGE_BYTES + (8 << 20)))
    assert f"limit of {MAX_MESSAGE_BYTES} bytes" in caplog.text
    assert_switch_is_served(host)


def test_too_many_clients_are_sent_away(host):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(relay_client(host)) for _ in range(MAX_CLIENTS)]
        assert clients[-1].recv(1) == b""
        assert_switch_is_served(host)


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.0\r\n", b'{"a":1}', b"\xff{}"])
def test_a_client_that_talks_nonsense_disturbs_nobody(host, junk):
    with relay_client(host) as client:
        client.sendall(junk)
        assert client.recv(1) == b""
    assert_switch_is_served(host)


def test_a_foreign_device_never_joins_the_bridge(host):
    host.engine.failure = SttError("taken")
    host.engine.running.clear()
    host.switch.vsctl("--no-wait", *port_commands("taken", remote_ip="192.0.2.2"))
    host.ip("link add taken type veth peer name peer")
    host.switch.vsctl("--no-wait", *port_commands("next", type="internal"))
    wait_until(lambda: "(next)" in host.switch.ofctl("show", "br0"), "the next port")
    host.engine.running.set()
    wait_until(lambda: column(host, "taken", "ofport") == "-1", "the refusal")
    assert "added interface taken" not in host.switch.vswitchd.log()


def test_a_port_that_the_engine_took_before_failing_is_not_orphaned(host):
    host.engine.late_failure = SttError("cannot follow the host")
    host.switch.vsctl(*port_commands("stt0", remote_ip="192.0.2.2"), check=False)
    assert list(host.engine.ports()) == ["stt0"]
    assert host.adapter.faults() == [("ports", "cannot follow the host")]
    host.engine.late_failure = None
    host.switch.vsctl("del-port", "stt0")
    assert (host.engine.ports(), host.adapter.faults()) == ({}, [])


def test_a_relay_that_keeps_failing_steps_aside_and_says_so(host, monkeypatch):
    monkeypatch.setattr(View, "rewrite_update", lambda *_: 1 / 0)
    host.switch.add_port("br0", "other", "type=internal")
    assert has_ofport(host, "other")
    assert not host.adapter.healthy()
    (fault,) = host.adapter.faults()
    assert f"failed {MAX_FAILURES} times (ZeroDivisionError" in fault.message
    monkeypatch.undo()
    host.adapter.close()
    with host.entered():
        host.adapter.start()
    host.switch.add_port("br0", "stt0", *FIXED)
    assert (host.adapter.healthy(), host.adapter.faults()) == (True, [])


def test_a_keeper_that_dies_is_a_fault_until_it_is_replaced(host):
    ours = Path(f"/proc/{os.getpid()}/task").glob("*/children")
    children = [pid for path in ours for pid in path.read_text().split()]
    (keeper,) = (pid for pid in children if b"keeper_process" in Path(f"/proc/{pid}/cmdline").read_bytes())
    os.kill(int(keeper), signal.SIGKILL)
    assert "the keeper has ended" in wait_until(host.adapter.faults, "the fault")[0].message
    wait_until(lambda: not host.adapter.faults(), "a new keeper")
    host.adapter.close()
    with host.entered():
        host.adapter.start()
    assert_switch_is_served(host)


def test_a_stop_in_the_middle_of_a_message_costs_the_switch_no_connection(host, monkeypatch):
    monkeypatch.setattr(server, "_HANDOVER_TIMEOUT", PATIENCE)
    (connection,) = host.adapter._running[0]._connections
    switch = host.switch.vswitchd.process
    switch.send_signal(signal.SIGSTOP)
    try:
        more_than_a_socket_holds = [f"other_config:filler{number}={'x' * 100_000}" for number in range(8)]
        host.switch.vsctl("--no-wait", "set", "bridge", "br0", *more_than_a_socket_holds)
        wait_until(connection.client.transport.get_write_buffer_size, "a half-sent message")
    finally:
        threading.Timer(0.3, switch.send_signal, [signal.SIGCONT]).start()
    host.adapter.close()
    with host.entered():
        host.adapter.start()
    assert_switch_is_served(host)


def test_the_last_keeper_does_not_replace_the_socket_of_a_daemon_that_starts_slowly(host, monkeypatch):
    listen = socket.socket.listen
    monkeypatch.setattr(socket.socket, "listen", lambda *arguments: time.sleep(0.2) or listen(*arguments))
    host.adapter.close()
    with host.entered():
        host.adapter.start()
    assert stat.S_ISSOCK((host.rundir / "stt.sock").lstat().st_mode)
    assert_switch_is_served(host)
