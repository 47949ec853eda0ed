"""Finds dead tunnels, at a cost to the controller that does not grow with the number of peers.

Once a second the controller hands each switch one frame, and a flow copies it to every peer. A flow
of the peer sends it back, and the switch learns each answer as a flow that soon expires. The
controller only counts those flows, and lists them when their number changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Final

from ..config import Address, Config
from ..openflow import messages
from ..openflow.actions import apply, learn, move, output, resubmit, set_field
from ..openflow.fields import ETH_DST, IN_PORT, METADATA, TUN_DST, TUN_ID, TUN_SRC, parse_fields
from ..openflow.messages import Flow, Message
from ..openflow.stt_port import ESCAPE
from .conversation import Conversation
from .layout import ADMIT_PRIORITY, ANSWER_COOKIE, OWNER_MASK, Table
from .plan import Plan

# Seconds without an answer. One lost probe is no alarm.
TIMEOUT: Final = 3
# One tunnel may return in the very second in which another fails, which leaves the count as it was.
_RELIST_INTERVAL: Final = 15.0
# A socket of the userspace datapath holds about 250 small packets, so a switch with many peers sends
# its probes in bursts, some time apart.
BURSTS: Final = 4
_PEERS_PER_FLOW: Final = 125
_MAX_ANSWERS: Final = 65536
_REQUEST: Final = 0x025354540001
_ANSWER: Final = 0x025354540002
_LOCAL_ETHERTYPE: Final = b"\x88\xb5"
_FRAME: Final = (_REQUEST.to_bytes(6) + _ANSWER.to_bytes(6) + _LOCAL_ETHERTYPE + b"ovs-stt probe").ljust(
    60, b"\0"
)


def choose_key(config: Config) -> int:
    """The highest narrow key that no tenant has."""
    taken = {network.key for network in config.networks.values()}
    return next(key for key in range(ESCAPE - 1, 0, -1) if key not in taken)


def build_flows(plan: Plan) -> Iterator[Flow]:
    if plan.host is None or plan.stt_port is None:
        return
    source, destination = TUN_SRC[plan.host.address.version], TUN_DST[plan.host.address.version]
    is_probe = IN_PORT.equals(plan.stt_port) + TUN_ID.equals(plan.probe_key)
    # Whoever asks is answered: the answer shows a host the address that it really sends from.
    send_back = apply(
        set_field(ETH_DST, _ANSWER),
        move(source, destination),
        set_field(source, 0),
        output(messages.ARRIVAL_PORT),
    )
    yield Flow(Table.CLASSIFY, ADMIT_PRIORITY, is_probe + ETH_DST.equals(_REQUEST), send_back)
    note = learn(
        Table.ANSWERS, ANSWER_COOKIE, [source, destination], hard_timeout=TIMEOUT, limit=_MAX_ANSWERS
    )
    yield Flow(Table.CLASSIFY, ADMIT_PRIORITY, is_probe + ETH_DST.equals(_ANSWER), apply(note))
    for start in _batches(plan):
        peers = plan.peers[start : start + _PEERS_PER_FLOW]
        to_peers = (set_field(destination, int(peer)) + output(plan.stt_port) for peer in peers)
        yield Flow(
            Table.SEND_PROBES, 1, METADATA.equals(start), apply(set_field(TUN_ID, plan.probe_key), *to_peers)
        )


def _batches(plan: Plan) -> range:
    return range(0, len(plan.peers), _PEERS_PER_FLOW)


@lru_cache(maxsize=4096)
def _field_value(field: bytes) -> int:
    return next(iter(parse_fields(field).values()), 0)


class Tunnels:
    """What one switch's probes show."""

    def __init__(self) -> None:
        self.down: list[Address] = []
        # The address at which answers arrive, if that is not the one in the file.
        self.other_source: Address | None = None
        self.probes: list[Message] = []
        self._own: Address | None = None
        self._peers: dict[int, Address] = {}
        self._probed_since: dict[int, float] = {}  # the peers with no verdict yet
        self._answering: set[int] = set()
        self._count: int | None = None
        self._listed_at = 0.0

    @property
    def count(self) -> int:
        return len(self._peers)

    def follow(self, plan: Plan) -> None:
        is_able = plan.host is not None and plan.stt_port is not None
        peers = {int(peer): peer for peer in plan.peers} if is_able else {}
        self._own = plan.host.address if plan.host else None
        self._probed_since = {
            peer: self._probed_since.get(peer, float("inf"))
            for peer in peers
            if peer in self._probed_since or peer not in self._peers
        }
        self._peers, self._count = peers, None
        self.down = [peer for peer in self.down if int(peer) in peers]
        self.other_source = self.other_source if peers else None
        self.probes = [
            messages.packet_out(set_field(METADATA, start) + resubmit(Table.SEND_PROBES), _FRAME)
            for start in (_batches(plan) if is_able else ())
        ]

    def probes_sent(self, now: float) -> None:
        for peer, since in self._probed_since.items():
            self._probed_since[peer] = min(since, now)

    def restart_clock(self) -> None:
        """After a time without probes, answers have expired through no fault of the tunnels."""
        down = set(map(int, self.down))
        self._probed_since = {peer: float("inf") for peer in self._peers if peer not in down}

    def check(self, now: float) -> Conversation[None]:
        replies = yield [messages.count_flows(ANSWER_COOKIE, OWNER_MASK, Table.ANSWERS)]
        _, count = messages.parse_counts(replies)
        has_changed = count != self._count or (bool(self.down) and now - self._listed_at > _RELIST_INTERVAL)
        if has_changed or not self._answering.issuperset(self._probed_since):
            replies = yield [messages.list_flows(ANSWER_COOKIE, OWNER_MASK, Table.ANSWERS)]
            self._listed_at = now
            self._read([flow.match for flow in messages.parse_flows(replies)])
            self._probed_since = {
                peer: since
                for peer, since in self._probed_since.items()
                if peer not in self._answering and now - since < TIMEOUT - 0.5
            }
            silent = self._peers.keys() - self._answering - self._probed_since.keys()
            self.down = [self._peers[peer] for peer in sorted(silent)]
        else:
            # No answer has expired. Listing them all after a stall would bring on the next one.
            self._probed_since = {}

    def _read(self, matches: list[bytes]) -> None:
        # A dead host makes every switch list all its peers, so this is kept quick: a match is the
        # source and then the destination, which are equally long.
        self._count = len(matches)
        self._answering = {_field_value(match[: len(match) // 2]) for match in matches}
        self.other_source = next(self._other_sources({match[len(match) // 2 :] for match in matches}), None)

    def _other_sources(self, destinations: Iterable[bytes]) -> Iterator[Address]:
        for field in sorted(destinations):
            if self._own and field.startswith(TUN_DST[self._own.version].header):
                address = type(self._own)(_field_value(field))
                # The userspace datapath shows some local addresses as a link-local one.
                if address != self._own and not address.is_link_local:
                    yield address
