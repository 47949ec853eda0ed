"""What passes between the relay, which knows the database, and the planner, which drives the engine."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from ovs_stt.engine.spec import FLOW, PortSpec
from ovs_stt.errors import Fault
from ovs_stt.linux.sockets import is_device_name
from ovs_stt.relay.receive_flows import Receiving


@dataclass(frozen=True)
class WantedPort:
    # With a device of the port's name as its attachment, until the planner chooses another.
    spec: PortSpec
    # The Bridge row's UUID. When a port moves, the switch makes its backing port anew.
    bridge: str
    userspace: bool
    # As the row has them.
    options: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def needs_backing_port(self) -> bool:
        """Flow ports need tunnel metadata. A name that no device can have is fine for a Geneve port."""
        spec = self.spec
        by_flow = FLOW in (spec.remote, spec.local, spec.in_key, spec.out_key)
        return by_flow or not (spec.name.isascii() and is_device_name(spec.name))


@dataclass(frozen=True)
class WantedBridge:
    name: str
    userspace: bool


@dataclass(frozen=True)
class NativeTunnel:
    """One of the switch's own tunnel ports."""

    type: str
    userspace: bool


@dataclass(frozen=True)
class Wanted:
    """What the database asks for. Rows with bad options are not in it."""

    ports: Mapping[str, WantedPort] = field(default_factory=dict)
    # By UUID.
    bridges: Mapping[str, WantedBridge] = field(default_factory=dict)
    tunnels: Mapping[str, NativeTunnel] = field(default_factory=dict)
    # The UDP ports that those tunnels have been given by `dst_port`.
    tunnel_ports: frozenset[int] = frozenset()
    userspace_tso: bool = False
    # Whether the switch is set up for frames with two VLAN tags.
    two_tags: bool = False


@dataclass(frozen=True)
class ShownType:
    """The `type` and `options` that the switch sees in place of an STT row's."""

    type: str
    options: tuple[tuple[str, str], ...] = ()
    # Of a `system` port's device. When it changes, the switch must close the dead device and open the new.
    ifindex: int = 0
    # If set, the port is safe to show only on this connection, whose switch has been set up for it.
    connection: int | None = field(default=None, compare=False)
    # A port that the switch is shown beside this one, on the same bridge.
    receiver: HiddenPort | None = None

    @functools.cached_property
    def udp_port(self) -> int:
        return int(dict(self.options).get("dst_port", 0))


@dataclass(frozen=True)
class HiddenPort:
    name: str
    shown: ShownType
    ofport: int


@dataclass(frozen=True)
class HiddenBridge:
    """A bridge that the switch is shown, but that is not in the database. Any change makes it anew."""

    name: str
    datapath_type: str
    ports: tuple[HiddenPort, ...]
    mac: str | None = None
    protocols: str = "OpenFlow10"
    # Change it to have the bridge made anew for no other reason.
    generation: int = 0


@dataclass(frozen=True)
class PlannedPort:
    # The wanted spec that the engine's port was made from.
    source: PortSpec
    # None while the switch must not see the port yet.
    shown: ShownType | None


@dataclass(frozen=True)
class Plan:
    """What the engine has made of the wanted ports, and so what the switch may be shown."""

    ports: Mapping[str, PlannedPort] = field(default_factory=dict)
    errors: Mapping[str, str] = field(default_factory=dict)
    hidden_bridges: frozenset[HiddenBridge] = frozenset()


@dataclass(frozen=True)
class Request:
    serial: int
    # Tells one connection of a switch from another.
    connection: int
    switch_pid: int
    wanted: Wanted
    # Set once the switch has applied this plan.
    applied: Plan | None = None


@dataclass(frozen=True)
class Answer:
    # Of the latest request dealt with.
    serial: int
    plan: Plan
    # The `status` column of each port that has one.
    status: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Whether there is more to do once the switch has applied the plan.
    wants_confirmation: bool = False
    faults: tuple[Fault, ...] = ()
    # For the keeper, which restores these flows while no daemon runs.
    receiving: Receiving | None = None
