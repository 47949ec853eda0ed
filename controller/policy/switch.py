"""One connected switch: when it is read and written, and what it should hold."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Final, NamedTuple, Protocol

from ..config import Address, Config, Host, Network
from ..openflow import messages
from ..openflow.messages import Flow, FlowEntry, Message
from ..openflow.stt_port import SttPort
from . import records
from .admission import Origin
from .agreement import Agreement, ControllerId
from .conversation import REPLY_TIMEOUT, SILENCE_TIME, Conversation, Rounds, Send
from .database import Databases, Label, stt_port_fault
from .flow_table import FlowTable
from .key_hold import KeyHold
from .key_ledger import KeyLedger, KeyUse
from .layout import INSTALLED_COOKIE, LEARNED_COOKIE, OWNER_MASK, Table
from .learned import LearnedAddress, find_full_ports, parse_learned
from .moves import Move, Moves, PortMoves
from .plan import LocalNetwork, Plan, attach_ports
from .port_security import Violations
from .probes import BURSTS, Tunnels
from .problems import Kind, Problem
from .shadows import Shadow, find_shadows

AUDIT_INTERVAL: Final = 3.0
# How long a change of ports waits for the host's database to catch up with it.
_DATABASE_WAIT: Final = 1.5
_HARMLESS_STALL: Final = 1.0

_UNIDENTIFIED: Final = Problem(
    Kind.UNLISTED, "its flows stay as they are until the hosts' databases tell which host has this dpid"
)
_DEFERRED: Final = Problem(
    Kind.CONTROLLERS_DISAGREE, "it gets no flows from here while another controller's file is in force"
)


class Identity(NamedTuple):
    host: Host | None = None
    # Without a host: why it is certain to be none, if it is.
    unlisted: Problem | None = None
    # Whether it claims a host that it may not be.
    is_refused: bool = False


class Surroundings(Protocol):
    """What a switch needs of its site."""

    now: float
    config: Config
    file_digest: int
    probe_key: int
    names: records.Names
    databases: Databases
    keys: KeyLedger
    moves: Moves

    def identify(self, switch: Switch, recorded: str | None) -> Identity: ...
    def stands_by(self) -> bool: ...
    def publish(self, switch: Switch, networks: frozenset[str] | None) -> None: ...
    def find_hosts(
        self, network: Network, own: Host, recorded: records.Records
    ) -> tuple[list[str], list[Problem]]: ...
    def answering_hosts(self) -> set[str]: ...
    def absent_addresses(self) -> set[Address]: ...
    def keys_seen(self, host: Host, uses: Set[KeyUse], contested: Iterable[int] = ()) -> None: ...
    def addresses_moved(self, moved: Iterable[Move]) -> None: ...
    def switch_polled(self, switch: Switch) -> None: ...


class Switch:
    def __init__(
        self, site: Surroundings, dpid: int, origin: Origin, controller: ControllerId, send: Send
    ) -> None:
        self.dpid = dpid
        self.origin = origin
        self.host: Host | None = None
        self.is_refused = False
        self.ports: Mapping[int, str] = {}
        self.down_ports: Set[int] = set()
        self.labels: Mapping[int, Label] = {}
        self.plan = Plan()
        # The other hosts in each of its networks that have `join`.
        self.joined_peers: Mapping[str, frozenset[str]] = {}
        # The hosts that each network leaves out, because they may still use its key for another.
        self.held_back: Mapping[str, Set[str]] = {}
        # The keys, as digests, whose suspects decide its flows.
        self.watched_keys: Set[int] = set()
        self.shadows: list[Shadow] = []
        self.learned: list[LearnedAddress] = []
        self.awaits_report = False
        self.flows = FlowTable()
        self.tunnels = Tunnels()
        self.violations = Violations()
        self.agreement = Agreement(controller)
        self._site = site
        self._send = send
        self._rounds = Rounds(send, self._converse)
        self._records: list[Flow] = []
        self._plans_from_records = False
        self._written_stamp: int | None = None
        self._plan_problems: list[Problem] = []
        self._full_ports: list[Problem] = []
        self._hold: list[Problem] | None = None  # why nothing may be written, if so
        self._is_stale = False
        self._is_complete = False
        self._has_been_complete = False
        self._deleted: set[int] = set()  # ports whose records no longer count
        self._must_catch_up = False
        self._awaited_serial = 0
        self._waits_until: float | None = None
        self._is_waiting = False
        self._audit_is_due = False
        self._poll_is_due = False
        self._last_audit = site.now
        self._errands: deque[Conversation[None]] = deque()
        self._port_moves = PortMoves(site.moves)

    @property
    def name(self) -> str:
        return f"host {self.host.name}" if self.host else f"switch {self.dpid:016x}"

    @property
    def is_answering(self) -> bool:
        return self._rounds.silence < SILENCE_TIME

    @property
    def is_gone(self) -> bool:
        return self.is_refused or self._rounds.silence > REPLY_TIMEOUT

    @property
    def is_updating(self) -> bool:
        return self._is_stale or not (self._is_complete or self.flows.faults)

    @property
    def stt_port(self) -> SttPort | None:
        return None if self.plan.stt_port is None else SttPort(self.plan.stt_port, self.flows.wide_key_field)

    @property
    def in_sync(self) -> bool:
        """Whether the switch has confirmed every flow that the file and its ports call for."""
        if not self._is_complete or self._is_stale or not self.is_answering or self.agreement.rivals:
            return False
        # A host that answers is about to let go of its key. One that does not is that host's problem.
        answering = self._site.answering_hosts() if self.held_back else set()
        is_waiting = any(hosts & answering for hosts in self.held_back.values())
        return not is_waiting and self._port_moves.has_caught_up

    def problems(self) -> list[Problem]:
        if self._hold is not None:
            return self.agreement.problems() or self._hold
        found = [*self.agreement.problems(), *self._plan_problems, *self.flows.faults, *self._full_ports]
        return found + self.violations.problems() + [each.problem() for each in self.shadows if each.covers]

    def ports_changed(self, ports: Mapping[int, str], deleted: int | None = None) -> None:
        """Also the first event of a connection. A port may be `deleted` and yet be back in `ports`."""
        if deleted is not None:
            self._deleted.add(deleted)
        elif ports == self.ports and ports:
            return
        self.ports, self._must_catch_up = ports, True
        self.replan()

    def config_changed(self) -> None:
        # It may name another database.
        self._must_catch_up = True
        self.replan()

    def replan(self) -> None:
        self._is_stale, self._is_waiting = True, False
        self._rounds.advance()

    def report_wanted(self, with_audit: bool = False) -> None:
        """What a report shows is fresh once `awaits_report` is false again."""
        self.awaits_report = self._poll_is_due = True
        self._audit_is_due |= with_audit
        self._rounds.advance()

    def run_errand(self, errand: Conversation[None]) -> None:
        self._errands.append(errand)
        self._rounds.advance()

    def follow_moves(self) -> None:
        self._rounds.advance()

    def replies_received(self, replies: list[Message]) -> None:
        if not self.is_answering:
            self._restart_clocks()
        self._rounds.replies_received(replies)

    def time_passed(self, stall: float) -> None:
        """Call it once a second. `stall` is the time for which that was not done."""
        now = self._site.now
        self._rounds.forgive(stall)
        # Answers outlast a shorter one. A controller that is always a little late must still reach verdicts.
        if stall > _HARMLESS_STALL:
            self._restart_clocks()
        if now - self._last_audit > AUDIT_INTERVAL - 0.5 or self._hold is not None or self.agreement.rivals:
            self._last_audit, self._audit_is_due = now, True
        self._poll_is_due, self._is_waiting = True, False
        self._rounds.advance()
        self._rounds.time_passed(now)

    def send_probes(self, burst: int) -> None:
        """They have no reply, so they need not wait for a long round to end."""
        if self.is_answering and (probes := self.tunnels.probes[burst::BURSTS]):
            self.tunnels.probes_sent(self._site.now)
            self._send(probes)

    def _restart_clocks(self) -> None:
        self.tunnels.restart_clock()
        self.agreement.restart_clock(self._site.now)

    def _converse(self) -> Conversation[None]:
        if self.is_refused:
            return
        if self._is_stale and not self._is_waiting:
            yield from self._update()
        if not self._is_stale:
            yield from self._port_moves.catch_up(self.plan)
        while self._errands:
            yield from self._errands.popleft()
        if self._audit_is_due and not self.is_refused:
            self._audit_is_due = False
            yield from self._audit()
        if self._poll_is_due:
            self._poll_is_due = False
            yield from self._poll()

    def _audit(self) -> Conversation[None]:
        yield from self.flows.audit()
        # A controller that can read the database may change a record, and leave the count as it was.
        yield from self._survey(with_records=self._plans_from_records)
        if self._hold is not None or not self.flows.is_known or not self._may_write():
            self._is_stale = True

    def _poll(self) -> Conversation[None]:
        """Also the sign of life of a switch that has no peers."""
        is_for_report = self.awaits_report
        yield from self.tunnels.check(self._site.now)
        if self.violations.is_needed and (is_for_report or self._last_audit == self._site.now):
            yield from self.violations.check(self._site.now, is_news=True)
        if is_for_report:
            replies = yield [messages.list_flows(LEARNED_COOKIE, OWNER_MASK)]
            self.shadows = (yield from find_shadows()) if self.host else []
            self.awaits_report = False
            self.learned = parse_learned(messages.parse_flows(replies))
            self._full_ports = list(find_full_ports(self.plan, self.learned))
        self._site.switch_polled(self)

    def _survey(self, with_records: bool) -> Conversation[list[FlowEntry]]:
        """Meets the other controllers, and returns the switch's records."""
        requests = self.agreement.ask(self._site.file_digest, is_listed=self.host is not None)
        if with_records:
            requests.append(messages.list_flows(INSTALLED_COOKIE, OWNER_MASK, Table.RECORDS))
        flows = list(messages.parse_flows((yield requests)))
        found = [flow for flow in flows if flow.table == Table.RECORDS]
        self.flows.expect(flow.cookie for flow in found)
        removals = self.agreement.read(
            (flow for flow in flows if flow.table == Table.CONTROLLERS), self._site.now
        )
        if self.agreement.stamp != self._written_stamp:
            self.flows.forget()
        if removals:
            yield removals
        return found

    def _may_write(self) -> bool:
        # A switch that has just started goes to the controller whose file the others follow.
        is_blank = self.agreement.stamp is None and self.host is not None
        return not self.agreement.stands_by and not (is_blank and self._site.stands_by())

    def _update(self) -> Conversation[None]:
        site, config = self._site, self._site.config
        found = yield from self._survey(with_records=True)
        if config is not site.config:
            # The other controllers have not been asked about this file.
            return
        recorded = records.Records(found, site.names)
        earlier, (self.host, unlisted, self.is_refused) = self.host, site.identify(self, recorded.host)
        is_certain = self.host is not None or unlisted is not None
        if self.host and (earlier is None or earlier.name != self.host.name):
            # Once more, to leave a notice first.
            self._must_catch_up = True
            return
        if not is_certain or not self._may_write():
            yield from self._stand_by([_DEFERRED if is_certain else _UNIDENTIFIED])
        elif self.host and self._must_wait(self.host):
            self._is_waiting = True
        else:
            yield from self._write(recorded, unlisted)

    def _stand_by(self, reasons: list[Problem]) -> Conversation[None]:
        self._hold, self._is_stale, self._is_complete = reasons, False, False
        self.joined_peers, self.held_back = {}, {}
        if self.host:
            self._site.keys.forget(self.host.name)
        self.flows.forget()
        self.tunnels.follow(Plan())
        self._site.publish(self, None)
        deleted, self._deleted = self._deleted, self._deleted.difference(self.ports)
        if self.agreement.stands_by and self.agreement.has_other_writer:
            self._deleted.clear()
        elif deleted:
            yield from self.flows.cut_off(deleted, deleted.intersection(self.ports))

    def _must_wait(self, host: Host) -> bool:
        """The labels must be as new as the ports: a name can pass from one tenant's port to another's."""
        if not host.ovsdb:
            return False
        if self._must_catch_up:
            self._must_catch_up = False
            self._awaited_serial = self._site.databases.catch_up(host)
        if not self._deleted.isdisjoint(self.ports):
            # A new port has a deleted one's number, and is in that one's network until the flows change.
            return False
        if self._waits_until is None:
            self._waits_until = self._site.now + _DATABASE_WAIT
        return (
            self._site.databases.is_behind(host, self._awaited_serial) and self._site.now < self._waits_until
        )

    def _write(self, recorded: records.Records, unlisted: Problem | None) -> Conversation[None]:
        site, host = self._site, self.host
        self._hold, self._is_stale, self._waits_until = None, False, None
        if host:
            site.keys_seen(host, recorded.key_uses, recorded.contested)
        hold = KeyHold(site.keys, recorded, self.agreement.is_alone)
        plan, kept = self._make_plan(host, recorded, hold) if host else (Plan(), [])
        self.held_back, self.watched_keys = hold.held_back, hold.watched_keys()
        if unlisted:
            self._plan_problems, self.joined_peers = [unlisted], {}
            site.publish(self, None)
        deleted, self._deleted = self._deleted, set()
        is_blank = self.agreement.stamp is None
        claim = self.agreement.claim(is_listed=host is not None)
        self._written_stamp = self.agreement.stamp
        moved = self._port_moves.find_arrivals(plan, self.labels, deleted, site.absent_addresses)
        is_same = (plan, kept) == (self.plan, self._records)
        if is_same and not (claim or deleted or moved) and self.flows.is_known:
            return
        self._is_complete = False
        if host:
            site.keys_seen(host, recorded.key_uses | hold.uses)
            moved += yield from self._port_moves.find_departures(host, is_blank)
        if claim:
            yield claim
        if hold.taken_over:
            # Flows are added before others are deleted, which would briefly join a key's two networks.
            rest = tuple(network for network in plan.networks if network.name not in hold.taken_over)
            old_uses = map(records.use_record, recorded.key_uses)
            yield from self.flows.install(self.name, replace(plan, networks=rest), [*kept, *old_uses])
        yield from self.flows.install(self.name, plan, kept)
        self.plan, self._records, self._full_ports = plan, kept, []
        self.tunnels.follow(plan)
        self.violations.follow(plan)
        if host:
            site.keys_seen(host, hold.uses)
        site.addresses_moved(moved)
        if self.violations.is_needed and not self._has_been_complete:
            yield from self.violations.check(site.now, is_news=False)
        self._is_complete, self._has_been_complete = not self.flows.faults, True

    def _read_host(self, host: Host, recorded: records.Records) -> tuple[Mapping[int, Label], bool]:
        """The labels of its ports, and whether its STT port would mix tenants up."""
        self._plans_from_records = False
        if not host.ovsdb:
            return {}, False
        if bridge := self._site.databases.current_bridge(host, self.dpid, self._awaited_serial):
            return bridge.labels(self.ports), stt_port_fault(host, bridge) is not None
        self._plans_from_records = True
        lasting = {number: name for number, name in self.ports.items() if number not in self._deleted}
        return recorded.labels(lasting), recorded.has_unsafe_stt_port

    def _make_plan(self, host: Host, recorded: records.Records, hold: KeyHold) -> tuple[Plan, list[Flow]]:
        site, config = self._site, self._site.config
        self.labels, is_isolated = self._read_host(host, recorded)
        kept = [records.host_record(host, is_isolated)] if host.ovsdb or host.dpid is None else []
        kept += records.label_records(config, self.ports, self.labels)
        stt_port, members, self._plan_problems = attach_ports(config, host, self.ports, self.labels)
        site.publish(self, frozenset(members))
        networks, joined_peers = [], {}
        for name, ports in members.items():
            network = config.networks[name]
            hosts, problems = site.find_hosts(network, host, recorded)
            self._plan_problems += problems
            if network.join:
                joined_peers[name] = frozenset(hosts)
                kept += records.member_records(name, hosts)
            others = hold.admit(name, [peer for peer in hosts if peer != host.name and not is_isolated])
            peers = tuple(config.hosts[peer].address for peer in others)
            networks.append(LocalNetwork(name, network.key, ports, peers, network.learning))
        self.joined_peers = joined_peers
        kept += hold.records()
        return Plan(host, stt_port, tuple(networks), config.drop_unlisted_ports, site.probe_key), kept
