"""From the released accelerator, which was part of the ports' engine, to this one."""

import pytest

from tests.support import released, wait_until
from tests.support.overlay import UNDERLAY, BulkFlow, accelerator, count, programs_on, states
from tests.support.steady_ping import SteadyPing

pytestmark = [pytest.mark.guest("13"), pytest.mark.optin, pytest.mark.timeout(900)]


def test_one_host_after_the_other_under_traffic(make_lab, released_version):
    lab = make_lab()
    a, b = lab.hosts

    def start(host):
        (peer,) = set(lab.hosts) - {host}
        host.switch.database.start()
        host.daemon.start(env={"PYTHONPATH": str(released.FOLDER)})
        host.switch.start("system")
        host.switch.add_bridge("br0")
        host.switch.add_port("br0", "gnv0", "type=geneve", f"options:remote_ip={peer.address}")
        host.switch.vsctl("set", "open_vswitch", ".", f'other_config:stt-accelerate="{UNDERLAY}"')
        return host.add_tenant("vm", f"10.0.0.{host.number}/24", mtu=1400)

    near, far = lab.each(start)
    with SteadyPing(near, far.address) as pings, BulkFlow(near, far, far.address) as flow:
        wait_until(lambda: count(a, "tx_bytes") > 500_000, "the released accelerator")
        b.daemon.stop()
        b.daemon.start()
        # A released host and a new one use the real tunnel.
        wait_until(lambda: states(a) <= {"no_answer", "peer_daemon_down"}, "the real tunnel")
        flow.await_progress()
        a.daemon.kill()
        a.daemon.start()
        wait_until(lambda: count(a, "tx_bytes") > 500_000, "the new accelerator")
    assert (flow.lost, pings.lost) == (0, 0)
    for host in a, b:
        wait_until(lambda host=host: accelerator(host)["devices"] == ["genev_sys_6081"], "the helper to go")
        assert programs_on(host, "genev_sys_6081") == 1
