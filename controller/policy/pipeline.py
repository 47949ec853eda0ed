"""The flows of one switch.

A frame is given its network and its location of arrival, passes port security where that is on,
teaches the switch its source address, and goes to the learned location of its destination, or else
to the whole network. No flow sends a frame to the controller: the switch learns by itself, with the
`learn` action. layout.py numbers the tables.

Open vSwitch repeats a `learn` whenever it collects a cached flow's counters, up to half a second
after the frames passed. Frames from before a move would thus teach the old location again. So:

- Steady traffic refreshes only HEARD, which holds no location. WHERE is written when it changes.
- A move is learned behind a select group. That makes the datapath look the frame up a second
  time, and the second cached flow counts only frames that arrived after the move.

A learned flow names a location and outputs nothing. DELIVER has a flow only for the locations that
are in the network now, so an outdated entry causes flooding and never a leak.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from ..config import Address
from ..openflow import fields, messages
from ..openflow.actions import (
    POP_VLAN,
    PUSH_VLAN,
    apply,
    goto,
    group,
    learn,
    move,
    output,
    resubmit,
    set_field,
)
from ..openflow.fields import ETH_DST, ETH_SRC, IN_PORT, VLAN_PRESENT, VLAN_VID
from ..openflow.messages import Flow
from ..openflow.stt_port import SttPort
from . import layout, port_security, probes
from .layout import ARRIVAL, HAD_ROOM, HAS_MOVED, IS_HEARD, LEARNED, MAC, NETWORK, Table
from .plan import LocalNetwork, Plan, TenantPort

_MULTICAST: Final = 1 << 40
_FROM_A_PORT: Final = ARRIVAL.masked(0, 2**128 - 2**32)

SET_GROUP: Final = messages.set_select_group(layout.RELEARN_GROUP, resubmit(Table.RELEARN))
DELETE_GROUP: Final = messages.delete_group(layout.RELEARN_GROUP)


def build_flows(plan: Plan, wide_key_field: fields.Field | None) -> list[Flow]:
    """Later tables come first, so that no frame is let into a network that is half built."""
    if plan.host is None:
        return []
    flows = [*_shared_flows(), *_guard_flows(plan), *_known_source_flows(plan)]
    flows += [*port_security.build_flows(plan), *probes.build_flows(plan)]
    for network in plan.networks:
        flows += _learning_flows(network)
        flows += _port_flows(network)
        if plan.stt_port is not None:
            flows += _peer_flows(network, SttPort(plan.stt_port, wide_key_field))
    return sorted(flows, key=lambda flow: (-flow.table, -flow.priority))


def _shared_flows() -> Iterator[Flow]:
    yield Flow(Table.FIND_SOURCE, 1, ETH_SRC.masked(_MULTICAST, _MULTICAST))
    find_source = apply(move(ETH_SRC, MAC), resubmit(Table.WHERE))
    yield Flow(Table.FIND_SOURCE, 0, b"", find_source + goto(Table.CHECK_SOURCE))

    # The source is neither new nor where it was.
    yield Flow(Table.CHECK_SOURCE, 0, b"", apply(set_field(HAS_MOVED, 1), group(layout.RELEARN_GROUP)))

    yield Flow(Table.CHECK_ROOM, 2, HAD_ROOM.equals(1), goto(Table.REFRESH))
    # Each unknown source costs every switch that sees it an upcall, on the tunnel port that all
    # tenants share. So a port's flood of addresses ends here.
    yield Flow(Table.CHECK_ROOM, 1, _FROM_A_PORT)
    yield Flow(Table.CHECK_ROOM, 0, b"", goto(Table.FIND_DESTINATION))

    flood = goto(Table.FLOOD_PORTS)
    yield Flow(Table.FIND_DESTINATION, 2, ETH_DST.masked(_MULTICAST, _MULTICAST), flood)
    # The first frame of an address that has moved to a port here goes to every host, to tell them all.
    yield Flow(Table.FIND_DESTINATION, 1, _FROM_A_PORT + HAS_MOVED.equals(1), flood)
    find_destination = apply(
        set_field(LEARNED, 0), move(ETH_DST, MAC), resubmit(Table.WHERE), resubmit(Table.HEARD)
    )
    yield Flow(Table.FIND_DESTINATION, 0, b"", find_destination + goto(Table.DELIVER))
    yield Flow(Table.DELIVER, 0, b"", flood)


def _guard_flows(plan: Plan) -> Iterator[Flow]:
    """Drops what no network admits."""
    guarded = {port.number for network in plan.networks for port in network.ports if port.vlan}
    if plan.stt_port is not None:
        guarded.add(plan.stt_port)
        # Never from a tunnel into a tunnel.
        yield Flow(Table.FLOOD_PEERS, 2, IN_PORT.equals(plan.stt_port))
    for number in sorted(guarded):
        yield Flow(Table.CLASSIFY, layout.REFUSE_PRIORITY, IN_PORT.equals(number))
    if plan.drop_unlisted_ports:
        # Every arriving frame matches. An empty match could replace another app's flow.
        yield Flow(Table.CLASSIFY, layout.UNLISTED_PRIORITY, NETWORK.equals(0))


def _known_source_flows(plan: Plan) -> Iterator[Flow]:
    """OpenFlow cannot compare two registers, so each location has a flow that matches both."""
    locations = {port.number for network in plan.networks for port in network.ports}
    locations.update(map(layout.peer_location, plan.peers))
    for location in sorted(locations):
        yield Flow(
            Table.CHECK_SOURCE, 3, ARRIVAL.equals(location) + LEARNED.equals(location), goto(Table.REFRESH)
        )


def _learning_flows(network: LocalNetwork) -> Iterator[Flow]:
    age, limit = network.learning.mac_age, network.learning.mac_limit

    def learn_where(limit: int, port: int = 0) -> bytes:
        cookie = layout.learned_cookie(network.key, age, port)
        return learn(
            Table.WHERE,
            cookie,
            [NETWORK, MAC],
            (ARRIVAL, LEARNED),
            idle_timeout=age,
            limit=limit,
            result=HAD_ROOM,
        )

    in_network = NETWORK.equals(network.key)
    is_new, check_room = in_network + LEARNED.equals(0), goto(Table.CHECK_ROOM)
    for port in network.ports:
        learn_here = apply(learn_where(network.learning.port_mac_limit, port.number))
        yield Flow(Table.CHECK_SOURCE, 2, is_new + ARRIVAL.equals(port.number), learn_here + check_room)
    yield Flow(Table.CHECK_SOURCE, 1, is_new, apply(learn_where(limit)) + check_room)

    # HEARD needs no limit, as only addresses in WHERE get this far.
    cookie, onward = layout.learned_cookie(network.key, age), goto(Table.FIND_DESTINATION)
    learn_heard = learn(Table.HEARD, cookie, [NETWORK, MAC], (1, IS_HEARD), hard_timeout=age)
    yield Flow(Table.REFRESH, 1, in_network, apply(learn_heard) + onward)
    # Moves have room to spare, so that a full network still follows them. They need some limit
    # all the same, because an address that moves frees its place at a port.
    yield Flow(Table.RELEARN, 1, in_network, apply(learn_where(2 * limit), learn_heard) + onward)


def _port_flows(network: LocalNetwork) -> Iterator[Flow]:
    for port in network.ports:
        yield admit_port(network, port)
        yield _deliver(network, port.number, _output_to(port))
    to_all = apply(*map(_output_to, network.ports))
    yield Flow(Table.FLOOD_PORTS, 1, NETWORK.equals(network.key), to_all + goto(Table.FLOOD_PEERS))


def _output_to(port: TenantPort) -> bytes:
    if not port.vlan:
        return output(port.number)
    return PUSH_VLAN + set_field(VLAN_VID, VLAN_PRESENT | port.vlan) + output(port.number) + POP_VLAN


def _peer_flows(network: LocalNetwork, stt_port: SttPort) -> Iterator[Flow]:
    if not stt_port.carries(network.key) or not network.peers:
        return
    for peer in network.peers:
        yield admit_peer(network, peer, stt_port)
        # A peer's frame for an address believed to be remote floods our ports: it may have moved here.
        yield _deliver(network, layout.peer_location(peer), stt_port.send(network.key, peer), _FROM_A_PORT)
    to_peers = stt_port.send(network.key, *network.peers)
    yield Flow(Table.FLOOD_PEERS, 1, NETWORK.equals(network.key), apply(to_peers))


def admit_port(network: LocalNetwork, port: TenantPort) -> Flow:
    match, untag = IN_PORT.equals(port.number), b""
    if port.vlan:
        match, untag = match + VLAN_VID.equals(VLAN_PRESENT | port.vlan), POP_VLAN
    return _admit(network, port.number, match, untag, is_secured=port.sources is not None)


def admit_peer(network: LocalNetwork, peer: Address, stt_port: SttPort) -> Flow:
    return _admit(network, layout.peer_location(peer), stt_port.match(network.key, peer))


def _admit(
    network: LocalNetwork, location: int, match: bytes, untag: bytes = b"", is_secured: bool = False
) -> Flow:
    label = apply(untag, set_field(NETWORK, network.key), set_field(ARRIVAL, location))
    return Flow(
        Table.CLASSIFY,
        layout.ADMIT_PRIORITY,
        match,
        label + goto(Table.CHECK_MAC if is_secured else Table.FIND_SOURCE),
    )


def _deliver(network: LocalNetwork, location: int, actions: bytes, condition: bytes = b"") -> Flow:
    match = NETWORK.equals(network.key) + LEARNED.equals(location) + IS_HEARD.equals(1) + condition
    return Flow(Table.DELIVER, 1, match, apply(actions))
