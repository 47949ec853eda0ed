"""How the daemon starts, refuses to start, and stops."""

import signal
import socket
import sys

import pytest

from ovs_stt.lab import STT_COMMAND
from tests.support import PATIENCE, exchange_tcp
from tests.support.commands import AS_NOBODY, device_names, refusal, start_tunnel
from tests.support.link_pair import programs_on

# Runs a command on a kernel without bpf(2), by a seccomp filter that answers ENOSYS.
WITHOUT_BPF = """
import ctypes, os, platform, struct, sys
number = {"x86_64": 321, "aarch64": 280}[platform.machine()]
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""
# `ip netns exec` gives the command a mount namespace of its own.
WITHOUT_LIBBPF = """
for library in $(ldconfig -p | sed -n 's/.*libbpf.* => //p'); do mount --bind /dev/null "$library"; done
exec "$@"
"""


@pytest.fixture
def host(make_lab):
    return make_lab().hosts[0]


def files(rundir):
    return sorted(path.name for path in rundir.iterdir())


def traces(host):
    return files(host.rundir), device_names(host), programs_on(host, host.underlay)


def test_ports_forward_through_every_kind_of_stop_until_cleanup(make_lab):
    lab = make_lab()
    untouched = traces(lab.hosts[0])
    a, b = start_tunnel(lab)
    assert "already running" in refusal(a.stt("cleanup", check=False))

    for number in (signal.SIGTERM, signal.SIGINT):
        a.daemon.process.send_signal(number)
        assert a.daemon.process.wait() == 0
        assert files(a.rundir) == []
        exchange_tcp(a, b, "198.51.100.2", 100_000)
        a.daemon.start()

    a.daemon.kill()
    assert "no daemon is running" in refusal(a.stt("show", check=False))
    a.daemon.start()
    assert files(a.rundir) == [f"ovs-stt.{a.daemon.pid}.ctl", "ovs-stt.pid", "stt.sock"]
    assert [port["name"] for port in a.daemon.show()["ports"]] == ["stt1"]
    assert "Traceback" not in a.daemon.log()

    a.daemon.kill()
    assert "stt1" in a.stt("cleanup").stdout
    assert traces(a) == untouched
    assert a.stt("cleanup").stdout == "nothing to remove\n"


def test_a_second_daemon_is_refused_and_harms_nothing(host):
    host.daemon.start()
    inodes = {path: path.stat().st_ino for path in host.rundir.iterdir()}
    assert f"(pid {host.daemon.pid})" in refusal(host.stt("run", check=False))

    elsewhere = host.directory / "elsewhere"
    for command in ("run", "cleanup"):
        result = host.run(*STT_COMMAND, command, env={"OVS_RUNDIR": str(elsewhere)}, check=False)
        assert "running" in refusal(result)
        assert not elsewhere.exists()

    assert {path: path.stat().st_ino for path in host.rundir.iterdir()} == inodes
    host.stt("link", "add", "stt1", "remote", "192.0.2.2", "key", "1")


@pytest.mark.parametrize(
    ("wrapper", "complaint"),
    [
        (AS_NOBODY, "root"),
        (["setpriv", "--bounding-set=-all", "--inh-caps=-all"], "CAP_NET_ADMIN"),
        (["sh", "-ec", WITHOUT_LIBBPF, "sh"], "libbpf"),
        ([sys.executable, "-c", WITHOUT_BPF], "kernel"),
    ],
    ids=["nobody", "no capabilities", "no libbpf", "no bpf in the kernel"],
)
def test_a_missing_prerequisite_is_named(host, wrapper, complaint):
    untouched = traces(host)
    assert complaint in refusal(host.run(*wrapper, *STT_COMMAND, "run", check=False))
    assert traces(host) == untouched


def test_a_start_that_fails_part_way_undoes_itself(host):
    # The relay's socket comes last, after the engine.
    obstacle = host.rundir / "stt.sock"
    obstacle.mkdir()
    untouched = traces(host)
    assert "stt.sock" in refusal(host.stt("run", check=False))
    assert traces(host) == untouched
    obstacle.rmdir()

    with host.socket() as squatter:
        squatter.bind(("127.0.0.1", 9471))
        squatter.listen()
        assert "Address already in use" in refusal(host.stt("run", "--metrics", "9471", check=False))
    assert files(host.rundir) == []
    host.daemon.start("--metrics", "9471")


def test_a_missing_rundir_too_deep_for_a_socket_address(host):
    rundir = host.directory / ("deep" * 20) / ("deeper" * 20)
    host.environment["OVS_RUNDIR"] = str(rundir)
    host.daemon.start()
    assert host.daemon.show()["pid"] == host.daemon.pid
    assert host.run("ovs-appctl", "-t", "ovs-stt", "version").stdout.startswith("ovs-stt ")
    host.run("ovs-appctl", "-t", "ovs-stt", "exit")
    assert host.daemon.process.wait() == 0
    assert not rundir.exists()


def test_systemd_hears_of_readiness_and_health(host):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(host.directory / "systemd"))
        systemd.settimeout(PATIENCE)
        env = {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "200000"}
        daemon = host.spawn(*STT_COMMAND, "run", env=env)
        assert systemd.recv(100) == b"READY=1"
        assert files(host.rundir) == [f"ovs-stt.{daemon.pid}.ctl", "ovs-stt.pid", "stt.sock"]
        assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3

        (host.rundir / "ovs-stt.pid").unlink()
        daemon.wait_for_output("not answering the watchdog: our files")
        systemd.setblocking(False)
        with pytest.raises(BlockingIOError):
            while True:
                systemd.recv(100)
        daemon.wait_for(lambda: daemon.output().count("not answering") >= 5, "further checks")
        assert daemon.stop() == 0
        assert systemd.recv(100) == b"STOPPING=1"


def test_metrics_are_served_only_on_request(host):
    host.daemon.start()
    listening = host.run("ss", "--no-header", "--listening", "--tcp", "--numeric", "not sport = 7471")
    assert listening.stdout == ""
