"""Writes ports into the two tables that lead to them: by device for sending, by match for receiving."""

from __future__ import annotations

import functools
import socket
from collections import Counter
from dataclasses import dataclass
from typing import Final, TypeVar

from ovs_stt.engine.spec import (
    FLOW,
    INHERIT,
    Device,
    Flow,
    GeneveBacking,
    Inherit,
    MetadataBacking,
    PortSpec,
    is_shared,
)
from ovs_stt.engine.status import Stray
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import Match, PortFlag, Rank, TunnelFlag

_ATTACHMENT_CODES: Final = {Device: 0, MetadataBacking: 1, GeneveBacking: 2}
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Endpoint:
    """The device on which a port's frames come and go, as last seen."""

    ifindex: int = 0
    is_up: bool = False
    # Of the end that the tenant has. The ifindex is 0 in another namespace, and an MTU of 0 is not checked.
    visible_ifindex: int = 0
    mtu: int = 0
    mac: bytes = b""
    in_other_namespace: bool = False


@dataclass(frozen=True)
class Port:
    spec: PortSpec
    # Its place in the counters and records, and the number in its hidden device's name.
    slot: int
    endpoint: Endpoint

    @functools.cached_property
    def packed(self) -> bytes:
        return _pack_port(self)


def fixed(value: _Value | Flow | Inherit) -> _Value | None:
    return None if isinstance(value, Flow | Inherit) else value


def match_of(spec: PortSpec) -> Match:
    open_parts = {
        Rank.ANY_KEY: spec.in_key is FLOW,
        Rank.ANY_REMOTE: spec.remote is FLOW,
        Rank.LOCAL_ANY: spec.local is FLOW,
        Rank.LOCAL_UNSET: spec.local is None,
    }
    rank = sum(part for part, is_open in open_parts.items() if is_open)
    return Match(fixed(spec.remote), fixed(spec.local), fixed(spec.in_key) or 0, spec.dst_port, rank)


def _pack_tunnel(spec: PortSpec, slot: int) -> bytes:
    conditions = {
        TunnelFlag.KEY_FROM_FLOW: spec.out_key is FLOW,
        TunnelFlag.REMOTE_FROM_FLOW: spec.remote is FLOW,
        TunnelFlag.LOCAL_FROM_FLOW: spec.local is FLOW,
        TunnelFlag.INHERIT_TOS: spec.tos is INHERIT,
        TunnelFlag.INHERIT_TTL: spec.ttl is INHERIT,
        TunnelFlag.DONT_FRAGMENT: spec.dont_fragment,
        TunnelFlag.SET_MARK: spec.mark is not None,
        TunnelFlag.LOCAL_BYPASS: spec.local_bypass,
    }
    flags = sum(flag for flag, holds in conditions.items() if holds)
    ends = layout.pack_ends(fixed(spec.remote), fixed(spec.local), spec.mark or 0, spec.dst_port)
    key, tos, ttl = (fixed(value) or 0 for value in (spec.out_key, spec.tos, spec.ttl))
    return layout.pack_tunnel(ends, key, slot, flags, tos, ttl)


def _pack_port(port: Port) -> bytes:
    endpoint, attachment = port.endpoint, port.spec.attachment
    flags = 0 if endpoint.is_up else PortFlag.DOWN
    if endpoint.in_other_namespace:
        flags |= PortFlag.IN_OTHER_NAMESPACE
    if FLOW not in (port.spec.remote, port.spec.local, port.spec.in_key, port.spec.out_key):
        flags |= PortFlag.ALL_FIXED
    elif isinstance(attachment, MetadataBacking) and attachment.loop_wide_keys:
        flags |= PortFlag.THROUGH_HELPER
    mac, udp_port, switch = endpoint.mac, 0, (layout.NO_ADDRESS, layout.NO_ADDRESS)
    if isinstance(attachment, GeneveBacking):
        mac, udp_port = bytes.fromhex(attachment.switch_mac.replace(":", "")), attachment.udp_port
        switch = layout.pack_address(attachment.switch_ipv4), layout.pack_address(attachment.switch_ipv6)
        flags |= PortFlag.KEEP_DESTINATION | (PortFlag.IPV6_ONLY if attachment.ipv6_only else 0)
    code = _ATTACHMENT_CODES[type(attachment)]
    tail = layout.PORT_TAIL.pack(
        endpoint.ifindex, endpoint.mtu, mac, socket.htons(udp_port), code, flags, *switch
    )
    return _pack_tunnel(port.spec, port.slot) + tail


