"""How long a key that matched no port is reported."""

from contextlib import closing
from ipaddress import ip_address

from ovs_stt.daemon.strays import RECENT_SECONDS, SWEEP_SECONDS, RecentStrays
from ovs_stt.engine import Engine
from ovs_stt.engine.spec import Device, PortSpec
from ovs_stt.engine.status import EngineStatus, Stray
from tests.support import wait_until
from tests.support.network import probe_frame, send_stt


def test_a_stray_goes_when_it_stops_and_returns_when_it_grows():
    now = 0
    recent = RecentStrays(clock=lambda: now)

    def reported(frames):
        stray = Stray(ip_address("192.0.2.2"), ip_address("192.0.2.1"), 7471, 5, frames)
        status = EngineStatus(
            ports=[], paths=[], underlays=[], allow=[], counters={}, drops={}, strays=[stray]
        )
        return recent.select(status) == [stray]

    assert reported(3)
    now += RECENT_SECONDS - 1
    assert reported(3)
    now += 1
    assert not reported(3)
    assert reported(4)


def test_a_stray_that_nobody_asks_about_is_dropped_from_the_engine(make_lab):
    a, b = make_lab().hosts
    now = 0
    recent = RecentStrays(clock=lambda: now)

    def send():
        send_stt(b, a.address, probe_frame("stray"), key=5)
        wait_until(engine.has_strays, "the stray")

    with a.entered(), closing(Engine.start([], [])) as engine:
        assert not engine.set_ports([PortSpec("stt1", "link", Device("stt1"), ip_address(b.address))])
        send()
        while now < RECENT_SECONDS:
            assert engine.has_strays()
            recent.sweep(engine)
            now += SWEEP_SECONDS
        recent.sweep(engine)
        # So the next daemon does not report it either.
        assert not engine.has_strays()
        send()
        assert [stray.key for stray in recent.select(engine.status())] == [5]
