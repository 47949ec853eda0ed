"""The accelerator's part of the Prometheus metrics."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, Final

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ovs_stt.engine.accelerator.status import PeerState

_PREFIX: Final = "ovs_stt_accelerator"
_LABELS: Final = ("remote", "type", "udp_port")
_COUNTERS: Final = {
    "tx_bytes": "Bytes of the frames sent as STT",
    "rx_bytes": "Bytes of the frames received as STT",
    "fallback_bytes": "Bytes of the large frames sent through the real tunnel",
    "unsupported_packets": "Frames that STT cannot describe, sent through the real tunnel",
}


def accelerator_metrics(accelerator: Mapping[str, Any] | None, max_peers: int) -> Iterator[Metric]:
    if not accelerator:
        return
    yield GaugeMetricFamily(
        f"{_PREFIX}_on", "1 while it has networks to accelerate", bool(accelerator["networks"])
    )
    yield GaugeMetricFamily(
        f"{_PREFIX}_refused", "1 while stt-accelerate is refused", bool(accelerator["error"])
    )
    peers = accelerator["peers"]
    states = Counter(peer["state"] for peer in peers)
    totals = GaugeMetricFamily(f"{_PREFIX}_peers", "Peers in each state", labels=["state"])
    for state in PeerState:
        totals.add_metric([state.value], states[state.value])
    yield totals

    drops = CounterMetricFamily(f"{_PREFIX}_drops", "The accelerator's drops by reason", labels=["reason"])
    for reason, count in accelerator["drops"].items():
        drops.add_metric([reason], count)
    yield drops

    shown = heapq.nlargest(max_peers, peers, key=_interest)
    labelled = [([str(peer[label]) for label in _LABELS], peer) for peer in shown]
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


def _interest(peer: Mapping[str, Any]) -> tuple[bool, int]:
    """Peers on the real tunnel come first, and then the busiest."""
    counters = peer["counters"]
    return peer["state"] == PeerState.FALLBACK, sum(
        counters[f"{way}_bytes"] for way in ("tx", "rx", "fallback")
    )
