"""Tenants stay apart under default settings and mishaps, on real switches and on both datapaths."""

import socket
import struct

import pytest

from tests.controller.site import BROADCAST, TARGET, WITH_STATUS, make_frame, new_mac, sending
from tests.support import wait_until

# Red gives its key to blue.
KEY_MOVED = WITH_STATUS.replace("key: 100", "key: 101").replace("0x1122334455667788", "100")


def for_the_controller():
    """An ARP request and a TCP segment of the kinds that in-band control passes on."""
    head = bytes.fromhex((BROADCAST + new_mac()).replace(":", ""))
    addresses = socket.inet_aton("198.51.100.2"), socket.inet_aton("192.0.2.1")
    arp = struct.pack("!HHHBBH6s4s6x4s", 0x0806, 1, 0x0800, 6, 4, 1, head[6:], *addresses)
    tcp = struct.pack("!HBxH4xBB2x4s4sHH8xB7x", 0x0800, 0x45, 104, 64, 6, *addresses, 1024, 6653, 0x50)
    return [head + packet + make_frame(BROADCAST, BROADCAST)[-64:] for packet in (arp, tcp)]


@pytest.mark.kernel_datapath
def test_a_bridge_with_the_default_settings_keeps_tenants_apart(site):
    host = site.hosts["b"]
    switch = host.switch
    switch.vsctl("del-controller", "br0", "--", "del-fail-mode", "br0")
    switch.vsctl("set-controller", "br0", TARGET)
    wait_until(lambda: site.flows("b"), "the flows")
    wait_until(lambda: "priority=18" not in switch.appctl("bridge/dump-flows", "br0"), "in-band flows to go")
    site.wait_until_in_sync()
    for frame in for_the_controller():
        site.expect("b-red0", frame, ["a-red0", "c-red0"])

    switch.vsctl("set", "controller", "br0", "max_backoff=1000")
    site.controller.kill()
    # In its default mode a bridge gives up after three probe intervals, which are at least 5 s each.
    assert switch.vsctl("get-fail-mode", "br0") == "secure"
    site.expect("b-red0", make_frame(new_mac(), BROADCAST), ["a-red0", "c-red0"])


@pytest.mark.optin
def test_a_bridge_with_the_default_fail_mode_outlasts_a_long_loss_of_the_controller(site):
    switch = site.hosts["b"].switch
    switch.vsctl("del-fail-mode", "br0")
    wait_until(lambda: switch.vsctl("get-fail-mode", "br0"), "the daemon")
    site.controller.kill()

    def seconds_alone():
        status = switch.vsctl("--if-exists", "get", "controller", "br0", "status:sec_since_disconnect")
        is_connected = switch.vsctl("get", "controller", "br0", "is_connected") == "true"
        return 0 if is_connected else int(status.strip('"') or 0)

    wait_until(lambda: seconds_alone() > 17, "the time after which a bridge gives up", 120)
    site.expect("b-red0", make_frame(new_mac(), BROADCAST), ["a-red0", "c-red0"])


def test_the_bridge_of_another_controller_and_a_chosen_value_are_left_alone(site):
    switch = site.hosts["b"].switch
    switch.add_bridge("other")
    switch.vsctl("set-controller", "other", "tcp:192.0.2.1:6654")
    switch.vsctl("set-fail-mode", "br0", "standalone", "--", "clear", "controller", "br0", "connection_mode")
    wait_until(lambda: switch.vsctl("get", "controller", "br0", "connection_mode") != "[]", "the daemon")
    assert [switch.vsctl("get-fail-mode", bridge) for bridge in ("br0", "other")] == ["standalone", ""]
    assert switch.vsctl("get", "controller", "other", "connection_mode") == "[]"
    switch.vsctl("del-br", "other", "--", "set-fail-mode", "br0", "secure")


