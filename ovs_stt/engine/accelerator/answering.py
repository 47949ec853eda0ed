"""Answers the peers' questions, and tells those who hold a lease when it would not be renewed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.layout import Heard, Way
from ovs_stt.engine.accelerator.messages import DRAIN_SECONDS, LEASE_SECONDS, Message, Sockets, Type, Verdict
from ovs_stt.engine.accelerator.status import Peer, Reason
from ovs_stt.protocol import OverlayKind

_MAX_GRANTS: Final = 16384
_FORGET_SECONDS: Final = 600
_VERDICTS: Final = {
    None: Verdict.YES,
    Reason.NOT_LISTED: Verdict.NOT_LISTED,
    Reason.NOT_ALLOWED: Verdict.NOT_LISTED,
    Reason.IPSEC: Verdict.IPSEC,
    Reason.OFF: Verdict.OFF,
}


class _Grant(NamedTuple):
    peer: Peer
    question: Heard
    granted_at: float


class Grants:
    def __init__(self, sockets: Sockets, judge: Callable[[Peer, Way], Reason | None]) -> None:
        """`judge` says why this host takes no STT from that peer."""
        self._sockets = sockets
        self._judge = judge
        self._grants: dict[tuple[Peer, Way], _Grant] = {}
        # The monotonic time after which no peer sends to this host any more.
        self.drained_at = 0.0

    def answer(self, heard: Heard, question: Message) -> Peer | None:
        """Returns the peer, if it has got a lease that it did not have."""
        if question.kind not in (OverlayKind.VXLAN, OverlayKind.GENEVE):
            return None
        peer = Peer(heard.way_back.remote, OverlayKind(question.kind), question.udp_port)
        key = peer, heard.way_back
        is_new = key not in self._grants
        reason = self._judge(peer, heard.way_back)
        if not reason:
            if is_new and len(self._grants) >= _MAX_GRANTS:
                return None
            self._grants[key] = _Grant(peer, heard, time.monotonic())
            self.drained_at = time.monotonic() + DRAIN_SECONDS
        self._send(heard, reason)
        return peer if is_new and not reason else None

    def recheck(self) -> None:
        """After a change on this host."""
        since = time.monotonic() - LEASE_SECONDS
        for key, grant in list(self._grants.items()):
            if grant.granted_at > since and (reason := self._judge(grant.peer, grant.question.way_back)):
                self._send(grant.question, reason)
                self._grants[key] = grant._replace(granted_at=since)

    def forget_idle(self) -> None:
        oldest = time.monotonic() - _FORGET_SECONDS
        self._grants = {key: grant for key, grant in self._grants.items() if grant.granted_at > oldest}

    def holders(self) -> dict[Peer, bool]:
        """The peers that have had a lease, and whether they hold one now."""
        since = time.monotonic() - LEASE_SECONDS
        grants = sorted(self._grants.values(), key=lambda grant: grant.granted_at)
        return {grant.peer: grant.granted_at > since for grant in grants}

    def _send(self, heard: Heard, reason: Reason | None) -> None:
        verdict = _VERDICTS.get(reason, Verdict.NO_DEVICE)
        answer = Message.unpack(heard.message)._replace(type=Type.ANSWER, verdict=verdict)
        self._sockets.send(heard.way_back, heard.source_port, answer)
