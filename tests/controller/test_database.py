"""Hosts whose databases the controller reads: their settings, and ports that join by a label."""

import re
from pathlib import Path

import pytest

from tests.controller.site import BROADCAST, WITH_STATUS, make_frame, new_mac
from tests.support import Capture, wait_until

JOINING = WITH_STATUS + "  green: {key: 300, join: true}\n  grey: {key: 0x400000000, join: true}\n"
LISTED = {"red0": "red", "blue0": "blue"}


@pytest.fixture
def site(site):
    """No host has a dpid in the file."""
    site.reload(site.with_databases(JOINING))
    return site


def label(site, host, port, network):
    site.hosts[host].switch.vsctl("set", "interface", port, f"external_ids:stt-network={network}")


def join(site, host, port, network):
    tenant = site.hosts[host].add_tenant(port)
    label(site, host, port, network)
    site.wait_for_members(host, LISTED | {port: network})
    return tenant


def lose_database(site, host):
    site.serve_database(host, False)
    wait_until(lambda: site.problems(host, "database_unreachable"), "the loss to be reported")


def test_a_port_is_a_member_for_as_long_as_it_has_the_label(site):
    def hosts_sent_to(receivers):
        frame = make_frame(new_mac(), BROADCAST)
        with Capture(site.hosts["a"], "eth0", direction="out") as wire:
            site.expect("a-vm", frame, receivers)
        return sorted(packet[33] for packet in wire.frames() if packet.endswith(frame))

    join(site, "a", "vm", "green")
    on_b = join(site, "b", "vm", "green")
    join(site, "c", "vm", "grey")
    assert hosts_sent_to(["b-vm"]) == [2]
    label(site, "c", "vm", "green")
    site.wait_for_members("c", LISTED | {"vm": "green"})
    assert hosts_sent_to(["b-vm", "c-vm"]) == [2, 3]

    site.hosts["c"].switch.vsctl("remove", "interface", "vm", "external_ids", "stt-network")
    on_b.remove()
    for host in "bc":
        site.wait_for_members(host, LISTED)
    assert hosts_sent_to([]) == []
    site.expect("c-vm", make_frame(new_mac(), BROADCAST), [])


def test_the_manuals_libvirt_hook_labels_the_ports_that_have_a_profile(site):
    manual = (Path(__file__).parents[2] / "docs/controller.md").read_text()
    (hook,) = re.findall(r"#!/bin/sh\n[^`]*", manual)
    host = site.hosts["a"]
    for port, network in [("vnet0", "green"), ("vnet1", "grey")]:
        host.add_tenant(port)
        # As libvirt stores a `profileid`.
        host.switch.vsctl("set", "interface", port, f'external-ids:port-profile="{network}"')
    host.run("sh", "-c", hook, "hook", "guest", "started", "begin", "-")
    site.wait_for_members("a", LISTED | {"vnet0": "green", "vnet1": "grey"})


def test_a_port_that_two_networks_claim_joins_neither(site):
    site.hosts["a"].add_tenant("blue1")
    label(site, "a", "blue1", "green")
    join(site, "b", "vm", "green")
    (problem,) = wait_until(lambda: site.problems("a", "port_refused"), "the report")
    assert "port blue1 is in no network" in problem
    site.wait_for_members("a", LISTED)
    site.expect("a-blue1", make_frame(new_mac(), BROADCAST), [])
    site.expect("b-blue0", make_frame(new_mac(), BROADCAST), ["a-blue0", "c-blue0"])


def test_a_lost_database_changes_no_membership_but_a_deleted_port_leaves(site):
    join(site, "a", "vm", "green")
    old = join(site, "b", "vm", "green")
    switch = site.hosts["b"].switch
    number = switch.vsctl("get", "interface", "vm", "ofport")
    lose_database(site, "b")
    assert site.metric("switch_database_connected", host="b") == 0
    site.controller.restart()
    site.wait_for_members("b", LISTED | {"vm": "green"})
    for status in site.controller.status()["switches"]:
        assert (status["flows_added"], status["flows_removed"]) == (0, 0)
    site.expect("a-vm", make_frame(new_mac(), BROADCAST), ["b-vm"])

    # Another tenant's port takes the name and the number.
    old.remove()
    site.hosts["b"].add_tenant("vm", bridge=None).bridge = "br0"
    switch.add_port("br0", "vm", f"ofport_request={number}", "external_ids:stt-network=grey")
    site.wait_for_members("b", LISTED)
    site.expect("a-vm", make_frame(new_mac(), BROADCAST), [])
    site.serve_database("b")
    site.wait_for_members("b", LISTED | {"vm": "grey"})


def test_a_host_that_the_controller_cannot_reach_stays_in_its_networks(site):
    join(site, "a", "vm", "green")
    join(site, "b", "vm", "green")
    switch = site.hosts["b"].switch
    lose_database(site, "b")
    switch.vsctl("set", "controller", "br0", 'target="tcp:192.0.2.1:6654"')
    site.controller.restart()
    wait_until(lambda: site.switch_status("a")["in_sync"], "the other host")
    assert site.switch_status("a")["flows_removed"] == 0
    site.expect("b-vm", make_frame(new_mac(), BROADCAST), ["a-vm"])
    switch.vsctl("set", "controller", "br0", 'target="tcp:192.0.2.1:6653"')
    site.serve_database("b")


def test_a_bridge_keeps_its_flows_when_its_dpid_changes(site):
    switch = site.hosts["c"].switch
    switch.vsctl("set", "bridge", "br0", "other_config:datapath-id=00000000000000cc")
    wait_until(lambda: (c := site.switch_status("c"))["in_sync"] and c["dpid"].endswith("cc"), "the new dpid")
    assert site.switch_status("c")["flows_removed"] == 0
    switch.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000003")
    wait_until(lambda: site.switch_status("c")["dpid"].endswith("03"), "the old dpid")


@pytest.mark.parametrize(
    ("mistake", "kind", "cause"),
    [
        ("set bridge br0 fail_mode=standalone", "bridge_settings", "fail_mode of br0 is not secure"),
        ("set controller br0 connection_mode=in-band", "bridge_settings", "is in-band"),
        ("set interface stt0 options:remote_ip=flow options:key=100", "stt_port", "the key to flows"),
        (
            "set interface stt0 options:remote_ip=flow options:key=flow options:dst_port=9",
            "stt_port",
            "dst_port=9",
        ),
    ],
    ids=["fail_mode", "connection_mode", "key", "dst_port"],
)
def test_a_wrong_setting_is_reported_with_a_remedy_that_works(site, mistake, kind, cause):
    host = site.hosts["b"]
    host.switch.vsctl(*mistake.split())
    (problem,) = wait_until(lambda: site.problems("b", kind), "the report")
    assert cause in problem
    assert site.metric("problem", host="b", kind=kind) == 1
    if "key" in cause:
        # Blue's frames would leave with red's key.
        site.wait_until_in_sync()
        site.expect("b-blue0", make_frame(new_mac(), BROADCAST), [], hosts="b")
    host.run("sh", "-c", problem.split("`")[1])
    site.wait_until_healthy()
    site.wait_until_in_sync()
    site.expect("b-blue0", make_frame(new_mac(), BROADCAST), ["a-blue0", "c-blue0"])
    host.switch.vsctl("clear", "interface", "stt0", "options")
