"""Prometheus metrics, read from the report at each scrape, and /healthz for a probe."""

from __future__ import annotations

import asyncio
import heapq
import io
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, Final

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from ovs_stt.daemon.accelerator_metrics import accelerator_metrics
from ovs_stt.daemon.report import port_problem
from ovs_stt.daemon.server import MAX_REQUEST_BYTES, Client
from ovs_stt.engine.spec import Address
from ovs_stt.errors import SttError
from ovs_stt.ovs.jsonrpc import ProtocolError

# Scrapes take at most a tenth of a core.
_REST_FOR_EACH_SECOND: Final = 9
# Each peer makes six series, and a flow port may have thousands of peers.
MAX_PEERS: Final = 256
_PORT_COUNTERS: Final = {
    "rx_packets": "Frames received",
    "rx_bytes": "Bytes of the frames received",
    "rx_dropped": "Frames dropped on their way in",
    "tx_packets": "Frames sent",
    "tx_bytes": "Bytes of the frames sent",
    "tx_dropped": "Frames dropped on their way out",
}


def metrics_socket(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        return socket.create_server((str(address), port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise SttError(
            f"cannot serve metrics on {address} port {port} ({cause}): give --metrics another address or port"
        ) from None


class _ReportCollector(Collector):
    def __init__(self, read_report: Callable[[], Mapping[str, Any]]) -> None:
        self._read_report = read_report

    def collect(self) -> Iterator[Metric]:
        report = self._read_report()
        yield InfoMetricFamily("ovs_stt_build", "The daemon's version", {"version": report["version"]})
        for name, meaning, value in (
            ("healthy", "1 while the daemon has no fault", not report["faults"]),
            ("faults", "Faults that `ovs-stt show` lists", len(report["faults"])),
            ("switch_connected", "1 while ovs-vswitchd uses the relay", report["ovs"]["switch_connected"]),
            ("ports", "Ports in service", len(report["ports"])),
            ("peers", "Peers with which frames have been exchanged", len(report["peers"])),
            ("ports_in_error", "Rows of type stt that were refused", len(report["ovs"]["errors"])),
        ):
            yield GaugeMetricFamily(f"ovs_stt_{name}", meaning, value)
        for name, value in report["counters"].items():
            yield CounterMetricFamily(f"ovs_stt_{name}", f"The engine's {name} counter", value)

        drops = CounterMetricFamily("ovs_stt_drops", "Drops by reason", labels=["reason"])
        for reason, count in report["drops"].items():
            drops.add_metric([reason], count)
        yield drops
        yield from _port_metrics(report["ports"])
        yield from _peer_metrics(report["peers"])
        yield from accelerator_metrics(report["accelerator"], MAX_PEERS)


def _port_metrics(ports: list[Mapping[str, Any]]) -> Iterator[Metric]:
    up = GaugeMetricFamily("ovs_stt_port_up", "1 while the port has its device and a path", labels=["port"])
    for port in ports:
        up.add_metric([port["name"]], not port_problem(port))
    yield up
    for name, meaning in _PORT_COUNTERS.items():
        counter = CounterMetricFamily(f"ovs_stt_port_{name}", meaning, labels=["port"])
        for port in ports:
            counter.add_metric([port["name"]], port["counters"][name])
        yield counter


def _peer_metrics(peers: list[Mapping[str, Any]]) -> Iterator[Metric]:
    busiest = heapq.nlargest(MAX_PEERS, peers, key=lambda peer: peer["rx_bytes"] + peer["tx_bytes"])
    for way, verb in (("rx", "received"), ("tx", "sent")):
        for name in (f"{way}_packets", f"{way}_bytes"):
            counter = CounterMetricFamily(f"ovs_stt_peer_{name}", _PORT_COUNTERS[name], labels=["peer"])
            for peer in busiest:
                counter.add_metric([peer["remote"]], peer[name])
            yield counter
        meaning = f"Time since a frame was last {verb}"
        idle = GaugeMetricFamily(f"ovs_stt_peer_{way}_idle_seconds", meaning, labels=["peer"])
        for peer in busiest:
            if peer[f"{way}_idle"] is not None:
                idle.add_metric([peer["remote"]], peer[f"{way}_idle"])
        yield idle


class _BufferedExchange(MetricsHandler):
    """The library's handler on buffers: its own server would spend a thread on each stuck client."""

    def __init__(
        self, request: bytes, registry: CollectorRegistry, read_report: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.registry = registry
        self._read_report = read_report
        self.rfile = io.BytesIO(request)
        self.wfile = self.response = io.BytesIO()
        self.handle_one_request()

    def do_GET(self) -> None:
        if self.path != "/healthz":
            super().do_GET()
        elif self._read_report()["faults"]:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "`ovs-stt show` lists a fault")
        else:
            self.send_response(HTTPStatus.OK)
            self.end_headers()


class Metrics:
    def __init__(self, read_report: Callable[[], Mapping[str, Any]]) -> None:
        self._read_report = read_report
        self._registry = CollectorRegistry()
        self._registry.register(_ReportCollector(read_report))
        ProcessCollector(registry=self._registry)
        self._turn = asyncio.Lock()
        self._rest_until = 0.0

    async def handle_connection(self, client: Client) -> None:
        request = b""
        while b"\n\r\n" not in request and b"\n\n" not in request:
            if not (data := await client.receive()):
                return
            request += data
            if len(request) > MAX_REQUEST_BYTES:
                raise ProtocolError(f"a request is longer than the limit of {MAX_REQUEST_BYTES} bytes")
        # Any user may scrape, and the report takes the engine's lock. So scrapes go in turn, with rests.
        async with self._turn:
            await asyncio.sleep(self._rest_until - time.monotonic())
            response = await asyncio.to_thread(self._scrape, request)
        await client.send(response)

    def _scrape(self, request: bytes) -> bytes:
        started = time.thread_time()
        response = _BufferedExchange(request, self._registry, self._read_report).response.getvalue()
        self._rest_until = time.monotonic() + (time.thread_time() - started) * _REST_FOR_EACH_SECOND
        return response
