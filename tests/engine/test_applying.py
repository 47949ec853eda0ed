"""`Engine.apply` makes an owner's ports what is wanted, and keeps trying those that it cannot."""

import socket
from ipaddress import ip_address

import pytest

from ovs_stt.engine.spec import Device, PortSpec
from ovs_stt.linux import tc
from tests.support import wait_until
from tests.support.network import probe_frame, send_stt


def switch_port(name, key, remote="192.0.2.2"):
    return PortSpec(name, "ovs", Device(name, switch_only=True), ip_address(remote), in_key=key, out_key=key)


def device_names():
    return {name for _, name in socket.if_nameindex()}


def receiver_of(engine, key):
    a, b = engine.lab.hosts

    def counts():
        return {port.spec.name: port.counters.rx_packets for port in engine.status().ports}.items()

    before = counts()
    send_stt(b, a.address, probe_frame("hello"), key=key)
    ((name, _),) = wait_until(lambda: counts() - before, "the frame")
    return name


def test_ports_that_are_no_longer_wanted_go_and_another_owners_stay(engine):
    link = PortSpec("mine", "link", Device("mine"), ip_address("192.0.2.2"), in_key=9)
    engine.set_port(link)
    assert engine.apply("ovs", [switch_port("p0", 0), switch_port("p1", 1)]) == {}
    assert engine.apply("ovs", [switch_port("p1", 1)]) == {}
    assert engine.ports().keys() == {"mine", "p1"}
    assert "p0" not in device_names()


@pytest.mark.parametrize("keys", [(1, 0, 2), (1, 2, 0), (1, 2, 3)])
def test_ports_pass_their_keys_on_and_keep_their_devices(engine, keys):
    engine.apply("ovs", [switch_port(f"p{key}", key) for key in range(3)])
    devices = socket.if_nameindex()
    assert engine.apply("ovs", [switch_port(f"p{number}", key) for number, key in enumerate(keys)]) == {}
    assert socket.if_nameindex() == devices
    assert [receiver_of(engine, key) for key in keys] == ["p0", "p1", "p2"]


def test_a_port_edited_into_a_clash_stops_and_the_other_goes_on(engine):
    engine.apply("ovs", [switch_port("p0", 0), switch_port("p1", 1)])
    refusals = engine.apply("ovs", [switch_port("p0", 1), switch_port("p1", 1)])
    assert refusals.keys() == {"p0"}
    assert engine.ports().keys() == {"p1"}
    assert receiver_of(engine, 1) == "p1"


@pytest.mark.parametrize("obstacle", ["port", "device", "policy"])
def test_a_refused_port_comes_once_the_obstacle_has_gone(engine, obstacle):
    host, news = engine.lab.hosts[0], []
    if obstacle == "port":
        engine.set_port(PortSpec("mine", "link", Device("mine"), ip_address("192.0.2.2")))
    else:
        host.ip(
            "link add p0 type bridge"
            if obstacle == "device"
            else "xfrm policy add dst 192.0.2.2 dir out action block"
        )
    assert engine.apply("ovs", [switch_port("p0", 0)]).keys() == engine.refusals("ovs").keys() == {"p0"}
    engine.subscribe(lambda: news.append(engine.refusals("ovs")))
    host.ip({"port": "link delete mine", "device": "link delete p0", "policy": "xfrm policy flush"}[obstacle])
    wait_until(lambda: {} in news, "the news that nothing is refused")
    assert receiver_of(engine, 0) == "p0"


def test_a_device_that_cannot_be_guarded_is_removed(engine, monkeypatch):
    def refuse(*_, **__):
        raise OSError(12, "no memory")

    before = device_names()
    monkeypatch.setattr(tc, "add_qdisc", refuse)
    assert "no memory" in str(engine.set_ports([switch_port("p0", 0)])["p0"])
    assert device_names() == before
