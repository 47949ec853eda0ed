"""Finds flows of other apps, or of people, that take frames before ours can."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from ..openflow import messages
from ..openflow.fields import ETH_TYPE, IN_PORT, Match, parse_match
from ..openflow.messages import FlowEntry
from .conversation import Conversation
from .layout import ADMIT_PRIORITY, ALL_OWNERS_MASK, INSTALLED_COOKIE, Table
from .problems import Kind, Problem

# Of each table, those with the highest priorities.
_MAX_EXAMINED: Final = 100
_ORDINARY_ETHERTYPES: Final = (0x0800, 0x0806, 0x86DD)
# The host's daemon has flows of its own, which take nothing that a tenant may send.
_DAEMON_COOKIE: Final = int.from_bytes(b"ovs-stt")


class Shadow(NamedTuple):
    table: int
    priority: int
    cookie: int
    # The ports whose frames it can take.
    ports: frozenset[int]
    # The cookies of our flows from which it takes every frame, or all of IPv4, IPv6 or ARP.
    covers: frozenset[int]

    def __str__(self) -> str:
        return f"a flow in table {self.table} with priority {self.priority} and cookie {self.cookie:#x}"

    def problem(self) -> Problem:
        return Problem(
            Kind.FLOWS_SHADOWED,
            f"{self} takes tenants' traffic before the controller's flows; find it with "
            f"`ovs-ofctl -O OpenFlow13 dump-flows BRIDGE table={self.table},cookie={self.cookie:#x}/-1`",
        )


def find_shadows() -> Conversation[list[Shadow]]:
    """Counts before it lists, since most switches have no other flows than ours."""
    counts = yield from _count_others([messages.ALL_TABLES, Table.CLASSIFY])
    if counts.pop(messages.ALL_TABLES) > counts[Table.CLASSIFY]:
        counts = yield from _count_others(list(Table))
    found: list[Shadow] = []
    for table in (table for table, count in counts.items() if count > 0):
        found += _compare(list(messages.parse_flows((yield [messages.list_flows(0, 0, table)]))))
    return found


def _count_others(tables: Sequence[int]) -> Conversation[dict[int, int]]:
    """Returns how many flows of others each table holds."""
    owners = ((0, 0), (INSTALLED_COOKIE, ALL_OWNERS_MASK))
    replies = yield [messages.count_flows(*owner, table) for table in tables for owner in owners]
    counts = (messages.parse_counts([reply])[1] for reply in replies)
    return {table: next(counts, 0) - next(counts, 0) for table in tables}


def _compare(flows: list[FlowEntry]) -> Iterator[Shadow]:
    """`flows` are all of one table."""
    ours, others = [], []
    for flow in sorted(flows, key=lambda flow: -flow.priority):
        if flow.cookie & ALL_OWNERS_MASK == INSTALLED_COOKIE:
            ours.append((flow, parse_match(flow.match)))
        elif flow.cookie >> 8 != _DAEMON_COOKIE:
            others.append(flow)
    for other in others[:_MAX_EXAMINED]:
        match = parse_match(other.match)
        # Of two flows with one priority, a switch may take either. An app's own default is at or below ours.
        hit = [
            (flow, own)
            for flow, own in ours
            if other.priority >= flow.priority + (not _carries_tenants(flow)) and _overlap(match, own)
        ]
        if hit:
            ports = {own[IN_PORT.number][0] for _, own in hit if IN_PORT.number in own}
            covers = {flow.cookie for flow, own in hit if _carries_tenants(flow) and _covers(match, own)}
            yield Shadow(other.table, other.priority, other.cookie, frozenset(ports), frozenset(covers))


def _carries_tenants(flow: FlowEntry) -> bool:
    """The rest of table 0 only drops what is in no network."""
    return flow.table != Table.CLASSIFY or flow.priority == ADMIT_PRIORITY


def _overlap(one: Match, other: Match) -> bool:
    return all(
        not (value ^ other[field][0]) & mask & other[field][1]
        for field, (value, mask) in one.items()
        if field in other
    )


def _covers(match: Match, own: Match) -> bool:
    """The two are known to overlap."""
    return all(
        field in own or (field == ETH_TYPE.number and value in _ORDINARY_ETHERTYPES)
        for field, (value, _) in match.items()
    )
