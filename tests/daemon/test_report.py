"""The report, its text and its metrics on a host with many peers."""

import asyncio
import socket
import threading
import time
from ipaddress import ip_address

import pytest

from ovs_stt.daemon.metrics import MAX_PEERS, Metrics, _ReportCollector
from ovs_stt.daemon.report import build_report
from ovs_stt.daemon.report_text import render_brief, render_report
from ovs_stt.daemon.server import Client
from ovs_stt.engine.status import EngineStatus, PeerStatus
from ovs_stt.errors import Fault, FaultCode
from tests.support import PATIENCE

pytestmark = pytest.mark.unit

PEERS = 1000
COUNTERS = ("rx_segments", "tx_segments", "tx_tso_frames", "slow_path_segments", "bypassed_frames")


@pytest.fixture
def report():
    first = ip_address("2001:db8::")
    peers = [PeerStatus(first + n, 1, n, 0, 0, 2.5, None) for n in reversed(range(PEERS))]
    status = EngineStatus([], [], [], [], dict.fromkeys(COUNTERS, 0), {}, [], peers)
    return build_report(
        status, {"switch_connected": True, "errors": {}}, [Fault(FaultCode.ENGINE, "something is amiss")]
    )


def test_json_has_every_peer_and_the_text_a_screenful(report):
    assert [peer["rx_bytes"] for peer in report["peers"]] == list(range(PEERS))
    lines = render_report(report, {}).splitlines()
    assert "  peer 2001:db8::1: 1 packet received, 0 sent" in lines
    assert lines[-1].startswith("  and 950 more peers")


def test_metrics_have_only_the_busiest_peers(report):
    metrics = {family.name: family.samples for family in _ReportCollector(lambda: report).collect()}
    assert {sample.value for sample in metrics["ovs_stt_peer_rx_bytes"]} == set(
        range(PEERS - MAX_PEERS, PEERS)
    )
    assert metrics["ovs_stt_peer_tx_idle_seconds"] == []
    assert metrics["ovs_stt_peers"][0].value == PEERS


def test_a_fault_shows_in_every_form(report):
    metrics = {family.name: family.samples for family in _ReportCollector(lambda: report).collect()}
    assert (metrics["ovs_stt_healthy"][0].value, metrics["ovs_stt_faults"][0].value) == (0, 1)
    assert "error: something is amiss" in render_report(report, {})
    assert render_brief(report).startswith("error: something is amiss\n")


def test_scrapes_leave_the_event_loop_free_and_rest_in_between(report):
    """The loop also answers the watchdog, and any local user may scrape."""
    cost, starts, threads = 0.02, [], set()

    def read_report():
        starts.append(time.monotonic())
        threads.add(threading.current_thread())
        until = time.thread_time() + cost
        while time.thread_time() < until:
            pass
        return report

    async def scrape(metrics):
        near, far = socket.socketpair()
        with near:
            far.setblocking(False)
            near.sendall(b"GET /metrics HTTP/1.0\r\nAccept-Encoding: gzip\r\n\r\n")
            await Client(far, metrics.handle_connection).task
            return near.recv(1 << 16)

    async def scrape_twice():
        metrics = Metrics(read_report)
        return await asyncio.wait_for(asyncio.gather(scrape(metrics), scrape(metrics)), PATIENCE)

    assert all(b"200 OK" in page for page in asyncio.run(scrape_twice()))
    assert threading.current_thread() not in threads
    assert starts[1] - starts[0] > 9 * cost


@pytest.mark.parametrize(("faults", "status"), [([], b"200"), (["a thread is stuck"], b"503")])
def test_the_health_page_fails_while_there_is_a_fault(report, faults, status):
    async def fetch():
        near, far = socket.socketpair()
        with near:
            far.setblocking(False)
            near.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            await Client(far, Metrics(lambda: report | {"faults": faults}).handle_connection).task
            return near.recv(4096)

    assert asyncio.run(fetch()).split()[1] == status


def test_the_accelerators_metrics_name_the_peers_on_the_real_tunnel_first(report):
    def peer(number):
        state = "fallback" if number < 10 else "accelerated"
        counters = {"tx_bytes": number, "rx_bytes": 0, "fallback_bytes": 0, "unsupported_packets": 0}
        return {
            "remote": number,
            "type": "vxlan",
            "udp_port": 4789,
            "state": state,
            "reason": None,
            "counters": counters,
        }

    report["accelerator"] = {
        "networks": [],
        "error": None,
        "drops": {},
        "peers": list(map(peer, range(PEERS))),
    }
    families = {family.name: family for family in _ReportCollector(lambda: report).collect()}
    named = {int(sample.labels["remote"]) for sample in families["ovs_stt_accelerator_peer_state"].samples}
    assert named == {*range(10), *range(PEERS - MAX_PEERS + 10, PEERS)}
