"""The control socket, as ovs-appctl and as badly behaved clients use it."""

import contextlib
import json
import os
import random
import stat

import pytest

from ovs_stt import __version__
from ovs_stt.daemon.server import MAX_CLIENTS, MAX_REQUEST_BYTES
from ovs_stt.lab import STT_COMMAND
from tests.support import wait_until
from tests.support.commands import AS_NOBODY, connect_to_control, refusal, request

VERSION = f"ovs-stt {__version__}\n"


@pytest.fixture(scope="module")
def host(make_module_lab):
    host = make_module_lab().hosts[0]
    # The sockets must not owe their modes to the umask.
    umask = os.umask(0)
    try:
        host.daemon.start()
    finally:
        os.umask(umask)
    return host


def appctl(host, *words, check=True):
    return host.run("ovs-appctl", "-t", "ovs-stt", *words, check=check)


def read_to_end(client):
    with contextlib.suppress(ConnectionResetError):
        return b"".join(iter(lambda: client.recv(65536), b""))
    return b""


def test_appctl(host):
    assert appctl(host, "version").stdout == VERSION
    assert appctl(host, "stt/show").stdout == host.stt("show").stdout
    listed = {line.split()[0] for line in appctl(host, "list-commands").stdout.splitlines()[1:]}
    assert listed >= {"exit", "list-commands", "version", "vlog/list", "vlog/set", "stt/show", "stt/link-add"}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("nonsense", '"nonsense" is not a valid command'),
        ("stt/link-del", "usage: stt/link-del NAME"),
        ("version 2", "usage: version"),
        ("stt/path peer", "does not appear to be an IPv4 or IPv6 address"),
        ("vlog/set engine:loud", 'no module, destination or level "loud"'),
    ],
)
def test_appctl_errors(host, words, complaint):
    result = appctl(host, *words.split(), check=False)
    assert result.returncode == 2
    assert complaint in result.stderr


def test_log_levels(host):
    def levels():
        return dict(line.split() for line in appctl(host, "vlog/list").stdout.splitlines()[2:])

    def add_and_delete(name):
        appctl(host, "stt/link-add", name, "remote", "192.0.2.2", "key", "1")
        appctl(host, "stt/link-del", name)
        return f"|cli|INFO|added link {name}" in host.daemon.log()

    assert add_and_delete("loud")
    appctl(host, "vlog/set", "cli:console:warn", "DBG:vport")
    assert appctl(host, "vlog/set", "off", "nonsense", check=False).returncode
    assert levels() == {"cli": "WARN", "engine": "INFO", "vport": "DBG"}
    assert not add_and_delete("quiet")
    appctl(host, "vlog/set", "info")
    assert set(levels().values()) == {"INFO"}


def test_only_root_gets_in(host):
    (control,) = host.rundir.glob("*.ctl")
    assert stat.S_IMODE(control.stat().st_mode) == 0o600
    assert "run this as root" in refusal(host.run(*AS_NOBODY, *STT_COMMAND, "show", check=False))


def test_requests_may_be_split_and_joined(host):
    data = (
        request("version", id="é")
        + b"\n "
        + request("stt/show", "ü", id=[2]).replace(b"\\u00fc", "ü".encode())
    )
    with connect_to_control(host) as client:
        for byte in data[:20]:
            client.sendall(bytes([byte]))
        client.sendall(data[20:])
        client.shutdown(1)
        first, second = json.loads(b"[" + read_to_end(client).replace(b"}{", b"},{") + b"]")
    assert first == {"id": "é", "result": VERSION, "error": None}
    assert second["id"] == [2]
    assert "no port named 'ü'" in second["error"]


def test_garbage_ends_only_its_own_connection(host):
    generator = random.Random(1)
    valid = request("stt/path", "192.0.2.2")
    for garbage in (
        b"GET / HTTP/1.0\r\n\r\n",
        b"[]",
        b'{"method": "exit", "params": [], "id": null}',
        b'{"method": "exit", "params": {}, "id": 1}',
        b'{"result": 1, "error": null, "id": 1}',
        b"[" * 5000,
        b'["' + b"x" * MAX_REQUEST_BYTES,
        b'["\xff"]',
    ):
        with connect_to_control(host) as client, contextlib.suppress(BrokenPipeError):
            client.sendall(garbage)
            assert read_to_end(client) == b""
    for _ in range(300):
        damaged = bytearray(valid)
        damaged[generator.randrange(len(valid))] = generator.choice(b'{}[]",:\\ 0e-\x00\xff')
        with connect_to_control(host) as client:
            client.sendall(damaged)
            client.shutdown(1)
            read_to_end(client)
    with connect_to_control(host) as client:
        client.sendall(request("stt/show", 5))
        assert "must be strings" in json.loads(client.recv(4096))["error"]
    assert "Traceback" not in host.daemon.log()


def test_stuck_clients_hold_up_no_one(host):
    def descriptors():
        return len(os.listdir(f"/proc/{host.daemon.pid}/fd"))

    before = descriptors()
    with contextlib.ExitStack() as clients:
        for _ in range(3 * MAX_CLIENTS):
            clients.enter_context(connect_to_control(host)).sendall(b'{"id": 1, "meth')
        deaf = clients.enter_context(connect_to_control(host))
        deaf.setblocking(False)
        with pytest.raises(BlockingIOError):
            while True:
                deaf.send(request("list-commands") * 100)
        assert appctl(host, "version").stdout == VERSION
        assert descriptors() <= before + MAX_CLIENTS
    wait_until(lambda: descriptors() <= before, "the daemon to close its ends")
