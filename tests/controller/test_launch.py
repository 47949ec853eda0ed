"""Under os-ken and under Ryu's own manager: alone, beside another app, and with TLS."""

import json
import socket
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from ovs_stt.lab import STT_COMMAND
from tests.controller.ryu_environment import CHECKOUT, find_ryu_manager, printed
from tests.controller.site import BROADCAST, FILE, WITH_STATUS, Site, make_frame, new_mac
from tests.support import PATIENCE, Capture, wait_until

APP = "ovs_stt_controller.app"
# os-ken has no launcher of its own.
OS_KEN_MANAGER = """
from os_ken.base.app_manager import AppManager
from os_ken import cfg
import os_ken.controller.controller
cfg.CONF(args=["--ofp-listen-host=192.0.2.1"])
print("listening for switches", flush=True)
AppManager.run_apps(["wire", "os_ken.controller.ofp_handler"])
"""

# The first test may have to install Ryu.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def ryu_manager(pytestconfig):
    return find_ryu_manager(pytestconfig.cache.mkdir("ryu"))


@pytest.fixture(scope="module")
def idle_site(make_module_lab):
    return Site(make_module_lab(hosts=3))


@pytest.fixture
def site(idle_site):
    """No controller runs, and the switches have no flows."""
    idle_site.controller.path.write_text(WITH_STATUS)
    yield idle_site
    idle_site.controller.kill()
    idle_site.lab.each(lambda host: host.switch.vsctl("del-controller", "br0", "--", "del-ssl"))


@pytest.fixture(params=["os-ken", "ryu"])
def command(request, site):
    if request.param == "os-ken":
        return [*STT_COMMAND, "controller", site.controller.path]
    return [request.getfixturevalue("ryu_manager"), APP]


def environment(site):
    return {"OVS_STT_CONFIG": str(site.controller.path)}


def start_as_printed(site, ryu_manager, line):
    """In a folder that has the file, and the environment under the manual's name."""
    folder = site.controller.path.parent
    if not (folder / "ryu").is_symlink():
        (folder / "ryu").symlink_to(ryu_manager.parents[1])
    script = f"echo listening for switches; exec env {line}"
    site.controller.start(["env", "-C", folder, "sh", "-c", script])
    wait_until(lambda: ":6653" in " ".join(listeners(site)), "the listener")


def listeners(site):
    return sorted(line.split()[3] for line in site.hosts["a"].run("ss", "-Hltn").stdout.splitlines())


def own_listeners(site):
    """Without the STT port, which the daemon holds."""
    return [address for address in listeners(site) if not address.endswith(":7471")]


def assert_tenants_work(site):
    site.wait_until_in_sync()
    mac = new_mac()
    for port in ("red0", "blue0"):
        site.expect(f"a-{port}", make_frame(mac, BROADCAST), [f"b-{port}", f"c-{port}"])
        site.expect(f"b-{port}", make_frame(new_mac(), mac), [f"a-{port}"])
    assert site.learned("c", "blue")[mac] == "a"


def test_the_manuals_recipe_programs_reloads_and_opens_nothing_else(site, ryu_manager):
    site.controller.path.write_text(FILE)
    start_as_printed(site, ryu_manager, printed("sh", f"{APP}\n"))
    site.connect()
    assert_tenants_work(site)
    assert own_listeners(site) == ["127.0.0.1:9653", "192.0.2.1:6653"]
    site.reload(FILE.replace(", c/red0", ""))
    site.expect("a-red0", make_frame(new_mac(), BROADCAST), ["b-red0"])
    assert "Traceback" not in site.controller.process.output()


@pytest.mark.parametrize(
    "framework", ["ryu", "beside our app", pytest.param("os-ken", marks=pytest.mark.optin)]
)
def test_the_manuals_example_app_carries_frames_under_a_wide_key(site, ryu_manager, framework):
    source = printed("python", "class Wire")
    assert source == (CHECKOUT / "examples/wire.py").read_text()
    folder = site.controller.path.parent
    (folder / "wire.py").write_text(source)
    if framework == "os-ken":
        (folder / "wire.py").write_text(source.replace("ryu.", "os_ken.").replace("RyuApp", "OSKenApp"))
        site.controller.start([sys.executable, "-c", OS_KEN_MANAGER], {"PYTHONPATH": str(folder)})
    else:
        start_as_printed(site, ryu_manager, printed("sh", "wire.py").splitlines()[framework != "ryu"])
    ends = [site.hosts[host].add_tenant("vm0") for host in "ab"]
    try:
        site.connect()
        wait_until(lambda: all(len(site.flows(host, "cookie=0x1234/-1")) == 2 for host in "ab"), "the flows")
        frame = make_frame(new_mac(), BROADCAST)
        with Capture(site.hosts["b"], "eth0", direction="in") as wire:
            site.expect("a-vm0", frame, ["b-vm0"])
        (packet,) = [packet for packet in wire.frames() if packet.endswith(frame)]
        assert packet[-len(frame) - 10 : -len(frame) - 2].hex() == "fedcba9876543210"
        site.expect("b-vm0", make_frame(new_mac(), BROADCAST), ["a-vm0"])
        if framework == "beside our app":
            assert_tenants_work(site)
        assert all(address.startswith(("127.0.0.1:", "192.0.2.1:")) for address in own_listeners(site))
        assert "Traceback" not in site.controller.process.output()
    finally:
        for end in ends:
            end.remove()


