"""Decisions that need no real switch."""

import struct
from ipaddress import ip_address

import pytest

from ovs_stt_controller.config import parse_config
from ovs_stt_controller.openflow import messages
from ovs_stt_controller.openflow.messages import LOCAL_PORT, Message
from ovs_stt_controller.policy.agreement import digest_file
from ovs_stt_controller.policy.database import Bridge, Database, Interface, Label
from ovs_stt_controller.policy.plan import MAX_PORTS_PER_NETWORK, attach_ports
from tests.controller.simulation import Simulation
from tests.controller.site import FILE

pytestmark = pytest.mark.unit

CONFIG = parse_config(FILE.encode())
PORTS = {1: "stt0", 2: "red0", 3: "blue0"}
JOINING = FILE.replace("dpid: 1", "dpid: 1, ovsdb: 'unix:a'").replace("key: 100", "key: 100, join: true")


def attach(text, ports, labels=()):
    config = parse_config(text.encode())
    _, members, problems = attach_ports(config, config.hosts["a"], ports, dict(labels))
    return {name: [port.name for port in own] for name, own in members.items()}, [
        each.text for each in problems
    ]


def test_a_port_that_two_patterns_match_joins_neither_network():
    ports = {1: "stt0", 2: "red-db", 3: "blue0", 4: "blue-db"}
    members, (problem,) = attach(FILE.replace("a/red0", '"a/*-db"'), ports)
    assert members == {"red": ["red-db"], "blue": ["blue0"]}
    assert "port blue-db is in no network" in problem


def test_no_pattern_takes_the_stt_port_or_the_port_of_the_bridge_itself():
    ports = {1: "stt0", 2: "vm", 3: "sttrx61440_sys", LOCAL_PORT: "br0"}
    text = FILE.rpartition("  blue")[0]
    for entry, taken in [('"a/*"', ["vm"]), ("a/br0", ["br0"])]:
        assert attach(text.replace("a/red0", entry), ports) == ({"red": taken}, [])


@pytest.mark.parametrize(
    ("port", "label", "cause"),
    [
        ("blue1", "red", "both */blue* of blue and the label stt-network of red claim it"),
        ("blue1", "rde", "names 'rde', which the file lacks"),
        ("vm", "blue", "names blue, which lacks `join: true`"),
    ],
)
def test_a_label_that_cannot_be_obeyed_keeps_its_port_out(port, label, cause):
    members, (problem,) = attach(JOINING, PORTS | {4: port}, {3: Label("blue"), 4: Label(label)})
    assert members == {"red": ["red0"], "blue": ["blue0"]}
    assert cause in problem


def test_too_many_ports_are_reported_and_the_rest_still_fit_the_messages():
    simulation = Simulation(parse_config(FILE.replace('"*/blue*"', '{port: "*/blue*", vlan: 7}').encode()))
    switch = simulation.connect(1, PORTS | {number: f"blue{number}" for number in range(4, 3000)})
    assert switch.in_sync
    assert len(simulation.simulated[switch].flows) > 3 * MAX_PORTS_PER_NETWORK
    assert simulation.status("a")["problems"] == ["only the first 1000 ports of network blue are attached"]


def test_events_during_a_round_end_in_the_same_flows_as_a_fresh_start():
    simulation, fresh = Simulation(CONFIG), Simulation(CONFIG)
    switch = simulation.connect(1, {1: "stt0", 9: "blue9"})
    switch.ports_changed({1: "stt0"}, deleted=9)
    switch.ports_changed(PORTS)
    simulation.settle()
    assert switch.in_sync
    assert simulation.simulated[switch].flows == fresh.simulated[fresh.connect(1, PORTS)].flows


def test_refused_flows_are_reported_and_tried_again():
    simulation = Simulation(CONFIG)
    simulation.errors = [Message(messages.ERROR, struct.pack("!HH", 5, 1))]
    switch = simulation.connect(1, PORTS)
    assert not switch.in_sync
    assert "error type 5, code 1" in simulation.status("a")["problems"][0]
    simulation.wait(3)
    assert (switch.in_sync, simulation.status("a")["problems"]) == (True, [])


def test_a_silent_switch_is_reported_within_five_seconds_and_dropped_after_a_minute():
    simulation = Simulation(CONFIG)
    switch = simulation.connect(1, PORTS)
    simulation.wait(70)
    assert simulation.status("a")["connected"]
    simulation.silent.add(switch)
    simulation.wait(4)
    status = simulation.status("a")
    assert (status["connected"], status["in_sync"], switch.is_gone) == (False, False, False)
    simulation.wait(60)
    assert switch.is_gone


