"""The bytes of the accelerator's tables, mirroring bpf/accelerator/state.h."""

from __future__ import annotations

import enum
import socket
import struct
from ipaddress import ip_network
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.spec import KnownPeer, Network, Overlay
from ovs_stt.engine.spec import DEFAULT_DST_PORT, Address
from ovs_stt.engine.tables import layout
from ovs_stt.protocol import OverlayKind

LEASE_SECONDS: Final = 2.5

_NO_SLOT: Final = 0xFFFF
_TTL: Final = 64
_MARKING_SHIFT: Final = 12
_OVERLAY: Final = struct.Struct("=IHB?")
_PEER_KEY: Final = struct.Struct("=16s16sIHH")
_LEASE: Final = struct.Struct("=QQ8xQQ12xIBB?x4x")
# The time, and the answer: what lies before its verdict, the verdict, and the rest.
GRANT: Final = struct.Struct("=Q16sB47s")
# The counters, and the time of the last frame.
TRAFFIC: Final = struct.Struct("=8Q24x")


class Verdict(enum.IntEnum):
    ACCEPTED = 0
    TURNED_OFF = 1
    NOT_LISTED = 2
    OUTSIDE_ALLOW = 3
    COVERED_BY_IPSEC = 4
    DRAINING = 5
    DAEMON_DOWN = 6
    NO_OVERLAY = 7
    ROUTED_APART = 8
    NOT_ROUTED = 9
    OUTDATED = 10


class Lease(NamedTuple):
    """Times are nanoseconds of the monotonic clock."""

    until: int
    proven_until: int
    asked_at: int
    answered_at: int
    # The questions since the last one that settled the matter.
    retries: int
    own_verdict: int
    peers_verdict: int
    takes_option: bool

    @classmethod
    def unpack(cls, packed: bytes) -> Lease:
        return cls._make(_LEASE.unpack(packed))


class PeerKey(NamedTuple):
    remote: Address
    local: Address | None
    overlay: Overlay

    @classmethod
    def unpack(cls, packed: bytes) -> PeerKey:
        remote, local, _, udp_port, kind = _PEER_KEY.unpack(packed)
        overlay = Overlay(OverlayKind(kind), socket.ntohs(udp_port))
        return cls(layout.unpack_address(remote), layout.unpack_optional(local), overlay)


def pack_overlay(overlay: Overlay, ifindex: int, takes_option: bool) -> dict[bytes, bytes]:
    """Its two entries: one for sending, by device, and one for receiving."""
    identity = socket.htons(overlay.udp_port), overlay.kind
    value = _OVERLAY.pack(ifindex, *identity, takes_option)
    return {_OVERLAY.pack(0, *identity, False): value, _OVERLAY.pack(ifindex, 0, 0, False): value}


def unpack_overlay(packed: bytes) -> tuple[Overlay, int]:
    ifindex, udp_port, kind, _ = _OVERLAY.unpack(packed)
    return Overlay(OverlayKind(kind), socket.ntohs(udp_port)), ifindex


def pack_upcall(upcall: layout.UpcallKind, peer: KnownPeer, kind: OverlayKind) -> bytes:
    """The header with which the daemon has the programs send something to a peer."""
    ends = layout.pack_ends(peer.remote, peer.local, peer.mark, DEFAULT_DST_PORT)
    flags = layout.TunnelFlag.DONT_FRAGMENT | kind << _MARKING_SHIFT
    # The UDP port is a tunnel's last field.
    tunnel = layout.pack_tunnel(ends, 0, _NO_SLOT, flags, 0, _TTL)[:-2] + peer.overlay.udp_port.to_bytes(2)
    return (
        layout.UPCALL_HEADER.pack(socket.htons(layout.UPCALL_ETHERTYPE), layout.UPCALL_SIZE, upcall, 0)
        + ends
        + tunnel
    )


def unpack_prefix(packed: bytes) -> Network:
    address = layout.unpack_address(packed[layout.INDEX.size :])
    return ip_network((address, layout.INDEX.unpack_from(packed)[0] - 128 + address.max_prefixlen))
