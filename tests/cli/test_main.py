"""The entry point, and what the client commands do with no daemon."""

import fcntl
import os
import signal
import subprocess
import sys

import pytest

from ovs_stt import __version__
from ovs_stt.cli.main import COMMANDS, build_parser, main
from ovs_stt.lab import STT_COMMAND
from tests.support import PATIENCE, wait_until
from tests.support.commands import refusal

pytestmark = pytest.mark.unit


@pytest.fixture(autouse=True)
def rundir(tmp_path, monkeypatch):
    monkeypatch.setenv("OVS_RUNDIR", str(tmp_path))
    return tmp_path


def stt(*arguments):
    return subprocess.run([*STT_COMMAND, *arguments], capture_output=True, text=True, timeout=PATIENCE)


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def test_version(capsys):
    assert exit_status("--version") == 0
    assert capsys.readouterr().out == f"ovs-stt {__version__}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    assert exit_status(command, "--help") == 0
    assert f"ovs-stt {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("run --allow 192.0.2.0/33", "not an address or a network"),
        ("run --allow ,", "not an address or a network"),
        ("run --allow=", "not an address or a network"),
        ("run --allow 192.0.2.7/24", "write 192.0.2.0/24 for the network, or 192.0.2.7 for the one host"),
        ("run --underlay eth0,,eth1", "not a list of device names"),
        ("run --metrics 65536", "not like 9471"),
        ("run --metrics 2001:db8::1:9471", "not like 9471"),
        ("doctor peer.example", "not an IPv4 or IPv6 address"),
        ("doctor 224.0.0.1", "cannot be a peer"),
        ("shw", "invalid choice"),
    ],
)
def test_bad_arguments_are_explained(arguments, complaint, capsys):
    words = arguments.split()
    with pytest.raises(SystemExit) as stop:
        build_parser(load=words[:1]).parse_args(words)
    assert stop.value.code == 2
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["show", "show --json", "link del stt1", "link add a remote 192.0.2.2 key 1"]
)
def test_without_a_daemon(command, rundir):
    assert f"no daemon is running in {rundir}" in refusal(stt(*command.split()))


@pytest.mark.parametrize("command", ["show", "link del stt1"])
def test_clients_import_nothing_heavy(command):
    script = "import sys; from ovs_stt.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, *command.split()], capture_output=True, text=True)
    modules = set(result.stdout.split())
    assert "ovs_stt.daemon.client" in modules
    assert not modules & {"pyroute2", "ovs", "ctypes", "asyncio", "ovs_stt.engine.core", "ovs_stt.vport"}


def test_a_closed_pipe_ends_a_command_silently():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*STT_COMMAND, "doctor"], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, "")


def test_ctrl_c_ends_a_command_silently(rundir):
    with (rundir / "ovs-stt.pid").open("w") as pidfile:
        # The client takes this for a daemon that is still starting, and waits.
        fcntl.lockf(pidfile, fcntl.LOCK_EX)
        client = subprocess.Popen(
            [*STT_COMMAND, "show"],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

        def sleeps():
            with open(f"/proc/{client.pid}/wchan") as wchan:
                return "nanosleep" in wchan.read()

        wait_until(sleeps, "the client to wait")
        client.send_signal(signal.SIGINT)
        assert client.communicate(timeout=PATIENCE)[1] == ""
    assert client.returncode == 128 + signal.SIGINT