def test_ryu_beside_its_rest_app(site, ryu_manager):
    options = ["--wsapi-host=127.0.0.1", "--ofp-tcp-listen-port=6654"]
    site.controller.start([ryu_manager, *options, "ryu.app.ofctl_rest", APP], environment(site))
    site.connect("tcp:192.0.2.1:6654")
    assert_tenants_work(site)

    def rest(method, path, body=None):
        connection = HTTPConnection("127.0.0.1", 8080, timeout=PATIENCE)
        with site.hosts["a"].entered():
            connection.request(method, path, body and json.dumps(body))
        answer = connection.getresponse().read()
        connection.close()
        return json.loads(answer or "null")

    # Ryu's own apps close a switch's connection when another comes with its dpid.
    site.hosts["c"].switch.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000002")
    wait_until(lambda: site.problems("b", "switch_refused"), "the refusal")
    site.hosts["c"].switch.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000003")
    assert "host b: disconnected" not in site.controller.process.output()

    rest("POST", "/stats/flowentry/add", {"dpid": 2, "cookie": 0x77, "priority": 1, "match": {}})
    site.reload(WITH_STATUS.replace("key: 100", "key: 101"))
    cookies = [flow["cookie"] for flow in rest("GET", "/stats/flow/2")["2"]]
    assert cookies.count(0x77) == 1
    assert len([cookie for cookie in cookies if cookie >> 48 == 0x5354]) == site.switch_status("b")["flows"]
    assert "Traceback" not in site.controller.process.output()


def test_tls_admits_only_switches_that_the_ca_has_signed(site, command, pki):
    def set_certificate(host, name):
        files = (f"{name}-privkey.pem", f"{name}-cert.pem", "ca/controllerca/cacert.pem")
        site.hosts[host].switch.vsctl("set-ssl", *(pki / file for file in files))

    # Host b is known by its database alone, which it serves with the same certificate.
    text = WITH_STATUS.replace("dpid: 2", "ovsdb: 'ssl:192.0.2.2:6640'")
    site.controller.path.write_text(
        f"{text}tls:\n  private_key: {pki}/controller-privkey.pem\n"
        f"  certificate: {pki}/controller-cert.pem\n  ca_cert: {pki}/ca/switchca/cacert.pem\n"
    )
    site.controller.start(command, environment(site))
    for host, name in [("a", "switch"), ("b", "switch"), ("c", "impostor")]:
        set_certificate(host, name)
    site.connect("ssl:192.0.2.1:6653")
    site.controller.process.wait_for_output("refused the connection from 192.0.2.3")
    assert not site.switch_status("c")["connected"]
    assert site.flows("c") == {}
    set_certificate("c", "switch")

    def serve_database(name):
        files = zip(("private-key", "certificate"), ("privkey", "cert"), strict=True)
        options = [f"--{option}={pki}/{name}-{file}.pem" for option, file in files]
        options += [f"--ca-cert={pki}/ca/controllerca/cacert.pem", "--remote=pssl:6640"]
        source = f"relay:Open_vSwitch:unix:{site.hosts['b'].switch.database.socket_path}"
        return site.hosts["b"].spawn("ovsdb-server", source, *options)

    impostor = serve_database("impostor")
    impostor.wait_for_output("unknown ca")
    assert "certificate was refused" in site.problems("b", "database_unreachable")[0]
    impostor.stop()
    assert site.flows("b") == {}
    server = serve_database("switch")
    assert_tenants_work(site)
    assert site.switch_status("b")["database_connected"]
    server.stop()
    assert "Traceback" not in site.controller.process.output()


def test_the_default_is_loopback_and_a_failed_start_is_one_message(site, command):
    site.controller.path.write_text(FILE.partition("\n")[2])
    site.controller.start(command, environment(site))
    assert own_listeners(site) == ["127.0.0.1:6653", "127.0.0.1:9653"]
    second = site.hosts["a"].run(*command, env=environment(site), check=False)
    assert second.returncode == 1
    assert "cannot listen on 127.0.0.1:6653: Address already in use" in second.stderr.splitlines()[-1]
    assert "Traceback" not in second.stderr


def test_a_second_controller_on_the_machine_does_without_the_default_status_address(site):
    site.controller.start()
    path = site.controller.path.with_name("second.yaml")
    path.write_text(FILE.replace(":6653", ":6654"))
    second = site.hosts["a"].spawn(*STT_COMMAND, "controller", path)
    second.wait_for_output("listening for switches")
    assert "going on without a status address" in second.output()
    second.stop()


def test_clients_that_are_not_switches_leave_nothing_behind(site):
    site.controller.start()

    def usage():
        return [len(list(Path(f"/proc/{site.controller.pid}", kind).iterdir())) for kind in ("task", "fd")]

    site.controller.status()
    before = usage()
    for port in (6653, 9653):
        for data in (
            b"",
            b"GET / HTTP/1.0\r\n\r\n",
            b"\x04\x00\x00\x08\x00\x00\x00\x01",
            b"\x09\x00\x00\x08" * 9,
        ):
            with site.hosts["a"].socket() as client:
                client.connect(("192.0.2.1" if port == 6653 else "127.0.0.1", port))
                client.sendall(data)
                with suppress(OSError):  # The controller may hang up first.
                    client.shutdown(socket.SHUT_WR)
                    client.recv(1)
    wait_until(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)), "threads to end")
    assert "Traceback" not in site.controller.process.output()
