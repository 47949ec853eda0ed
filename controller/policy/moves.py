"""Makes the switches forget an address whose port has gone elsewhere.

A port that sends something after its move teaches the switches by itself. Frames to a silent one would
go to its old host until mac_age had passed. Once its address is forgotten they are flooded, and arrive.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from itertools import takewhile
from typing import Final, NamedTuple

from ..config import Address, Host
from ..openflow import messages
from ..openflow.messages import FlowEntry
from .conversation import Conversation
from .database import Label
from .layout import LEARNED_COOKIE, MAC_HALVES, NETWORK, OWNER_MASK, Table
from .learned import read_address, read_location
from .plan import Plan

# A switch learns from a frame again when it collects its counters, up to half a second later. So the last
# frames of a port can undo the first forgetting. The clock moves in whole ticks.
_REPEAT_TIME: Final = 1.5
# For switches that are out of reach at the time.
_MAX_KEPT: Final = 10_000


class Move(NamedTuple):
    key: int | None  # None stands for every network
    mac: int | None  # None stands for every address
    host: Address
    # Whether the address has come to the host. Otherwise it has left it.
    has_arrived: bool = False


class Moves:
    """The moves of all hosts, numbered so that each switch can catch up."""

    def __init__(self) -> None:
        self.latest = 0
        # The number of the last that was no repeat.
        self.latest_news = 0
        # Hosts that have had flows. If one has none again, it has restarted, and its ports may be gone.
        self.programmed: set[str] = set()
        self._kept: deque[tuple[int, float, Move]] = deque(maxlen=_MAX_KEPT)
        self._repeats: deque[tuple[float, Move]] = deque()

    def add(self, moves: Iterable[Move], now: float) -> None:
        for move in moves:
            self._keep(move, now)
            self.latest_news = self.latest
            if move.mac is not None and not move.has_arrived:
                self._repeats.append((now + _REPEAT_TIME, move))

    def time_passed(self, now: float, mac_age: float) -> None:
        while self._repeats and self._repeats[0][0] <= now:
            self._keep(self._repeats.popleft()[1], now)
        while self._kept and self._kept[0][1] < now - mac_age:
            self._kept.popleft()

    def since(self, number: int) -> set[Move]:
        return {move for _, _, move in takewhile(lambda kept: kept[0] > number, reversed(self._kept))}

    def _keep(self, move: Move, now: float) -> None:
        self.latest += 1
        self._kept.append((self.latest, now, move))


class PortMoves:
    """One switch's part: it finds the moves of its own ports, and follows those of all."""

    def __init__(self, moves: Moves) -> None:
        self._moves = moves
        self._followed = 0
        # The key and the number of each port in the last plan, and of those that have not been made anew.
        self._ports: set[tuple[int, int]] | None = None
        self._staying: set[tuple[int, int]] = set()
        self._may_have_lost_ports = True
        # The key and the MAC address of each port that the file or the database gives one.
        self._addresses: set[tuple[int, int]] = set()

    @property
    def has_caught_up(self) -> bool:
        return self._followed >= self._moves.latest_news

    def catch_up(self, plan: Plan) -> Conversation[None]:
        while self._followed < (latest := self._moves.latest):
            yield from _forget(plan, self._moves.since(self._followed))
            self._followed = latest

    def find_arrivals(
        self, plan: Plan, labels: Mapping[int, Label], deleted: Set[int], absent: Callable[[], Set[Address]]
    ) -> list[Move]:
        """Takes in each new plan. `absent` gives the hosts that do not answer the controller."""
        earlier, known = self._ports, self._addresses
        self._ports = {(network.key, port.number) for network in plan.networks for port in network.ports}
        self._addresses = set(_given_addresses(plan, labels))
        self._staying = {(key, number) for key, number in self._ports if number not in deleted}
        self._may_have_lost_ports = earlier is None or not self._staying >= earlier
        if earlier is None or plan.host is None:
            return []
        found = [Move(key, mac, plan.host.address, has_arrived=True) for key, mac in self._addresses - known]
        if keys := {key for key, _ in self._ports - (earlier & self._staying)}:
            # A new port may have come from a host that cannot tell us of its loss.
            silent = absent()
            for network in (network for network in plan.networks if network.key in keys):
                found += [Move(network.key, None, peer) for peer in network.peers if peer in silent]
        return found

    def find_departures(self, host: Host, is_blank: bool) -> Conversation[list[Move]]:
        """Call it before the plan is installed: a port's learned addresses go with its flows."""
        has_restarted = is_blank and host.name in self._moves.programmed
        self._moves.programmed.add(host.name)
        if is_blank or not self._may_have_lost_ports:
            return [Move(None, None, host.address)] if has_restarted else []
        gone = []
        for flow in messages.parse_flows(
            (yield [messages.list_flows(LEARNED_COOKIE, OWNER_MASK, Table.WHERE)])
        ):
            (key, mac), location = read_address(flow), read_location(flow)
            if isinstance(location, int) and (key, location) not in self._staying:
                gone.append(Move(key, mac, host.address))
        return gone


def _given_addresses(plan: Plan, labels: Mapping[int, Label]) -> Iterator[tuple[int, int]]:
    for network in plan.networks:
        for port in network.ports:
            macs = port.sources.macs if port.sources else [labels.get(port.number, Label()).mac]
            yield from ((network.key, mac) for mac in macs if mac)


def _forget(plan: Plan, moves: Iterable[Move]) -> Conversation[None]:
    """Deletes what one switch has learned and the moves contradict."""
    if plan.host is None:
        return
    keys = {None, *(network.key for network in plan.networks)} if plan.networks else set()
    relevant: dict[tuple[int | None, int | None], list[Move]] = {}
    for move in moves:
        if move.key in keys:
            relevant.setdefault((move.key, move.mac), []).append(move)
    if not relevant:
        return
    replies = yield [
        messages.list_flows(LEARNED_COOKIE, OWNER_MASK, Table.WHERE, _match(*each)) for each in relevant
    ]
    wrong = set()
    for flow in messages.parse_flows(replies):
        key, mac = read_address(flow)
        about_it = (
            move for each in ((key, mac), (key, None), (None, None)) for move in relevant.get(each, ())
        )
        if any(_contradictions(flow, about_it, plan)):
            wrong.add((key, mac))
    if wrong:
        yield [messages.delete_flows(LEARNED_COOKIE, OWNER_MASK, _match(*each)) for each in wrong]


def _contradictions(flow: FlowEntry, moves: Iterable[Move], plan: Plan) -> Iterator[bool]:
    location = read_location(flow)
    host = plan.host.address if plan.host and isinstance(location, int) else location
    for move in moves:
        # A host that has started afresh knows better than this news of it.
        if move.mac is not None or not isinstance(location, int):
            yield (host == move.host) != move.has_arrived


def _match(key: int | None, mac: int | None) -> bytes:
    high, low = MAC_HALVES
    in_network = b"" if key is None else NETWORK.equals(key)
    return in_network + (b"" if mac is None else high.equals(mac >> 32) + low.equals(mac & 0xFFFFFFFF))
