"""Each stated limit holds, and going past it gets its reason."""

from ipaddress import ip_address, ip_network

import pytest

from ovs_stt.engine import Engine
from ovs_stt.engine.spec import FLOW, MAX_PORTS, MetadataBacking, PortSpec
from ovs_stt.engine.tables.layout import PathKey, SenderKey
from ovs_stt.engine.underlay import paths, senders
from ovs_stt.errors import SttError
from ovs_stt.vport.userspace.devices import backing
from tests.support import can_ping, ping, wait_until
from tests.support.link_pair import DEVICE, FAR, connect, tables_of, totals
from tests.support.network import probe_frame, send_stt


def test_one_port_too_many_is_refused_until_another_goes(engine):
    # Backing ports, which need no device each.
    *ports, last = (
        PortSpec(f"p{key}", "ovs", backing(1 + key, False), FLOW, in_key=key) for key in range(MAX_PORTS + 1)
    )
    assert engine.set_ports(ports) == {}
    with pytest.raises(SttError, match="limit of 4096 STT ports"):
        engine.set_port(last)
    engine.remove_ports(["p0"])
    engine.set_port(last)


def test_the_longest_allow_list_and_a_longer_one(make_lab):
    allow = [ip_network(f"2001:db8:{number:x}::/48") for number in range(senders.MAX_ALLOWED + 1)]
    with make_lab(hosts=1).hosts[0].entered():
        Engine.start(allow[1:], []).close()
        with pytest.raises(SttError, match="at most 4096 prefixes"):
            Engine.start(allow, [])


def test_the_oldest_peer_gives_way_and_is_looked_up_again(engine, monkeypatch):
    for module in paths, senders:
        monkeypatch.setattr(module, "MAX_LEARNED", 4)
    a, b = engine.lab.hosts
    engine.set_port(PortSpec("flow0", "link", MetadataBacking("flow0", create=True), FLOW, in_key=FLOW))
    sources = [f"192.0.2.{number}" for number in (*range(100, 110), 100)]
    for count, source in enumerate(sources, 1):
        send_stt(b, a.address, probe_frame("hello"), source=source)
        wait_until(lambda: engine.port_status("flow0").counters.rx_packets == count, source)  # noqa: B023
        with engine._lock:
            engine._peers.learn_path(PathKey(ip_address(source), None, 0, 7471))
    with tables_of(a) as tables:
        heard = {str(SenderKey.unpack(key).remote) for key, _ in tables["stt_senders"].items()}
    assert heard == {str(path.remote) for path in engine.status().paths} == set(sources[-4:])


def test_a_frame_beyond_the_receiving_ports_mtu_is_counted(lab):
    a, b = lab.hosts
    connect(lab)
    a.ip(f"link set {DEVICE} mtu 9000")
    before = totals(b)["too_big"]
    assert not can_ping(a, FAR[0], size=4000, timeout=0.2)
    assert totals(b)["too_big"] > before
    ping(a, FAR[0], size=1472)
