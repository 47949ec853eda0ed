"""What the accelerator reports about itself."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Final, NamedTuple

from ovs_stt.engine.spec import Address
from ovs_stt.protocol import OverlayKind


class Peer(NamedTuple):
    """The far end of the tunnels of one kind on one UDP port."""

    remote: Address
    kind: OverlayKind
    udp_port: int


class Reason(enum.StrEnum):
    """Why a peer or a device keeps the real tunnel."""

    NOT_ASKED = enum.auto()
    NO_ANSWER = enum.auto()
    TOO_BIG = enum.auto()
    OFF = enum.auto()
    NOT_LISTED = enum.auto()
    NOT_ALLOWED = enum.auto()
    IPSEC = enum.auto()
    NO_DEVICE = enum.auto()
    OFFLOADED = enum.auto()
    NO_NIC_TSO = enum.auto()
    CLASSIFIED = enum.auto()
    PEER_OFF = enum.auto()
    PEER_NOT_LISTED = enum.auto()
    PEER_IPSEC = enum.auto()
    PEER_NO_DEVICE = enum.auto()
    PEER_REFUSES = enum.auto()
    DOWN = enum.auto()
    NOT_ETHERNET = enum.auto()
    OTHER_NAMESPACE = enum.auto()
    REMOTE_CHECKSUM = enum.auto()
    NO_TSO = enum.auto()
    NO_GRO = enum.auto()
    INGRESS_QDISC = enum.auto()
    NO_HOOK = enum.auto()


PROBLEMS: Final = {
    Reason.NOT_ASKED: "it has not answered yet",
    Reason.NO_ANSWER: "it does not answer on TCP 7471",
    Reason.TOO_BIG: "small STT segments get through, but full-size ones do not",
    Reason.OFF: "the accelerator is being turned off for it",
    Reason.NOT_LISTED: "it is outside the listed networks",
    Reason.NOT_ALLOWED: "it is outside --allow",
    Reason.IPSEC: "IPsec protects its traffic",
    Reason.NO_DEVICE: "no device that the accelerator can serve has this UDP port",
    Reason.OFFLOADED: "the NIC offloads the tunnel itself, so STT would gain nothing",
    Reason.NO_NIC_TSO: "the NIC does no TCP segmentation offload, so STT would gain nothing",
    Reason.CLASSIFIED: "the underlay's qdisc has filters that read packets, and would tell STT from UDP",
    Reason.PEER_OFF: "the accelerator is off there",
    Reason.PEER_NOT_LISTED: "its networks do not include this host",
    Reason.PEER_IPSEC: "it expects IPsec from this host",
    Reason.PEER_NO_DEVICE: "it serves no tunnel of this type and UDP port",
    Reason.PEER_REFUSES: "it refuses, for a reason that this release does not know",
    Reason.DOWN: "it is down",
    Reason.NOT_ETHERNET: "it does not carry Ethernet",
    Reason.OTHER_NAMESPACE: "its UDP socket is in another network namespace",
    Reason.REMOTE_CHECKSUM: "it uses remote checksum offload",
    Reason.NO_TSO: "its TCP segmentation offload is off, so large frames are cut before they are wrapped",
    Reason.NO_GRO: "its GRO is off, and the kernel would then lose large frames behind it",
    Reason.INGRESS_QDISC: "it has a classic ingress qdisc, which leaves no hook at its egress",
    Reason.NO_HOOK: "the accelerator's program cannot get its place among the device's tc filters",
}


class PeerState(enum.StrEnum):
    ACCELERATED = enum.auto()
    # It agreed when last asked, and is asked again with the next large frame.
    IDLE = enum.auto()
    FALLBACK = enum.auto()


@dataclass(frozen=True)
class PeerCounters:
    """Inner frames and their bytes."""

    tx_packets: int = 0
    tx_bytes: int = 0
    rx_packets: int = 0
    rx_bytes: int = 0
    # Large frames that took the real tunnel.
    fallback_packets: int = 0
    fallback_bytes: int = 0
    # Frames of bulk flows that STT cannot describe.
    unsupported_packets: int = 0


@dataclass(frozen=True)
class PeerStatus:
    peer: Peer
    state: PeerState
    reason: Reason | None
    counters: PeerCounters


class Neighbour(NamedTuple):
    """Another program's tc filter or tcx program, on a hook that the accelerator uses."""

    device: str
    hook: str
    program: str


@dataclass(frozen=True)
class AcceleratorStatus:
    # Frames are still taken from peers that have been told to stop.
    draining: bool = False
    # The tunnels' devices that are served, and the devices below them.
    devices: list[str] = field(default_factory=list)
    underlays: list[str] = field(default_factory=list)
    # By device, of either sort.
    left_alone: dict[str, Reason] = field(default_factory=dict)
    neighbours: list[Neighbour] = field(default_factory=list)
    # By device: how often another program has removed one of ours.
    removals: dict[str, int] = field(default_factory=dict)
    # Large frames whose tunnel packet reached no underlay device as it was built.
    missed_frames: int = 0
    drops: dict[str, int] = field(default_factory=dict)
    peers: list[PeerStatus] = field(default_factory=list)
