"""What passes between the relay, which knows the database, and the worker, which drives the engine."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from ovs_stt.engine.spec import FLOW, PortSpec

_DEVICE_NAME: Final = re.compile(r"[!-$&-.0-9;-~]{1,15}")
_RESERVED_NAMES: Final = frozenset({".", "..", "all", "default"})


def needs_carrier(spec: PortSpec) -> bool:
    """Flow ports need tunnel metadata. A name that no device can have is fine for a carrier."""
    by_flow = FLOW in (spec.remote, spec.local, spec.in_key, spec.out_key)
    return by_flow or spec.name in _RESERVED_NAMES or not _DEVICE_NAME.fullmatch(spec.name)


@dataclass(frozen=True)
class WantedPort:
    # Its attachment is still to be chosen.
    spec: PortSpec
    # The Bridge row's UUID. When a port moves, the switch makes its carrier anew.
    bridge: str
    userspace: bool

    @functools.cached_property
    def needs_helper(self) -> bool:
        return self.userspace and needs_carrier(self.spec)


@dataclass(frozen=True)
class UserspaceBridge:
    uuid: str
    name: str
    interfaces: frozenset[str]
    # Those that are devices of someone else's, such as a tenant's veth.
    system_ports: frozenset[str]


@dataclass(frozen=True)
class Wanted:
    """What the database asks for. Rows with bad options are not in it."""

    ports: Mapping[str, WantedPort] = field(default_factory=dict)
    userspace_tso: bool = False
    # The UDP ports that the switch's own tunnels have been given.
    tunnel_ports: frozenset[int] = frozenset()
    # These two are filled only while they matter: with a carrier on the userspace datapath.
    userspace_bridges: frozenset[UserspaceBridge] = frozenset()
    userspace_tunnels: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Plan:
    """What the engine has made of it, and so what the switch may be shown."""

    ports: Mapping[str, PortSpec] = field(default_factory=dict)
    # For each of `ports`, the wanted spec that it was made from.
    sources: Mapping[str, PortSpec] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)
    # The index of each device that we give the switch, by name.
    devices: Mapping[str, int] = field(default_factory=dict)
    # A carrier on the userspace datapath is safe to show only once the switch has our routes and flows.
    # These ports' carriers are, on this connection.
    routed: frozenset[str] = frozenset()
    connection: int | None = None


@dataclass(frozen=True)
class Request:
    serial: int
    connection: int
    switch_pid: int
    wanted: Wanted
    # Set once the switch has applied this plan.
    applied: Plan | None


@dataclass(frozen=True)
class Answer:
    # Of the latest request dealt with.
    serial: int
    plan: Plan
    # The `status` column of each port that has one.
    status: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Whether there is more to do once the switch has applied the plan.
    wants_confirmation: bool = False
    # While a later request is being dealt with: its new ports whose devices the switch may already open.
    prepared: frozenset[str] = frozenset()
