"""With any part of the path missing, a frame is dropped. The part comes back."""

import functools
import socket
import struct

import pytest

from ovs_stt.doctor.wide_keys import check_wide_keys
from ovs_stt.linux.tc import Hook
from tests.support import ping, report, stack_counters, wait_until
from tests.support.link_pair import frozen, remove_programs
from tests.support.network import await_switch, devices, probe_frame, send_frame, set_flows
from tests.support.steady_ping import SteadyPing
from tests.support.wide_key_pair import (
    BLUE_KEY,
    HELPER_BRIDGE,
    Listener,
    await_form,
    backing_device,
    helper_device,
)

pytestmark = pytest.mark.guest

DAMAGE = {
    "flows-deleted": f"ovs-ofctl del-flows {HELPER_BRIDGE}",
    "flows-changed": f"ovs-ofctl mod-flows {HELPER_BRIDGE} actions=in_port",
    "helper-ingress": Hook.INGRESS,
    "helper-egress": Hook.EGRESS,
    "lo": "tc qdisc delete dev lo clsact",
}


def broadcast_datagram(port):
    """One that any host would take."""
    udp = struct.pack("!4H", 9, port, 12, 0) + b"leak"
    header = struct.pack("!BBH4xBB2x4B4s", 0x45, 0, 20 + len(udp), 64, 17, 192, 0, 2, 77, b"\xff" * 4)
    checksum = -int.from_bytes(header) % 0xFFFF
    return probe_frame("")[:12] + b"\x08\x00" + header[:10] + checksum.to_bytes(2) + header[12:] + udp


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_missing_part_drops_frames_and_comes_back(pair, damage):
    b = pair.b
    # Red gets every frame that is not whole.
    set_flows(
        b, f"priority=2,tun_id={BLUE_KEY:#x},actions=output:blue", "priority=1,in_port=stt0,actions=red"
    )
    helper = helper_device(b)
    with Listener(b.red) as red, Listener(b.blue) as blue, b.socket(type=socket.SOCK_DGRAM) as host_socket:
        host_socket.bind(("", 0))
        host_socket.setblocking(False)
        frame = broadcast_datagram(host_socket.getsockname()[1])
        blue.await_frame(functools.partial(pair.inject, BLUE_KEY), "before")
        with frozen(b.daemon):
            if isinstance(DAMAGE[damage], Hook):
                remove_programs(b, helper, DAMAGE[damage])
            else:
                b.run(*DAMAGE[damage].split())
            b.switch.appctl("revalidator/purge")
            pair.inject(BLUE_KEY, frame)
            red.await_frame(functools.partial(pair.inject, 7), "narrow keys go on")
            assert not blue.has(frame)
        blue.await_frame(functools.partial(pair.inject, BLUE_KEY), "after")
        assert not red.has(frame)
        with pytest.raises(BlockingIOError):
            host_socket.recv(100)
        # The same frame does reach the host's stack from a device that is meant to pass it on.
        send_frame(pair.a, frame)
        host_socket.settimeout(30)
        assert host_socket.recv(100) == b"leak"
    await_form(b, "tun_id")


def test_a_lasting_fault_is_reported(pair):
    b = pair.b
    b.ip("link set lo down")
    try:
        wait_until(lambda: any("lo is down" in fault for fault in report(b)["faults"]), "the fault")
        assert [finding.id for finding in check_wide_keys(report(b))] == ["wide_keys_dropped"]
    finally:
        b.ip("link set lo up")
    wait_until(lambda: not report(b)["faults"], "the end of the fault")
    assert ["whole, in tun_id" in finding.message for finding in check_wide_keys(report(b))] == [True]
    pair.ping()


def test_real_geneve_enters_neither_the_helper_nor_the_port(pair):
    """Even with the block on their UDP ports flushed."""
    a, b = pair.hosts
    set_flows(b, "in_port=stt0,actions=output:red")
    udp_ports = [int(name.rpartition("_")[2]) for name in (helper_device(b), backing_device(b))]
    dropped = report(b)["drops"]["foreign_carrier_packet"]
    frame = b"\x12" + probe_frame("from the wire")[1:]
    with Listener(b.red) as red, a.socket(type=socket.SOCK_DGRAM) as sender:
        with frozen(b.daemon):
            b.run("nft", "flush", "ruleset")
            arrived = stack_counters(b)["UdpInDatagrams"]
            for port in udp_ports:
                # The reserved byte takes it past the sender's own block.
                sender.sendto(bytes.fromhex("0000 6558 00000701") + frame, (b.address, port))
            wait_until(lambda: stack_counters(b)["UdpInDatagrams"] == arrived + 2, "the packets")
        wait_until(lambda: report(b)["drops"]["foreign_carrier_packet"] == dropped + 2, "the drops")
        assert not red.has(frame)


def test_the_hosts_own_marked_packets_pass_lo(pair):
    b = pair.b
    with b.entered():
        mark = socket.if_nametoindex(backing_device(b))
    with b.socket(type=socket.SOCK_DGRAM) as own:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, mark)
        own.settimeout(30)
        own.bind(("127.0.0.1", 0))
        own.sendto(b"marked", own.getsockname())
        assert own.recv(100) == b"marked"


def test_a_restart_of_the_daemon_loses_nothing(pair):
    a, b = pair.hosts
    helper = helper_device(b)
    with SteadyPing(a.blue, b.blue.address) as pings:
        b.daemon.stop()
        pings.await_answers()
        b.daemon.start()
        await_switch(b)
        await_form(b, "tun_id")
    assert pings.lost == 0
    assert helper_device(b) == helper


def test_the_path_comes_back_with_the_switch(pair):
    a, b = pair.hosts
    b.switch.vswitchd.kill()
    b.switch.vswitchd.start()
    await_switch(b)
    pair.connect()
    ping(a.blue, b.blue.address)


def test_nothing_is_left_when_the_last_flow_port_goes(pair):
    b = pair.b
    b.switch.vsctl("del-port", "stt0")
    try:
        wait_until(
            lambda: not any(name.startswith(("genev", HELPER_BRIDGE)) for name in devices(b)), "the end"
        )
        wait_until(
            lambda: "fw" not in b.run("tc", "filter", "show", "dev", "lo", "ingress").stdout, "no filter"
        )
    finally:
        b.switch.add_stt_port()
    pair.connect()
    pair.ping()


@pytest.mark.optin
def test_cleanup_leaves_nothing(pair):
    b = pair.b
    b.daemon.stop()
    try:
        b.stt("cleanup")
        assert not [name for name in devices(b) if name.startswith(("genev", "stt"))]
        assert "clsact" not in b.run("tc", "qdisc", "show").stdout
        assert b.run("nft", "list", "ruleset").stdout == ""
    finally:
        b.daemon.start()
        await_switch(b)
