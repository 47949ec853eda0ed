"""Reads the addresses that a switch has learned out of its flows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..config import Address
from ..openflow.actions import loaded_value
from ..openflow.fields import parse_fields
from ..openflow.messages import FlowEntry
from . import layout
from .plan import Plan
from .problems import Kind, Problem


class LearnedAddress(NamedTuple):
    key: int
    mac: str
    location: int | Address  # a port number, or a peer


def read_address(flow: FlowEntry) -> tuple[int, int]:
    """Returns the key and the MAC address of a learned flow."""
    match = parse_fields(flow.match)
    high, low = (match.get(half.header, 0) for half in layout.MAC_HALVES)
    return match.get(layout.NETWORK.header, 0), (high << 32 | low) % 2**48


def read_location(flow: FlowEntry) -> int | Address:
    return layout.parse_location(loaded_value(flow.instructions, layout.LEARNED))


def parse_learned(flows: Iterable[FlowEntry]) -> list[LearnedAddress]:
    heard, locations = set(), {}
    for flow in flows:
        if flow.table == layout.Table.HEARD:
            heard.add(read_address(flow))
        else:
            locations[read_address(flow)] = read_location(flow)
    return [
        LearnedAddress(key, mac.to_bytes(6).hex(":"), locations[key, mac])
        for key, mac in sorted(heard & locations.keys())
    ]


def find_full_ports(plan: Plan, learned: Iterable[LearnedAddress]) -> Iterator[Problem]:
    counts = Counter((entry.key, entry.location) for entry in learned)
    for network in plan.networks:
        for port in network.ports:
            if counts[network.key, port.number] >= network.learning.port_mac_limit:
                yield Problem(
                    Kind.LIMIT_REACHED,
                    f"port {port.name} has reached the port_mac_limit of network {network.name}, "
                    "so frames from further addresses are dropped",
                )