def test_a_bridge_that_takes_another_hosts_dpid_gets_nothing(site):
    stranger = site.hosts["c"].switch
    site.controller.reload(WITH_STATUS.replace(", c/red0", "").replace("  c:", "  #"))
    wait_until(lambda: not site.all_flows("c"), "the stranger to be cleared")
    log = site.controller.log()
    stranger.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000002")
    try:
        (problem,) = wait_until(lambda: site.problems("b", "switch_refused"), "the report")
        assert "add `connects_from: 192.0.2.3` to host b" in problem
        site.controller.process.wait_for_output(problem)
        assert site.switch_status("b")["connected"]
        assert "host b: disconnected" not in site.controller.log().removeprefix(log)

        site.cut_off("b")
        stranger.appctl("bridge/reconnect", "br0")
        site.expect("c-red0", make_frame(new_mac(), BROADCAST), [])
        site.expect("a-red0", make_frame(new_mac(), BROADCAST), ["b-red0"])
        assert not site.all_flows("c")
        assert not site.switch_status("b")["connected"]
    finally:
        stranger.vsctl("set", "bridge", "br0", "other_config:datapath-id=0000000000000003")
        site.cut_off("b", False)


def test_a_switch_at_a_new_address_keeps_its_flows_until_the_file_names_that(site):
    elsewhere = WITH_STATUS.replace("dpid: 3, address: 192.0.2.3", "dpid: 3, address: '2001:db8::3'")
    elsewhere = elsewhere.replace(", c/red0", "").replace('"*/blue*"', "c/blue0")
    flows = site.flows("c").keys()
    site.controller.reload(elsewhere)
    wait_until(lambda: site.problems("c", "switch_refused"), "the report")
    assert site.flows("c").keys() == flows
    site.reload(elsewhere.replace("dpid: 3", "dpid: 3, connects_from: [192.0.2.33, 192.0.2.3]"))
    assert not site.problems("c", "switch_refused")


@pytest.mark.parametrize(
    "restarts",
    [False, pytest.param(True, marks=pytest.mark.optin)],
    ids=["reload", "restart"],
)
def test_a_key_that_moves_joins_no_tenants_while_a_host_is_cut_off(site, restarts):
    site.cut_off("c")
    try:
        if restarts:
            site.controller.kill()
            site.controller.path.write_text(KEY_MOVED)
            site.controller.start()
        else:
            site.controller.reload(KEY_MOVED)
        wait_until(lambda: all(site.switch_status(host)["in_sync"] for host in "ab"), "the other hosts")
        if restarts:
            site.controller.restart()
            wait_until(lambda: all(site.switch_status(host)["in_sync"] for host in "ab"), "them again")
            assert site.switch_status("a")["flows_removed"] == 0
        site.purge_datapaths()
        site.expect("c-red0", make_frame(new_mac(), BROADCAST), [])
        site.expect("a-blue0", make_frame(new_mac(), BROADCAST), ["b-blue0"])
        site.expect("a-red0", make_frame(new_mac(), BROADCAST), ["b-red0"])
        (problem,) = site.problems("c", "key_held")
        assert "holds back key 100" in problem
    finally:
        site.cut_off("c", False)
    site.wait_until_in_sync()
    for colour in ("red0", "blue0"):
        site.expect(f"c-{colour}", make_frame(new_mac(), BROADCAST), [f"a-{colour}", f"b-{colour}"])


def test_two_networks_swap_their_keys_under_traffic_and_no_frame_crosses(site):
    swapped = WITH_STATUS.replace("0x1122334455667788", "100").replace("100", "0x1122334455667788", 1)
    frame = make_frame(new_mac(), BROADCAST)
    with site.watching() as received, sending(site["a-red0"], frame):
        wait_until(lambda: received(frame), "the first frames")
        site.reload(swapped)
        site.flush("a-red0", received)
    assert received(frame).keys() == {"b-red0", "c-red0"}
    site.expect("a-blue0", make_frame(new_mac(), BROADCAST), ["b-blue0", "c-blue0"])