def _tx_key_of(port: Port) -> bytes | None:
    attachment = port.spec.attachment
    if port.endpoint.ifindex and is_shared(attachment):
        return layout.PEER_PORT.pack(port.endpoint.ifindex, layout.pack_address(fixed(port.spec.remote)))
    udp_port = attachment.udp_port if isinstance(attachment, GeneveBacking) else 0
    return layout.TX_PORT_KEY.pack(port.endpoint.ifindex, udp_port) if port.endpoint.ifindex else None


class PortTables:
    def __init__(self, datapath: BpfObject) -> None:
        self._datapath = datapath
        self._matches = datapath["stt_matches"]
        # By whether the port shares its device.
        self._tx_ports = {False: datapath["stt_entrances"], True: datapath["stt_peer_ports"]}
        # By match, then by whether the port is ptap.
        self._by_match: dict[Match, dict[bool, Port]] = {}
        self._ranks: Counter[int] = Counter()

    def clash(self, spec: PortSpec) -> str | None:
        """The name of another port that takes the same frames."""
        holder = self._by_match.get(match_of(spec), {}).get(spec.ptap)
        return holder.spec.name if holder and holder.spec.name != spec.name else None

    def has_match(self, frame: Stray) -> bool:
        return any(
            Match(
                None if rank & Rank.ANY_REMOTE else frame.remote,
                None if rank & (Rank.LOCAL_ANY | Rank.LOCAL_UNSET) else frame.local,
                0 if rank & Rank.ANY_KEY else frame.key,
                frame.dst_port,
                rank,
            )
            in self._by_match
            for rank in +self._ranks
        )

    def adopt(self, ports: list[Port]) -> None:
        for port in ports:
            self._enter(port)
        for shared, table in self._tx_ports.items():
            own = (port for port in ports if is_shared(port.spec.attachment) == shared)
            table.replace_all({key: port.packed for port in own if (key := _tx_key_of(port))})
        self._matches.replace_all(
            {match.pack(): same[min(same)].packed for match, same in self._by_match.items()}
        )
        self._publish_ranks()

    def replace(self, old: Port | None, new: Port | None) -> None:
        """The new entries go in before the old ones go out, so that a changed port has no gap."""
        if old:
            self._leave(old)
        if new:
            match = self._enter(new)
            if tx_key := _tx_key_of(new):
                self._tx_ports[is_shared(new.spec.attachment)].put(tx_key, new.packed)
            self._write_match(match)
        self._publish_ranks()
        if old:
            self._write_match(match_of(old.spec))
            tx_key, table = _tx_key_of(old), self._tx_ports[is_shared(old.spec.attachment)]
            is_kept = new and tx_key == _tx_key_of(new)
            # Where ports swap peers, another may have the entry by now.
            if tx_key and not is_kept and table.get(tx_key) == old.packed:
                table.discard(tx_key)

    def withdraw(self, port: Port) -> None:
        """Frees the port's match for another. It receives nothing until it is replaced."""
        self._leave(port)
        self._write_match(match_of(port.spec))

    def _leave(self, port: Port) -> None:
        match = match_of(port.spec)
        holder = self._by_match.get(match, {}).get(port.spec.ptap)
        if holder and holder.spec.name == port.spec.name:
            del self._by_match[match][port.spec.ptap]
            self._ranks[match.rank] -= 1

    def _enter(self, port: Port) -> Match:
        match = match_of(port.spec)
        self._by_match.setdefault(match, {})[port.spec.ptap] = port
        self._ranks[match.rank] += 1
        return match

    def _write_match(self, match: Match) -> None:
        if same_match := self._by_match.get(match):
            self._matches.put(match.pack(), same_match[min(same_match)].packed)
        else:
            self._by_match.pop(match, None)
            self._matches.discard(match.pack())

    def _publish_ranks(self) -> None:
        self._datapath.configure(ranks_in_use=sum(1 << rank for rank in +self._ranks))
