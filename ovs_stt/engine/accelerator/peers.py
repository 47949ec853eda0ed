"""The tables that the programs keep about peers: reads them, thins them out, and revokes leases."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from ipaddress import ip_network
from typing import Final

from ovs_stt.engine.accelerator.layout import (
    GRANT,
    LEASE_SECONDS,
    TRAFFIC,
    Lease,
    PeerKey,
    Verdict,
    pack_upcall,
)
from ovs_stt.engine.accelerator.spec import (
    KnownPeer,
    Overlay,
    OverlayCounters,
    OverlayPeer,
    PeerState,
    Reason,
)
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import UpcallKind
from ovs_stt.protocol import OverlayKind

_NANOSECONDS: Final = 10**9
# However many peers are idle, asking them costs no more than this.
_QUESTIONS_AT_ONCE: Final = 20
_FORGET_AFTER_SECONDS: Final = 600
# A question or two may be on their way, or lost.
_RETRIES_TO_FAIL: Final = 3

_OWN_REASONS: Final[dict[int, Reason]] = {
    Verdict.TURNED_OFF: Reason.OFF,
    Verdict.DRAINING: Reason.OFF,
    Verdict.NOT_LISTED: Reason.NOT_LISTED,
    Verdict.OUTSIDE_ALLOW: Reason.NOT_ALLOWED,
    Verdict.COVERED_BY_IPSEC: Reason.IPSEC,
    Verdict.NO_OVERLAY: Reason.NO_DEVICE,
    Verdict.ROUTED_APART: Reason.OTHER_ROUTE,
    Verdict.NOT_ROUTED: Reason.NO_ROUTE,
}
_PEERS_REASONS: Final[dict[int, Reason]] = {
    Verdict.TURNED_OFF: Reason.PEER_OFF,
    Verdict.DRAINING: Reason.PEER_OFF,
    Verdict.NOT_LISTED: Reason.PEER_NOT_LISTED,
    Verdict.COVERED_BY_IPSEC: Reason.PEER_IPSEC,
    Verdict.DAEMON_DOWN: Reason.PEER_DAEMON_DOWN,
    Verdict.OUTDATED: Reason.PEER_DAEMON_DOWN,
    Verdict.NO_OVERLAY: Reason.PEER_NO_DEVICE,
    Verdict.ROUTED_APART: Reason.PEER_OTHER_ROUTE,
    Verdict.NOT_ROUTED: Reason.PEER_OTHER_ROUTE,
}


def _failure(lease: Lease, now: int) -> Reason | None:
    if lease.own_verdict:
        return _OWN_REASONS[lease.own_verdict]
    if now < lease.until:
        return None
    is_unanswered = lease.retries >= _RETRIES_TO_FAIL
    # Small questions and full-size ones take turns, up to 3.2 s apart.
    if is_unanswered and (not lease.answered_at or lease.asked_at - lease.answered_at > 4 * _NANOSECONDS):
        return Reason.NO_ANSWER
    if lease.peers_verdict:
        return _PEERS_REASONS.get(lease.peers_verdict, Reason.PEER_REFUSES)
    if is_unanswered:
        return Reason.TOO_BIG if lease.proven_until < lease.answered_at else Reason.NO_ANSWER
    return None if lease.proven_until else Reason.NOT_ASKED


def _state(overlay: Overlay, leases: list[Lease], now: int) -> tuple[PeerState, Reason | None]:
    """A peer has a lease for each source address and mark. Of those in use, the worst counts."""
    if not leases:
        return PeerState.FALLBACK, Reason.NOT_ASKED
    in_use_since = max(lease.asked_at for lease in leases) - 4 * _NANOSECONDS
    leases = [lease for lease in leases if lease.asked_at >= in_use_since]
    if reason := next(filter(None, (_failure(lease, now) for lease in leases)), None):
        return PeerState.FALLBACK, reason
    state = PeerState.ACCELERATED if any(now < lease.until for lease in leases) else PeerState.IDLE
    lacks_option = overlay.kind is OverlayKind.GENEVE and not all(lease.takes_option for lease in leases)
    return state, Reason.PEER_NO_OPTION if lacks_option else None


class OverlayPeers:
    def __init__(self, datapath: BpfObject, send: Callable[[bytes], None]) -> None:
        self._verdicts, self._leases = datapath["stt_verdicts"], datapath["stt_leases"]
        self._grants, self._traffic = datapath["stt_grants"], datapath["stt_traffic"]
        self._send = send
        self._known: frozenset[KnownPeer] = frozenset()
        self._questions: Iterator[bytes] = iter(())

    def set_known(self, peers: frozenset[KnownPeer]) -> None:
        if peers != self._known:
            self._known = peers
            self._questions = itertools.cycle(
                pack_upcall(UpcallKind.ASK_PEER, each, each.overlay.kind) for each in peers
            )

    def ask_some(self) -> None:
        """The programs pass over those that need no asking."""
        for question in itertools.islice(self._questions, min(len(self._known), _QUESTIONS_AT_ONCE)):
            self._send(question)

    def revoke(self, overlays: Collection[Overlay], otherwise: Verdict = Verdict.ACCEPTED) -> None:
        """Tells the holders of leases that would not be renewed, so that they stop now."""
        granted_since = time.monotonic_ns() - LEASE_SECONDS * _NANOSECONDS
        for packed, grant in self._grants.items():
            granted_at, before, _, behind = GRANT.unpack(grant)
            key = PeerKey.unpack(packed)
            if granted_at > granted_since and (verdict := self._verdict(key, overlays) or otherwise):
                peer = KnownPeer(key.overlay, key.remote, key.local)
                upcall = pack_upcall(UpcallKind.NEW_PATH, peer, OverlayKind.MESSAGE)
                self._send(upcall + before + bytes([verdict]) + behind)
                self._grants.discard(packed)

    def forget_idle(self) -> None:
        oldest = time.monotonic_ns() - _FORGET_AFTER_SECONDS * _NANOSECONDS
        known = {PeerKey(peer.remote, None, peer.overlay) for peer in self._known}
        for key, lease in self._leases.items():
            if Lease.unpack(lease).asked_at < oldest:
                self._leases.discard(key)
        for key, grant in self._grants.items():
            if GRANT.unpack(grant)[0] < oldest:
                self._grants.discard(key)
        for key, values in self._traffic.items():
            if (
                max(row[-1] for row in TRAFFIC.iter_unpack(values)) < oldest
                and PeerKey.unpack(key) not in known
            ):
                self._traffic.discard(key)

    def clear(self) -> None:
        for table in self._leases, self._grants, self._traffic:
            table.replace_all({})

    def describe(self, overlays: Collection[Overlay]) -> list[OverlayPeer]:
        leases: dict[PeerKey, list[Lease]] = {
            PeerKey(each.remote, None, each.overlay): [] for each in self._known
        }
        for key, lease in self._leases.items():
            leases.setdefault(PeerKey.unpack(key)._replace(local=None), []).append(Lease.unpack(lease))
        counters = {
            PeerKey.unpack(key): OverlayCounters(
                *list(map(sum, zip(*TRAFFIC.iter_unpack(values), strict=True)))[:-1]
            )
            for key, values in self._traffic.items()
        }
        now, peers = time.monotonic_ns(), []
        for each in sorted(leases.keys() | counters.keys(), key=lambda key: (key.remote.version, key)):
            refusal = _OWN_REASONS.get(self._verdict(each, overlays))
            state = (
                (PeerState.FALLBACK, refusal) if refusal else _state(each.overlay, leases.get(each, []), now)
            )
            peers.append(
                OverlayPeer(each.remote, each.overlay, *state, counters.get(each, OverlayCounters()))
            )
        return peers

    def _verdict(self, key: PeerKey, overlays: Collection[Overlay]) -> Verdict:
        stored = self._verdicts.get(layout.pack_prefix(ip_network(key.remote)))
        verdict = Verdict(stored[0]) if stored else Verdict.TURNED_OFF
        return verdict or (Verdict.ACCEPTED if key.overlay in overlays else Verdict.NO_OVERLAY)
