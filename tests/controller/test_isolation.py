"""Tenants stay apart under default settings and mishaps, on real switches and on both datapaths."""

import socket
import struct

import pytest

from tests.controller.site import BROADCAST, TARGET, make_frame, new_mac
from tests.support import wait_until

pytestmark = pytest.mark.kernel_datapath


def for_the_controller():
    """An ARP request and a TCP segment of the kinds that in-band control passes on."""
    head = bytes.fromhex((BROADCAST + new_mac()).replace(":", ""))
    addresses = socket.inet_aton("198.51.100.2"), socket.inet_aton("192.0.2.1")
    arp = struct.pack("!HHHBBH6s4s6x4s", 0x0806, 1, 0x0800, 6, 4, 1, head[6:], *addresses)
    tcp = struct.pack("!HBxH4xBB2x4s4sHH8xB7x", 0x0800, 0x45, 104, 64, 6, *addresses, 1024, 6653, 0x50)
    return [head + packet + make_frame(BROADCAST, BROADCAST)[-64:] for packet in (arp, tcp)]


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
