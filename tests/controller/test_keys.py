"""Keys that pass from one network to another, and which switch is which host, on simulated switches."""

from ipaddress import ip_address

import pytest

from ovs_stt_controller.config import parse_config
from ovs_stt_controller.policy.admission import Origin
from tests.controller.simulation import Simulation
from tests.controller.site import FILE

pytestmark = pytest.mark.unit

PORTS = {1: "stt0", 2: "red0", 3: "blue0"}
KEY_FREED = FILE.replace("key: 100", "key: 101")
KEY_MOVED = KEY_FREED.replace("0x1122334455667788", "100")


def start(text, switches=None, machine="machine"):
    """`switches` has those that an earlier controller has left, by dpid, and None for one without flows."""
    simulation = Simulation(parse_config(text.encode()), machine)
    for dpid, simulated in (switches or dict.fromkeys((1, 2, 3))).items():
        simulation.connect(dpid, PORTS, simulated)
    simulation.wait(3)
    return simulation


def switches_of(simulation):
    return {switch.dpid: simulated for switch, simulated in simulation.simulated.items()}


def reload(*simulations, text):
    for simulation in simulations:
        simulation.site.config_changed(parse_config(text.encode()))
        simulation.settle()
    for _ in range(7):
        for simulation in simulations:
            simulation.wait(1)


def peers(simulation, network="blue"):
    """Of host a, as the last digits of their addresses."""
    (switch,) = [switch for switch in simulation.site.switches if switch.dpid == 1]
    (own,) = [each for each in switch.plan.networks if each.name == network]
    return [int(peer) % 256 for peer in own.peers]


def test_a_key_that_was_free_in_between_is_held_back_across_restarts():
    first = start(FILE)
    switches = switches_of(first)
    cut_off = switches.pop(3)
    start(KEY_FREED, switches)
    # Host a has restarted too, and learns of the key from b.
    last = start(KEY_MOVED, {1: None, 2: switches[2]})
    assert peers(last) == [2]
    assert "key_held" in last.status("c")["problem_kinds"]
    last.connect(3, PORTS, cut_off)
    assert peers(last) == [2], "its datapath has had no time to follow"
    last.wait(3)
    assert peers(last) == [2, 3]
    fresh = switches_of(start(KEY_MOVED))
    assert {dpid: each.flows.keys() for dpid, each in switches_of(last).items()} == {
        dpid: each.flows.keys() for dpid, each in fresh.items()
    }


def test_a_host_that_is_known_to_lack_the_key_is_not_held_back():
    simulation = start(FILE.replace(", c/red0", ""))
    simulation.site.disconnected(simulation.site.switches[2])
    reload(simulation, text=KEY_MOVED)
    assert peers(simulation) == [2, 3]


def test_a_renamed_network_keeps_its_hosts():
    simulation = start(FILE)
    simulation.site.disconnected(simulation.site.switches[2])
    reload(simulation, text=FILE.replace("red: ", "crimson: "))
    assert peers(simulation, "crimson") == [2, 3]
    assert simulation.status("a")["flows_removed"] == 1, "only the record of the name"


def test_two_controllers_come_to_rest_though_only_one_has_seen_a_host_let_go():
    first = start(FILE, machine="first")
    second = start(FILE, switches_of(first), "second")
    for each in (first, second):
        each.site.disconnected(each.site.switches[2])
    reload(first, second, text=KEY_MOVED)
    assert peers(first) == peers(second) == [2]
    # A simulated switch cannot remove the second controller's outdated notice by itself.
    switches_of(first)[3]._tables[219].clear()
    first.connect(3, PORTS, switches_of(first)[3])
    for _ in range(4):
        reload(first, second, text=KEY_MOVED)
    writes = [each.status(host)["flows_added"] for each in (first, second) for host in "ab"]
    reload(first, second, text=KEY_MOVED)
    assert writes == [each.status(host)["flows_added"] for each in (first, second) for host in "ab"]
    assert peers(first) == peers(second) == [2, 3]


def test_a_host_without_a_dpid_keeps_its_flows_at_a_new_address_and_no_stranger_takes_its_place():
    simulation = start(FILE.replace("dpid: 2, ", ""))
    elsewhere = Origin(ip_address("203.0.113.2"))
    assert simulation.site.find_false_claim(2, elsewhere).name == "b"
    stranger = simulation.connect(9, PORTS, origin=elsewhere)
    assert not simulation.simulated[stranger].flows
    assert "`connects_from: 203.0.113.2`" in simulation.status(None)["problems"][0]

    simulated = switches_of(simulation)[2]
    flows = dict(simulated.flows)
    simulation.site.disconnected(simulation.site.switches[1])
    assert simulation.connect(2, PORTS, simulated, elsewhere).is_gone
    assert (simulated.flows, simulation.status("b")["problem_kinds"][-1]) == (flows, "switch_refused")
