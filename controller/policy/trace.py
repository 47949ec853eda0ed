"""Whether two ports can talk, step by step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Final, NamedTuple

from ..config import Address
from ..config.document import quote, suggest
from ..openflow import messages
from . import pipeline
from .conversation import Conversation
from .layout import Table, flow_cookie
from .plan import LocalNetwork, TenantPort
from .problems import Kind, Problem
from .report import FORMAT, Report
from .site import HostState, Site
from .switch import Switch

# In seconds.
ROUND_TIME: Final = 0.25
_MAX_ROUNDS: Final = 24
# A switch adds frames to a flow's counter up to half a second late, so earlier ones would pass for probes.
_QUIET_ROUNDS: Final = 4
# From a group address. The far switch counts it under the network's key, and gives it to no tenant.
_PROBE: Final = (bytes.fromhex("025354540003 035354540003 88b5") + b"ovs-stt trace").ljust(60, b"\0")


class _Failure(Exception):
    def __init__(self, reason: str, may_pass: bool = False) -> None:
        """`may_pass` means that another round could have another outcome."""
        super().__init__(reason)
        self.may_pass = may_pass


class _End(NamedTuple):
    """A port, as a member of one network."""

    name: str
    host: str
    address: Address
    switch: Switch
    problems: list[Problem]
    network: LocalNetwork
    port: TenantPort


class Trace:
    """Call `advance` every `ROUND_TIME`, until it returns the report."""

    def __init__(self, site: Site, one: str, other: str) -> None:
        """The ports are written HOST/PORT."""
        self._site = site
        self._names = (one, other)
        self._round = 0
        self._probe_rounds = 0
        self._ends: list[_End] = []
        self._asked: set[Switch] = set()
        # How many frames each host had received from the other under the key, in each round.
        self._counts: dict[str, list[int]] = {}

    def advance(self) -> Report | None:
        self._round += 1
        checks: dict[str, Callable[[], Iterator[str]]] = {
            "membership": self._check_membership,
            "port security": self._check_port_security,
            "flows": self._check_flows,
            "tunnel": self._check_tunnel,
        }
        steps, reason = [], None
        for step, check in checks.items():
            try:
                for text in check():
                    steps.append({"step": step, "ok": True, "text": text})
            except _Failure as failure:
                if failure.may_pass and self._round < _MAX_ROUNDS:
                    return None
                reason = str(failure)
                steps.append({"step": step, "ok": False, "text": reason})
                break
        return {
            "format": FORMAT,
            "file_digest": f"{self._site.file_digest:012x}",
            "ports": list(self._names),
            "can_talk": reason is None,
            "reason": reason,
            "steps": steps,
        }

    def _check_membership(self) -> Iterator[str]:
        states = {state.host.name: state for state in self._site.states() if state.host}
        one, other = (self._find_memberships(name, states) for name in self._names)
        shared = sorted(one.keys() & other.keys())
        if not shared:
            first, second = self._names
            raise _Failure(f"{first} is in {', '.join(one)}, but {second} is in {', '.join(other)}")
        self._ends = [one[shared[0]], other[shared[0]]]
        for end in self._ends:
            vlan = f", under VLAN {end.port.vlan}" if end.port.vlan else ""
            yield f"{end.name} is in {end.network.name}{vlan}"

    def _find_memberships(self, name: str, states: dict[str, HostState]) -> dict[str, _End]:
        """By network."""
        host_name, _, port_name = name.partition("/")
        if host_name not in states:
            raise _Failure(f"the file has no host {quote(host_name)}{suggest(host_name, states)}")
        host, _, switch, problems = states[host_name]
        if not (host and switch and switch.is_answering):
            cause = _first(problems, Kind.SWITCH_REFUSED) or _first(problems, Kind.NOT_CONNECTED)
            raise _Failure(f"host {host_name} cannot be asked, though its old flows may still work: {cause}")
        if switch not in self._asked:
            self._asked.add(switch)
            switch.report_wanted(with_audit=True)
        if cause := _first(problems, Kind.CONTROLLERS_DISAGREE, Kind.UNLISTED):
            # What this controller plans may not be what the switch does.
            raise _Failure(f"host {host_name}: {cause}")
        if switch.awaits_report or switch.is_updating:
            raise _Failure(f"host {host_name} has not yet confirmed its flows", may_pass=True)
        number = next((number for number, each in switch.ports.items() if each == port_name), None)
        if number is None:
            hint = suggest(port_name, switch.ports.values())
            raise _Failure(f"the bridge of host {host_name} has no port {quote(port_name)}{hint}")
        found = {
            network.name: _End(name, host_name, host.address, switch, problems, network, port)
            for network in switch.plan.networks
            for port in network.ports
            if port.number == number
        }
        if not found:
            cause = _first(problems, Kind.PORT_REFUSED, port=port_name)
            raise _Failure(f"host {host_name}: {cause}" if cause else f"{name} is in no network")
        if number in switch.down_ports:
            raise _Failure(f"the link of {name} is down")
        return found

    def _check_port_security(self) -> Iterator[str]:
        if self._ends[0].port.sources is None:
            yield f"off in {self._ends[0].network.name}"
            return
        for end in self._ends:
            if cause := _first(end.problems, Kind.MAC_UNKNOWN, Kind.VIOLATION, port=end.port.name):
                raise _Failure(f"host {end.host}: {cause}")
            yield f"nothing from {end.name} has been dropped lately"

    def _check_flows(self) -> Iterator[str]:
        for end, far in zip(self._ends, reversed(self._ends), strict=True):
            admitting = {flow_cookie(pipeline.admit_port(end.network, end.port))}
            if end.host != far.host:
                admitting.add(self._find_peer_flow(end, far))
            partial = []
            for shadow in end.switch.shadows:
                if shadow.covers & admitting or (shadow.covers and _is_on_every_path(shadow.table)):
                    raise _Failure(f"host {end.host}: {shadow.problem().text}")
                if end.port.number in shadow.ports:
                    partial.append(f"; {shadow} can take some frames first")
            yield f"host {end.host} has the flows for {end.port.name}{''.join(partial[:3])}"

    def _find_peer_flow(self, end: _End, far: _End) -> int:
        """Returns the cookie of the flow that admits the far host's frames."""
        network, stt_port = end.network, end.switch.stt_port
        if far.host in end.switch.held_back.get(network.name, ()):
            cause = f"host {far.host} may still use the key of {network.name} for another network"
            raise _Failure(cause, may_pass=True)
        if not stt_port or not stt_port.carries(network.key) or far.address not in network.peers:
            cause = _first(end.problems, Kind.STT_PORT, Kind.FLOWS_REFUSED, Kind.LIMIT_REACHED) or ""
            raise _Failure(f"host {end.host}: {cause or f'no flows lead to {far.host}'}", may_pass=not cause)
        return flow_cookie(pipeline.admit_peer(network, far.address, stt_port))

    def _check_tunnel(self) -> Iterator[str]:
        one, other = self._ends
        if one.host == other.host:
            yield "not needed, since both ports are on one host"
            return
        self._probe_rounds += 1
        for end, far in ((one, other), (other, one)):
            end.switch.run_errand(self._probe(end, far, self._find_peer_flow(end, far)))
        for sender, receiver in ((one, other), (other, one)):
            way = f"key {one.network.key:#x} from {sender.host} to {receiver.host}"
            counts = self._counts.get(receiver.host, [])[_QUIET_ROUNDS - 1 :]
            if not counts or counts[-1] <= counts[0]:
                remedy = f"run `ovs-stt doctor {sender.address}` on {receiver.host}"
                if cause := _first(sender.problems, Kind.WRONG_ADDRESS):
                    remedy = f"host {sender.host}: {cause}"
                raise _Failure(f"nothing arrives under {way}; {remedy}", may_pass=True)
            yield f"frames arrive under {way}"

    def _probe(self, end: _End, far: _End, cookie: int) -> Conversation[None]:
        """Counts what has come from the far host, and sends it a frame."""
        requests = [messages.count_flows(cookie, messages.WHOLE_COOKIE, Table.CLASSIFY)]
        if self._probe_rounds >= _QUIET_ROUNDS and end.switch.stt_port:
            to_peer = end.switch.stt_port.send(end.network.key, far.address)
            requests.append(messages.packet_out(to_peer, _PROBE))
        packets, _ = messages.parse_counts((yield requests))
        self._counts.setdefault(end.host, []).append(packets)


def _is_on_every_path(table: int) -> bool:
    return Table.FIND_SOURCE <= table <= Table.FLOOD_PEERS


def _first(problems: list[Problem], *kinds: Kind, port: str | None = None) -> str | None:
    return next((each.text for each in problems if each.kind in kinds and port in (None, each.port)), None)