def test_a_dead_tunnel_is_reported_within_five_seconds_of_the_start(caplog):
    simulation = Simulation(CONFIG)
    switch = simulation.connect(1, PORTS)
    simulation.simulated[switch].dead_peers.add(ip_address("192.0.2.3").packed)
    simulation.wait(2)
    assert simulation.status("a")["tunnels_down"] == []
    simulation.wait(2)
    assert simulation.status("a")["tunnels_down"] == ["c"]
    simulation.wait(30)
    assert caplog.text.count("the tunnel to c is down") == 1


def test_a_stall_of_the_controller_is_no_alarm():
    simulation = Simulation(CONFIG)
    switch = simulation.connect(1, PORTS)
    simulation.wait(5)
    simulation.simulated[switch].dead_peers.add(ip_address("192.0.2.3").packed)
    simulation.site.time_passed(simulation.site.now + 20)
    simulation.settle()
    assert simulation.status("a")["problems"] == []


def test_a_controller_that_is_always_late_still_finds_a_dead_tunnel():
    simulation = Simulation(CONFIG)
    switch = simulation.connect(1, PORTS)
    simulation.wait(5)
    simulation.simulated[switch].dead_peers.add(ip_address("192.0.2.3").packed)
    simulation.wait(3, tick=1.8)
    assert simulation.status("a")["tunnels_down"] == ["c"]


def test_watching_tunnels_costs_the_controller_no_more_for_many_peers():
    def bytes_a_minute(hosts):
        lines = "".join(
            f"  h{n}: {{dpid: {n}, address: 10.0.{n // 256}.{n % 256}}}\n" for n in range(1, hosts + 1)
        )
        simulation = Simulation(
            parse_config(f"hosts:\n{lines}networks: {{red: {{key: 1, ports: '*/red0'}}}}".encode())
        )
        simulation.connect(1, PORTS)
        simulation.wait(3)
        before = simulation.traffic
        for _ in range(6):
            simulation.wait(10)
            # Nor may a stall make work, which would make the next stall.
            simulation.site.time_passed(simulation.site.now + 3)
        assert (simulation.status("h1")["tunnels"], simulation.status("h1")["problems"]) == (hosts - 1, [])
        return simulation.traffic - before

    assert bytes_a_minute(500) < 3 * bytes_a_minute(2)


def test_a_database_that_has_gone_quiet_gives_no_new_port_the_label_of_an_old_one():
    simulation = Simulation(parse_config(JOINING.encode()))
    ports = PORTS | {4: "vnet0"}
    switch = simulation.connect(1, ports)
    row = Interface("", 4, {}, {"stt-network": "red"}, None)
    bridge = Bridge("br0", 1, True, True, False, {"vnet0": row})
    simulation.site.database_changed("a", Database((bridge,), None, simulation.catch_ups["a"]))
    simulation.settle()
    assert "vnet0" in [port["name"] for port in simulation.status("a")["ports"]]
    switch.ports_changed(ports, deleted=4)
    simulation.settle()
    assert switch.in_sync
    assert "vnet0" not in [port["name"] for port in simulation.status("a")["ports"]]


def test_a_name_that_openflow_cuts_does_not_take_the_label_of_its_start():
    name = "x" * 15
    rows = {
        name: Interface("", 1, {}, {"stt-network": "red"}, None),
        f"{name}-new": Interface("", None, {}, {"stt-network": "blue"}, None),
    }
    assert Bridge("br0", 1, True, True, False, rows).labels({1: name, 2: name}) == {1: Label("red")}


def test_files_agree_if_they_mean_the_same():
    def digest(old, new):
        assert old in FILE
        return digest_file(parse_config(FILE.replace(old, new).encode()))

    same = [("192.0.2.1:6653", "192.0.2.2"), ("100", "0x64"), ("a/red0, b/red0", "b/red0, a/red0")]
    assert {digest(*change) for change in same} == {digest_file(CONFIG)}
    different = [
        ("", ""),
        ("100", "101"),
        ("c/red0", "c/red1"),
        ("0.2.3", "0.2.4"),
        ("100", "100, mac_age: 9"),
    ]
    assert len({digest(*change) for change in different}) == len(different)
