"""A bridge under our controller."""

import pytest

from ovs_stt.lab.controller import Controller, connect_arguments
from tests.doctor.helpers import apply_fix, doctor, found, problems
from tests.support import BOTH_DATAPATHS, can_ping, ping, wait_until

NETWORKS = """
listen: 192.0.2.1:6653
hosts:
  a: {dpid: 1, address: 192.0.2.1}
  b: {dpid: 2, address: 192.0.2.2}
networks:
  red: {key: 0x1122334455667788, ports: ["*/red0"]}
"""


@pytest.fixture(scope="module", params=BOTH_DATAPATHS)
def network(make_module_lab, request):
    lab = make_module_lab()
    controller = Controller(lab.hosts[0])
    controller.path.write_text(NETWORKS)

    def start(host):
        host.daemon.start("--allow", "192.0.2.0/24")
        host.switch.start(request.param)
        host.switch.add_bridge("br0")
        host.switch.add_stt_port()
        host.switch.vsctl(*connect_arguments(host.number, "tcp:192.0.2.1:6653"))
        host.add_tenant("red0", f"10.0.0.{host.number}/24")

    controller.start()
    lab.each(start)
    return lab.hosts[1], controller


@pytest.fixture
def host(network):
    """Its tenant reaches the other host's before the test, and after it."""
    host, _ = network
    ping(host.tenants[0], "10.0.0.1")
    yield host
    ping(host.tenants[0], "10.0.0.1")
    assert problems(host) == {}


def test_a_bridge_that_is_not_secure(host):
    host.switch.vsctl("set-fail-mode", "br0", "standalone")
    apply_fix(host, found("bridge_not_secure", host))


def test_a_controller_that_is_in_band(host):
    host.switch.vsctl("set", "controller", "br0", "connection_mode=in-band")
    apply_fix(host, found("controller_in_band", host))


def test_a_bridge_that_has_lost_its_stt_port(host):
    host.switch.vsctl("del-port", "stt0", "--", "set-fail-mode", "br0", "standalone")
    assert not can_ping(host.tenants[0], "10.0.0.1")
    findings = problems(host)
    assert findings.keys() == {"stt_port_missing", "bridge_not_secure"}
    for finding in findings.values():
        apply_fix(host, finding)


def test_a_dpid_that_is_not_in_the_file(host):
    host.switch.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000009")
    host.switch.ofctl("del-flows", "br0")
    host.switch.appctl("revalidator/purge")
    assert not can_ping(host.tenants[0], "10.0.0.1")
    finding = wait_until(
        lambda: "DPID" in (seen := found("no_flows", host))["fix"] and seen, "the connection"
    )
    apply_fix(host, finding, DPID="0000000000000002")


def test_a_controller_that_is_down(host, network):
    _, controller = network
    controller.stop()
    assert wait_until(lambda: doctor(host).get("controller_disconnected"), "the note")["level"] == "note"
    host.switch.ofctl("del-flows", "br0")
    host.switch.appctl("revalidator/purge")
    assert not can_ping(host.tenants[0], "10.0.0.1")
    wait_until(lambda: found("no_flows", host)["fix"].startswith("ovs-stt controller FILE"), "the advice")
    controller.start()
