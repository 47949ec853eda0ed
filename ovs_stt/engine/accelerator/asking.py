"""Proves the ways to the peers, and so earns the leases under which the programs send STT.

A source port is proved by a small and a full-size question, since it picks one of the network's paths,
and a firewall that checks sequence numbers passes only frames of one length. Traffic prompts the
questions, so an idle peer costs nothing.
"""

from __future__ import annotations

import math
import random
import secrets
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Final

from ovs_stt.engine.accelerator.layout import SOURCE_PORTS, LeaseKey, Proof, Usage, pack_lease
from ovs_stt.engine.accelerator.messages import (
    FIRST_SOURCE_PORT,
    LEASE_SECONDS,
    SMALLEST,
    Message,
    Sockets,
    Type,
    Verdict,
)
from ovs_stt.engine.accelerator.status import Peer, PeerState, Reason
from ovs_stt.linux.libbpf import Map

_RENEWAL_SECONDS: Final = 0.9
# Doubles with each round that proves nothing.
_FIRST_RETRY_SECONDS: Final = 0.1
_MAX_DOUBLINGS: Final = 5
# One or two may be on their way, or lost.
_ROUNDS_TO_FAIL: Final = 3
# A source port or a segment size stays proved for so long after its last use.
_IN_USE_SECONDS: Final = 10
_FORGET_SECONDS: Final = 600
# For how long the programs leave a flow alone that finds no proof.
_PAUSE_WHILE_ASKING, _PAUSE_AFTER_FAILURE = 0.1, 1.0
# Bounds the daemon's work. With many busy peers, each gets fewer source ports.
_MAX_PORTS_IN_USE: Final = 512
_ECN_MASK: Final = 0x03
# The lease's secret, which keeps out answers from those who cannot see the questions; when it was asked;
# its slot; its size.
_ECHO: Final = struct.Struct("=8sdII")
_PEERS_REASONS: Final[dict[int, Reason]] = {
    Verdict.OFF: Reason.PEER_OFF,
    Verdict.NOT_LISTED: Reason.PEER_NOT_LISTED,
    Verdict.IPSEC: Reason.PEER_IPSEC,
    Verdict.NO_DEVICE: Reason.PEER_NO_DEVICE,
}


@dataclass
class _Port:
    used_at: float
    due: float = 0.0
    # By size: when the last question was asked that got a yes.
    answered: dict[int, float] = field(default_factory=dict)

    def proof(self, now: float) -> Proof:
        """The lease counts from the question, so a late answer cannot outlast the peer's draining."""
        self.answered = {size: at for size, at in self.answered.items() if now < at + LEASE_SECONDS}
        size = max(self.answered, default=SMALLEST)
        if size == SMALLEST or SMALLEST not in self.answered:
            return Proof()
        return Proof(min(self.answered[size], self.answered[SMALLEST]) + LEASE_SECONDS, size)


@dataclass
class _Lease:
    key: LeaseKey
    last_usage: Usage
    used_at: float
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(8))
    ports: dict[int, _Port] = field(default_factory=dict)
    # When each segment size was last wanted.
    sizes: dict[int, float] = field(default_factory=dict)
    # Since some port was last proved.
    rounds: int = 0
    has_small_answer: bool = False
    peers_reason: Reason | None = None
    refused_at: float = 0.0

    def proofs(self, now: float) -> dict[int, Proof]:
        return {slot: proof for slot, port in self.ports.items() if (proof := port.proof(now)).until}

    def failure(self) -> Reason | None:
        """Of a lease with no proof. None if its last round succeeded."""
        if self.rounds >= _ROUNDS_TO_FAIL:
            return self.peers_reason or (Reason.TOO_BIG if self.has_small_answer else Reason.NO_ANSWER)
        return self.peers_reason or (Reason.NOT_ASKED if self.rounds else None)


