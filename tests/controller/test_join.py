"""`ovs-stt join`, on hosts that have only the daemon and the switch."""

import json

import pytest

from ovs_stt.errors import SttError
from ovs_stt.install.join import Target
from ovs_stt.lab.controller import Controller
from tests.controller.site import steady_ping
from tests.support import BOTH_DATAPATHS, can_ping, ping

FILE = """\
listen: 0.0.0.0
hosts:
  a: {address: 192.0.2.1}
  b: {address: 192.0.2.2}
networks:
  red: {key: 0x1122334455667788, ports: ["*/red0"]}
"""
TAKEN = "The controller has taken this host."


@pytest.fixture(scope="module", params=BOTH_DATAPATHS)
def running_lab(make_module_lab, request):
    lab = make_module_lab()
    lab.each(lambda host: host.switch.start(request.param))
    return lab


@pytest.fixture
def lab(running_lab):
    """The controller is on a, and not started."""
    lab = running_lab
    lab.controller = Controller(lab.hosts[0])
    lab.controller.path.write_text(FILE)
    yield lab
    lab.controller.kill()
    for host in lab.hosts:
        for tenant in list(host.tenants):
            tenant.remove()
        host.switch.vsctl("--if-exists", "del-br", "br0", "--", "del-ssl")


def join(host, *arguments):
    """On a kernel that has both datapaths, `join` chooses the kernel's."""
    chosen = ["--datapath", "netdev"] if host.switch.datapath == "netdev" else []
    return host.stt("join", *arguments, *chosen, "--timeout", "120", timeout=180)


def refusal(host, *arguments):
    result = host.stt("join", *arguments, check=False)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def settings(host):
    columns = {"bridge": "_uuid,ports,controller,fail_mode,other_config", "interface": "_uuid,ofport"}
    return [
        sorted(host.switch.vsctl(f"--columns={each}", "list", table).splitlines())
        for table, each in columns.items()
    ]


def test_one_command_on_each_host_makes_a_network_and_can_be_repeated(lab):
    a, b = lab.hosts
    lab.controller.start()
    # The first is on the controller's machine.
    assert TAKEN in join(a, "127.0.0.1", "--bridge", "br0").stdout
    assert TAKEN in join(b, "192.0.2.1").stdout
    red = [host.add_tenant("red0", f"10.0.0.{host.number}/24") for host in lab.hosts]
    ping(red[0], "10.0.0.2")
    before = settings(b)
    with steady_ping(red[0], "10.0.0.2"):
        assert TAKEN in join(b, "192.0.2.1").stdout
    assert settings(b) == before
    assert b.switch.vsctl("get", "bridge", "br0", "datapath_type") == b.switch.datapath
    assert b.switch.vsctl("get", "controller", "br0", "connection_mode") == "out-of-band"
    status = json.loads(a.stt("controller", "--status", "--json").stdout)
    assert [switch["host"] for switch in status["switches"]] == ["a", "b"]

    # A second bridge of the host is not the host, and its ports join nothing.
    b.switch.add_bridge("br1", "fail_mode=secure")
    b.switch.vsctl("del-port", "red0", "--", "add-port", "br1", "red0")
    b.switch.vsctl("set-controller", "br1", "tcp:192.0.2.1:6653")
    lab.controller.process.wait_for_output("the bridge of host b is the one with the STT port stt0")
    assert not can_ping(red[0], "10.0.0.2")
    b.switch.vsctl("del-br", "br1")

    # Flows that a dead controller has left are no answer.
    lab.controller.kill()
    assert "no controller has taken this host" in refusal(b, "192.0.2.1", "--timeout", "1")


def test_a_host_that_the_file_lacks_is_told_its_line(lab):
    b = lab.hosts[1]
    lab.controller.path.write_text(FILE.replace("  b:", "  #"))
    lab.controller.start()
    assert ": {address: 192.0.2.2}` under `hosts`" in refusal(b, "192.0.2.1", "--timeout", "60")
    lab.controller.reload(FILE.replace("b: {", "b: {dpid: 0x2b, "))
    assert TAKEN in b.stt("join", "192.0.2.1", "--dpid", "0x2b").stdout


