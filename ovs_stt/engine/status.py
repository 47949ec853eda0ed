"""What the engine reports about itself."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ovs_stt.engine.spec import Address, PortSpec


@dataclass(frozen=True)
class PortCounters:
    """Inner frames and their bytes. A TSO frame, or a piece of one, counts once."""

    rx_packets: int = 0
    rx_bytes: int = 0
    tx_packets: int = 0
    tx_bytes: int = 0
    rx_dropped: int = 0
    tx_dropped: int = 0


class PathProblem(enum.StrEnum):
    NO_ROUTE = "no_route"
    LOCAL_IP_MISSING = "local_ip_missing"
    IPSEC_POLICY = "ipsec_policy"
    ROUTING_LOOP = "routing_loop"
    NOT_UNDERLAY = "not_underlay"


@dataclass(frozen=True)
class PathStatus:
    """The way to one peer. With a `problem`, nothing is sent and the other fields may be unset."""

    remote: Address
    local: Address | None = None
    device: str | None = None
    carrier_up: bool = False
    mtu: int = 0
    problem: str | None = None
    problem_code: PathProblem | None = None


@dataclass(frozen=True)
class PortStatus:
    spec: PortSpec
    counters: PortCounters
    # None where the peer is chosen by flow.
    path: PathStatus | None
    # False while the port's device or backing device is missing or down.
    attached: bool


@dataclass(frozen=True)
class PeerStatus:
    """The frames exchanged with one peer, over all ports."""

    remote: Address
    rx_packets: int
    rx_bytes: int
    tx_packets: int
    tx_bytes: int
    # Seconds since the last frame, or None if there has been none.
    rx_idle: float | None
    tx_idle: float | None


@dataclass(frozen=True)
class Stray:
    """Recent frames that matched no port."""

    remote: Address
    local: Address
    dst_port: int
    key: int
    frames: int


class KeyProblem(enum.StrEnum):
    NO_FILTERS = "no_filters"
    NO_HELPER = "no_helper"
    NO_DEVICE = "no_device"
    LOOPBACK_DOWN = "loopback_down"


@dataclass(frozen=True)
class RefusedSender:
    """A sender whose recent segments the host's INPUT rules did not accept."""

    remote: Address
    local: Address
    dst_port: int
    device: str
    packets: int
    # Whether some port has it as its remote address.
    is_named: bool
    # A shell command that accepts it.
    rule: str

    def describe(self) -> str:
        return (
            f"this host's firewall refuses STT from {self.remote} to {self.local} port {self.dst_port} "
            f"on {self.device}: accept it with `{self.rule}`"
        )


@dataclass(frozen=True)
class KeyTarget:
    """A device of Open vSwitch that gets wide keys through the helper bridge."""

    device: str
    # "tun_id" or "option".
    form: str
    # Whether the last test frame arrived with its whole key.
    works: bool
    # A part of the path that is known to be missing.
    problem: str | None
    problem_code: KeyProblem | None


@dataclass(frozen=True)
class EngineStatus:
    ports: list[PortStatus]
    # Every peer in use, those of flow ports too.
    paths: list[PathStatus]
    # The devices on which the engine listens.
    underlays: list[str]
    # Empty where every sender is allowed.
    allow: list[str]
    # rx_segments, tx_segments, tx_tso_frames, slow_path_segments, peer_lookups, bypassed_frames.
    counters: dict[str, int]
    # Every reason is present, those with a count of 0 too.
    drops: dict[str, int]
    strays: list[Stray]
    # At most 4,096 are counted.
    peers: list[PeerStatus] = field(default_factory=list)
    # Whether the engine listens by tcx, ahead of all tc filters.
    tcx: bool = False
    wide_keys: list[KeyTarget] = field(default_factory=list)
    refused_senders: list[RefusedSender] = field(default_factory=list)
