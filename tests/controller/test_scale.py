"""The benchmark's row, at a small size."""

import io

from ovs_stt.bench import controller_scale
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.settings import Settings


def test_the_row_times_until_every_port_and_peer_has_its_flows(monkeypatch):
    sites, make_site = [], controller_scale.make_site
    monkeypatch.setattr(controller_scale, "HOSTS", 20)
    monkeypatch.setattr(controller_scale, "NETWORKS", 50)
    monkeypatch.setattr(
        controller_scale, "make_site", lambda *size: sites.append(make_site(*size)) or sites[-1]
    )
    (result,) = controller_scale.measure(Settings(rounds=1), Progress(1, io.StringIO()))
    assert [series.contender for series in result.series] == ["5 networks", "50 networks"]
    for site, networks in zip(sites, (5, 50), strict=True):
        # Table 206 delivers to each location: on each of a network's 10 hosts, one port and 9 peers.
        delivering = [flow for switch in site.switches for flow in switch.flows.values() if flow[16] == 206]
        assert len(delivering) == networks * 10 * 10 + len(site.switches)
