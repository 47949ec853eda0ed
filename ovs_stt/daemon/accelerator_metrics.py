"""The accelerator's part of the Prometheus metrics."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ovs_stt.engine.accelerator.spec import PeerState

_PREFIX: Final = "ovs_stt_accelerator"
_LABELS: Final = ("remote", "type", "udp_port")
_COUNTERS: Final = {
    "tx_bytes": "Bytes of the frames sent as STT",
    "rx_bytes": "Bytes of the frames received as STT",
    "fallback_bytes": "Bytes of the frames sent through the real tunnel",
    "unsupported_packets": "Frames that STT cannot describe, sent through the real tunnel",
}


def accelerator_metrics(accelerator: Mapping[str, Any] | None) -> Iterator[Metric]:
    if not accelerator:
        return
    yield GaugeMetricFamily(
        f"{_PREFIX}_on", "1 while stt-accelerate is in force", bool(accelerator["networks"])
    )
    yield GaugeMetricFamily(f"{_PREFIX}_refused", "1 while its value is refused", bool(accelerator["error"]))
    peers = accelerator["peers"]
    states = Counter(peer["state"] for peer in peers)
    totals = GaugeMetricFamily(f"{_PREFIX}_peers", "Peers in each state", labels=["state"])
    for state in PeerState:
        totals.add_metric([state.value], states[state.value])
    yield totals

    labelled = [([str(peer[label]) for label in _LABELS], peer) for peer in peers]
    family = GaugeMetricFamily(
        f"{_PREFIX}_peer_state", "1 for the peer's state and reason", labels=[*_LABELS, "state", "reason"]
    )
    for labels, peer in labelled:
        family.add_metric([*labels, peer["state"], peer["reason"] or ""], 1)
    yield family
    for name, meaning in _COUNTERS.items():
        counter = CounterMetricFamily(f"{_PREFIX}_peer_{name}", meaning, labels=_LABELS)
        for labels, peer in labelled:
            counter.add_metric(labels, peer["counters"][name])
        yield counter