class Leases:
    def __init__(self, table: Map, sockets: Sockets, judge: Callable[[LeaseKey], Reason | None]) -> None:
        """`judge` says why this host must not send STT that way."""
        self._table = table
        self._sockets = sockets
        self._judge = judge
        self._leases: dict[bytes, _Lease] = {}
        self._by_secret: dict[bytes, _Lease] = {}
        self._in_use: dict[bytes, _Lease] = {}
        self._unwritten: set[bytes] = set()

    def note_usage(self, usage: Usage) -> Peer | None:
        """Returns the peer, if this way to it is new."""
        now, key = time.monotonic(), usage.packed_key
        is_new = key not in self._leases
        if is_new:
            if len(self._leases) >= self._table.capacity:
                return None
            lease = self._leases[key] = _Lease(LeaseKey.unpack(key), usage, now)
            self._by_secret[lease.secret] = lease
        lease = self._leases[key]
        lease.last_usage, lease.used_at = usage, now
        if key not in self._in_use and len(self._in_use) >= _MAX_PORTS_IN_USE:
            lease.rounds = max(lease.rounds, 1)
            self._write(lease, _PAUSE_AFTER_FAILURE)
        else:
            self._in_use[key] = lease
            self._want(lease, usage, now)
        return lease.key.peer if is_new else None

    def note_answer(self, answer: Message) -> None:
        secret, asked_at, slot, size = _ECHO.unpack(answer.echo)
        lease, now = self._by_secret.get(secret), time.monotonic()
        if not lease or not asked_at <= now:
            return
        if answer.verdict != Verdict.YES:
            lease.peers_reason = _PEERS_REASONS.get(answer.verdict, Reason.PEER_REFUSES)
            lease.refused_at = now
            self._forget_proofs(lease)
        # A revocation may have overtaken a yes.
        elif (port := lease.ports.get(slot)) and asked_at > lease.refused_at:
            port.answered[size] = max(asked_at, port.answered.get(size, 0))
            lease.peers_reason, lease.has_small_answer = None, lease.has_small_answer or size == SMALLEST
            if port.proof(now).until:
                lease.rounds, port.due = 0, min(port.due, asked_at + _RENEWAL_SECONDS)
                self._unwritten.add(lease.last_usage.packed_key)

    def recheck(self) -> None:
        """After a change on this host."""
        for lease in self._in_use.values():
            if self._judge(lease.key):
                self._forget_proofs(lease)
        self.flush()

    def ask(self) -> float:
        """Sends the questions that are due, and returns the monotonic time at which more will be."""
        now = time.monotonic()
        for key, lease in list(self._in_use.items()):
            if min((port.due for port in lease.ports.values()), default=0) <= now:
                self._ask_round(lease, now)
                self._unwritten.add(key)
            if not lease.ports:
                del self._in_use[key]
        self.flush()
        dues = (port.due for lease in self._in_use.values() for port in lease.ports.values())
        return min(dues, default=math.inf)

    def flush(self) -> None:
        """Writes the changed leases. That also has the programs report their next use."""
        while self._unwritten:
            lease = self._leases[self._unwritten.pop()]
            is_hopeful = lease.failure() in (None, Reason.NOT_ASKED) and not self._judge(lease.key)
            self._write(lease, _PAUSE_WHILE_ASKING if is_hopeful else _PAUSE_AFTER_FAILURE)

    def forget_idle(self) -> None:
        oldest = time.monotonic() - _FORGET_SECONDS
        for key, lease in list(self._leases.items()):
            if lease.used_at < oldest:
                self._table.discard(key)
                del self._leases[key], self._by_secret[lease.secret]
            elif key not in self._in_use:
                self._unwritten.add(key)

    def states(self) -> Iterator[tuple[Peer, PeerState, Reason | None]]:
        """One for each peer. Of the ways to it that were last in use, the worst counts."""
        now = time.monotonic()
        by_peer: dict[Peer, list[_Lease]] = {}
        for lease in self._leases.values():
            by_peer.setdefault(lease.key.peer, []).append(lease)
        for peer, leases in by_peer.items():
            recent = max(lease.used_at for lease in leases) - LEASE_SECONDS
            leases = [lease for lease in leases if lease.used_at >= recent]
            unproved = [lease for lease in leases if not lease.proofs(now)]
            reason = next(filter(None, (self._judge(each.key) or each.failure() for each in unproved)), None)
            state = PeerState.ACCELERATED if len(unproved) < len(leases) else PeerState.IDLE
            yield peer, PeerState.FALLBACK if reason else state, reason

    def _want(self, lease: _Lease, usage: Usage, now: float) -> None:
        if usage.segment_size > max(lease.sizes, default=0):
            for port in lease.ports.values():
                port.due = now
        lease.sizes[usage.segment_size] = now
        if usage.slot in lease.ports or len(lease.ports) < _MAX_PORTS_IN_USE // len(self._in_use):
            lease.ports.setdefault(usage.slot, _Port(now)).used_at = now

    def _ask_round(self, lease: _Lease, now: float) -> None:
        oldest = now - _IN_USE_SECONDS
        lease.ports = {slot: port for slot, port in lease.ports.items() if port.used_at > oldest}
        lease.sizes = {size: at for size, at in lease.sizes.items() if at > oldest}
        if not lease.ports or not lease.sizes:
            lease.ports.clear()
            return
        if self._judge(lease.key):
            for port in lease.ports.values():
                port.due = now + _RENEWAL_SECONDS
            return
        proofs = lease.proofs(now)
        interval = _RENEWAL_SECONDS
        if not proofs:
            interval = _FIRST_RETRY_SECONDS * 2 ** min(lease.rounds, _MAX_DOUBLINGS)
            if lease.rounds and not lease.peers_reason:
                # The flows' own ports may all lie on a bad path. Another can be borrowed.
                lease.ports.setdefault(random.randrange(SOURCE_PORTS), _Port(oldest + LEASE_SECONDS))
            if lease.rounds >= _ROUNDS_TO_FAIL and not any(port.answered for port in lease.ports.values()):
                lease.has_small_answer = False
            if now > lease.refused_at + 2 * interval:
                lease.peers_reason = None
            lease.rounds += 1
        for slot, port in lease.ports.items():
            # Those that are nearly due join in, so that a lease wakes the daemon once.
            if port.due <= now + interval / 2 or not proofs:
                port.due = now + interval
                self._ask_port(lease, slot, proofs.get(slot), now)

    def _ask_port(self, lease: _Lease, slot: int, proof: Proof | None, now: float) -> None:
        """A size that fails must not take the smaller ones with it."""
        largest, smallest = max(lease.sizes), min(lease.sizes)
        sizes = {SMALLEST, largest, largest if proof and proof.segment_size >= largest else smallest}
        peer, usage = lease.key.peer, lease.last_usage
        for size in sorted(sizes):
            echo = _ECHO.pack(lease.secret, now, slot, size)
            question = Message(Type.QUESTION, 0, peer.kind, peer.udp_port, echo)
            port = FIRST_SOURCE_PORT + slot
            self._sockets.send(lease.key.way, port, question, size, usage.tos & ~_ECN_MASK, usage.ttl)

    def _forget_proofs(self, lease: _Lease) -> None:
        for port in lease.ports.values():
            port.answered.clear()
        self._unwritten.add(lease.last_usage.packed_key)

    def _write(self, lease: _Lease, pause_seconds: float) -> None:
        self._table.put(
            lease.last_usage.packed_key, pack_lease(lease.proofs(time.monotonic()), pause_seconds)
        )
