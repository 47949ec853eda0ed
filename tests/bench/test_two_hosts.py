"""`--serve` and `--peer`, with two lab hosts standing in for real ones."""

import json
import signal
from contextlib import closing

import pytest

from ovs_stt.bench.channel import Channel
from ovs_stt.bench.remote import CONTROL_PORT, TOKEN_VARIABLE
from ovs_stt.daemon import client
from ovs_stt.lab import STT_COMMAND, wait_until
from tests.support import report

SECRET = {TOKEN_VARIABLE: "a shared secret"}


@pytest.fixture(scope="module")
def hosts(make_module_lab):
    lab = make_module_lab()
    lab.each(lambda host: host.daemon.start())
    return lab.hosts


@pytest.fixture
def server(hosts):
    _, b = hosts
    process = b.spawn(*STT_COMMAND, "bench", "--serve", b.address, env=SECRET)
    process.wait_for_output("On the other host")
    yield process
    process.stop()


def peer_command(host, *arguments):
    return (*STT_COMMAND, "bench", "--peer", host.address, *arguments)


def leftovers(host):
    devices = [link["ifname"] for link in host.ip_json("link show") if "bench" in link["ifname"]]
    return devices + host.run("ss", "-Hlntu", "sport >= 7472 and sport <= 7474").stdout.splitlines()


def join(a, b):
    connection = a.socket()
    connection.connect((b.address, CONTROL_PORT))
    channel = Channel(connection, SECRET[TOKEN_VARIABLE], serving=False)
    channel.send("hello")
    channel.receive()
    return closing(channel)


def ask(channel, *request):
    channel.send(request)
    return channel.receive()


def test_a_run_reports_each_end_apart_and_leaves_nothing(hosts, server):
    a, b = hosts
    brief = ("--rounds", 1, "--seconds", 0.1, "--json")
    result = json.loads(a.run(*peer_command(b, "tcp1", "udp64", *brief), env=SECRET, timeout=120).stdout)
    assert server.wait() == 0
    assert SECRET[TOKEN_VARIABLE] not in server.output()
    assert [row["name"] for row in result["rows"]] == ["tcp1", "udp64"]
    assert result["machines"]["receiver"]["offloads"] == ["checksums", "TSO"]
    for row in result["rows"]:
        assert [series["contender"] for series in row["series"]] == [
            "bare link",
            "VXLAN",
            "VXLAN, accelerated",
            "STT",
        ]
        assert all(series["median"] > 0 for series in row["series"])
        assert all(set(series["cpu"]) == {"sender", "receiver"} for series in row["series"])
        assert row["series"][3]["slow_path_share"] is not None
    assert result["rows"][0]["series"][2]["left_alone_because"] == ""
    assert leftovers(a) == leftovers(b) == []
    assert report(a)["accelerator"] is report(b)["accelerator"] is None


@pytest.mark.optin
def test_hosts_that_only_accelerate_and_whose_switch_holds_the_vxlan_port(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start("--accelerate", "192.0.2.0/24", "--no-relay"))
    # The kind of device that Open vSwitch makes.
    b.ip("link add vxlan_sys_4789 up type vxlan external dstport 4789")
    b.spawn(*STT_COMMAND, "bench", "--serve", b.address, env=SECRET)
    output = a.run(*peer_command(b, "tcp1", "--rounds", 1, "--seconds", 0.1), env=SECRET, timeout=120).stdout
    assert "UDP 7472" in output
    assert output.splitlines()[-1].startswith("With the accelerator, VXLAN between these hosts is ")
    assert report(a)["accelerator"]["networks"] == ["192.0.2.0/24"]


@pytest.mark.parametrize(("setting", "served"), [("", ["fast"]), ("192.0.2.0/24", ["fast", "own"])])
def test_a_trial_leaves_the_hosts_own_tunnels_as_they_are(make_lab, setting, served):
    host = make_lab().hosts[0]
    host.ip(
        *(
            f"link add {name} up type vxlan id {vni} dstport 4789"
            for vni, name in enumerate(["own", "fast", "plain"])
        )
    )
    host.daemon.start(*(["--accelerate", setting, "--no-relay"] if setting else []))
    client.call(host.rundir, "stt/trial-start", "192.0.2.2", "fast", "plain")
    assert report(host)["accelerator"]["devices"] == served
    if setting:
        client.call(host.rundir, "stt/trial-end")
        assert report(host)["accelerator"]["devices"] == ["fast", "own", "plain"]


def test_a_wrong_secret_is_refused_and_the_server_waits_on(hosts, server):
    a, b = hosts
    done = a.run(*peer_command(b), env={TOKEN_VARIABLE: "another secret"}, check=False)
    assert done.returncode == 1 and f"set the same {TOKEN_VARIABLE}" in done.stderr
    server.wait_for_output(f"Refused {a.address}")
    with join(a, b) as channel:
        assert "result" in ask(channel, "busy_seconds")


def test_the_server_does_only_its_own_few_things(hosts, server):
    a, b = hosts
    with join(a, b) as channel:
        assert "no request" in ask(channel, "pinned", "true")["error"]
        assert (
            "not one of the benchmark's own" in ask(channel, "start_sink", "tcp", b.address, 80, 1)["error"]
        )
        assert "malformed" in ask(channel, "add_vxlan", "vxlan", True, "1500 up", 4789)["error"]
        assert "benchmark's own" in ask(channel, "add_vxlan", "vxlan", True, 1450, 53)["error"]
        assert ask(channel, "remove_tunnel", b.underlay) == {"result": None}
    assert b.ip_json(f"link show {b.underlay}")


@pytest.mark.parametrize("ending", ["hang-up", "SIGTERM"])
def test_the_server_cleans_up_however_it_ends(hosts, server, ending):
    a, b = hosts
    with join(a, b) as channel:
        ask(channel, "add_stt")
        ask(channel, "add_vxlan", "vxlan", True, 1450, 4789)
        ask(channel, "start_sink", "tcp", b.address, 7473, 1)
        assert {"sttbench", "vxbench"} < set(leftovers(b))
        if ending == "SIGTERM":
            assert server.stop() == 128 + signal.SIGTERM
    assert server.wait() != 0
    assert leftovers(b) == [] and "Traceback" not in server.output()


def test_ctrl_c_on_the_sender_cleans_up_both_hosts(hosts, server):
    a, b = hosts
    command = peer_command(b, "rr1", "--seconds", 0.1, "--rounds", 500)
    # A test run started in the background would hand down an ignored SIGINT.
    client = a.spawn("env", "--default-signal=INT", *command, env=SECRET)
    wait_until(lambda: "vxbench" in leftovers(b), "the receiver's VXLAN device")
    client.send_signal(signal.SIGINT)
    assert client.wait() == 128 + signal.SIGINT
    server.wait()
    assert leftovers(a) == leftovers(b) == []
    assert report(a)["accelerator"] is report(b)["accelerator"] is None
