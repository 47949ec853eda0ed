"""The bytes of the accelerator's tables, mirroring bpf/accelerator/tables.h."""

from __future__ import annotations

import socket
import struct
from collections.abc import Mapping
from typing import Final, NamedTuple

from ovs_stt.engine.accelerator.status import Peer
from ovs_stt.engine.spec import Address
from ovs_stt.engine.tables.layout import pack_address, unpack_address
from ovs_stt.protocol import OverlayKind

SOURCE_PORTS: Final = 16
ETHERTYPES: Final = {4: 0x0800, 6: 0x86DD}

# Until when it is alive, and its listening ports for IPv4 and IPv6.
DAEMON: Final = struct.Struct("=Q2s2s4x")
PEER: Final = struct.Struct("=16sHH4x")
LEASE_KEY: Final = struct.Struct(f"={PEER.size}s16sI12sQ")
# For each source port, until when and for what segment size it is proved. Then the pause.
LEASE: Final = struct.Struct(f"={2 * SOURCE_PORTS}QQ8x")
USAGE: Final = struct.Struct(f"={LEASE_KEY.size}sIHBB")
HEARD: Final = struct.Struct("=16s16sI12s32sH6x")
SERVED_PORT: Final = struct.Struct("!HH")
TRAFFIC: Final = struct.Struct("=7Q")


class Proof(NamedTuple):
    # In monotonic seconds.
    until: float = 0.0
    segment_size: int = 0


class Way(NamedTuple):
    """All that a packet to a peer needs in front of its TCP header."""

    remote: Address
    local: Address
    ifindex: int
    # Destination, then source.
    macs: bytes


class LeaseKey(NamedTuple):
    peer: Peer
    way: Way
    has_udp_checksum: bool

    @classmethod
    def unpack(cls, packed: bytes) -> LeaseKey:
        packed_peer, local, ifindex, macs, has_udp_checksum = LEASE_KEY.unpack(packed)
        peer = unpack_peer(packed_peer)
        return cls(peer, Way(peer.remote, unpack_address(local), ifindex, macs), bool(has_udp_checksum))


class Usage(NamedTuple):
    """A flow uses the source port `slot` of a lease, or would like to."""

    packed_key: bytes
    segment_size: int
    slot: int
    tos: int
    ttl: int


class Heard(NamedTuple):
    way_back: Way
    source_port: int
    message: bytes

    @classmethod
    def unpack(cls, packed: bytes) -> Heard:
        remote, local, ifindex, macs, message, source_port = HEARD.unpack(packed)
        way_back = Way(unpack_address(remote), unpack_address(local), ifindex, macs[6:] + macs[:6])
        return cls(way_back, socket.ntohs(source_port), message)


def nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def pack_peer(peer: Peer) -> bytes:
    return PEER.pack(pack_address(peer.remote), socket.htons(peer.udp_port), peer.kind)


def unpack_peer(packed: bytes) -> Peer:
    remote, udp_port, kind = PEER.unpack(packed)
    return Peer(unpack_address(remote), OverlayKind(kind), socket.ntohs(udp_port))


def pack_lease(proofs: Mapping[int, Proof], pause_seconds: float) -> bytes:
    fields = [0] * 2 * SOURCE_PORTS
    for slot, proof in proofs.items():
        fields[2 * slot : 2 * slot + 2] = nanoseconds(proof.until), proof.segment_size
    return LEASE.pack(*fields, nanoseconds(pause_seconds))