@pytest.mark.optin
def test_a_host_that_is_refused_or_finds_no_controller_is_told_why(lab):
    b = lab.hosts[1]
    assert "cannot be reached (Connection refused)" in refusal(b, "192.0.2.1", "--timeout", "12")
    lab.controller.path.write_text(FILE.replace("address: 192.0.2.2", "dpid: 2, address: 192.0.2.9"))
    lab.controller.start()
    assert "add `connects_from: 192.0.2.2`" in refusal(b, "192.0.2.1", "--dpid", "2", "--timeout", "12")


def test_two_controllers_with_tls_know_a_host_by_its_certificate(lab, pki):
    a, b = lab.hosts
    # The certificate is for "switch", which connects over IPv6, from an address that the file lacks.
    text = FILE.replace("  b:", "  switch:").replace("0.0.0.0", '"[::]"') + (
        f"tls: {{private_key: {pki}/controller-privkey.pem, certificate: {pki}/controller-cert.pem, "
        f"ca_cert: {pki}/ca/switchca/cacert.pem}}\n"
    )
    controllers = [lab.controller, Controller(b)]
    for controller in controllers:
        controller.path.write_text(text)
        controller.start()
    files = ("switch-privkey.pem", "switch-cert.pem", "ca/controllerca/cacert.pem")
    tls = [
        f"--{name}={pki}/{file}"
        for name, file in zip(("private-key", "certificate", "ca-cert"), files, strict=True)
    ]
    try:
        assert join(b, a.address6, "192.0.2.2:6653", *tls).stdout.endswith(f"{TAKEN}\n")
        for controller, source in zip(controllers, (b.address6, b.address), strict=True):
            switches = {each["host"]: each["connected"] for each in controller.status()["switches"]}
            assert switches == {"a": False, "switch": True}
            assert f"connected from {source}" in controller.log()
    finally:
        controllers[1].kill()


def test_what_would_do_harm_is_refused_and_changes_nothing(lab):
    b = lab.hosts[1]
    b.switch.add_bridge("br0")
    b.add_addresses("br0", "203.0.113.2/24")
    b.switch.add_stt_port(name="fixed", remote_ip="192.0.2.1", key=1)
    b.switch.add_stt_port(name="flow")
    before = settings(b)
    for arguments, cause in [
        ([], "this host has an address on br0"),
        (["--bridge", "eth0"], "a port or device is called eth0 already"),
        (["--bridge", "br1", "--stt-port", "fixed"], "port fixed belongs to another bridge"),
        (["--bridge", "br1"], "the switch refuses the STT port"),
        (["--private-key", "k", "--certificate", "c", "--ca-cert", "a"], "there is no file"),
    ]:
        assert cause in refusal(b, "192.0.2.1", *arguments)
        assert settings(b) == before
    b.ip("address flush dev br0")
    assert "leaves the peer and the key to flows" in refusal(b, "192.0.2.1", "--stt-port", "fixed")


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("192.0.2.1", "tcp:192.0.2.1:6653"),
        ("ssl:192.0.2.1:7", "ssl:192.0.2.1:7"),
        ("2001:db8::1", "tcp:[2001:db8::1]:6653"),
        ("tcp:[2001:db8::1]:7", "tcp:[2001:db8::1]:7"),
        *((text, None) for text in ("", "192.0.2.1:0", "192.0.2.1/24", "ptcp:6653", "0.0.0.0", "host")),
    ],
)
def test_ways_to_write_a_controller(text, target):
    if target:
        assert str(Target.parse(text, has_tls=False)) == target
    else:
        with pytest.raises(SttError, match="a controller is written"):
            Target.parse(text, has_tls=False)
