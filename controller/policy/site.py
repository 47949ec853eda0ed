"""All hosts together: which switch is which host, who is in which network, and what is wrong."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Final, NamedTuple

from ..config import Address, Config, Host, Network
from ..config.model import MAX_HOSTS_PER_NETWORK
from . import probes
from .admission import Admission, Origin, Refusals, describe_unlisted
from .agreement import ControllerId, digest_file
from .conversation import Send
from .database import Database, Databases
from .key_ledger import KeyLedger, KeyUse
from .moves import Move, Moves
from .problems import Kind, Problem, name_some
from .records import Names, Records
from .switch import Identity, Switch

TICK: Final = 1.0
# After its own start, the controller gives the switches this long before it logs them as missing.
_START_TIME: Final = 4.0
_NOT_CONNECTED: Final = Problem(Kind.NOT_CONNECTED, "not connected")
_SILENT: Final = Problem(
    Kind.NOT_CONNECTED, "has stopped answering; the host or its ovs-vswitchd is down or cut off"
)

_log = logging.getLogger(__name__)


class HostState(NamedTuple):
    """A host of the file, or a dpid that is not in it."""

    host: Host | None
    dpid: int | None
    switch: Switch | None
    problems: list[Problem]


class Site:
    def __init__(
        self,
        config: Config,
        now: float,
        catch_up: Callable[[str, int], None],
        is_local: Callable[[Address], bool] = lambda _: False,
    ) -> None:
        self.now = self._started = now
        self.switches: list[Switch] = []
        self.databases = Databases(catch_up)
        self.keys = KeyLedger()
        self.moves = Moves()
        self._is_local = is_local
        # The networks in which each switch has a port, where that is known.
        self._networks: dict[Switch, tuple[str, frozenset[str]]] = {}
        self._members: tuple[set[str], dict[str, set[str]]] | None = None
        self._logged: dict[str, list[Problem]] = {}
        self._logged_down: dict[Switch, list[object]] = {}
        self.config_changed(config)

    def config_changed(self, config: Config) -> None:
        self.config = config
        self.file_digest = digest_file(config)
        self.probe_key = probes.choose_key(config)
        self.names = Names(config)
        self.host_names = {host.address: host.name for host in config.hosts.values()}
        self.admission = Admission(config, self._is_local)
        self._refusals = Refusals()
        # Their databases tell their dpids.
        self._without_dpid = [host for host in config.hosts.values() if host.dpid is None and host.ovsdb]
        self._mac_age = max((network.learning.mac_age for network in config.networks.values()), default=0)
        self.keys.config_changed(config)
        self.databases.hosts_changed(config.hosts)
        for switch in self.switches:
            switch.config_changed()

    def connected(self, dpid: int, origin: Origin, controller: ControllerId, send: Send) -> Switch:
        """The switch waits for its ports."""
        switch = Switch(self, dpid, origin, controller, send)
        if not self.find_false_claim(dpid, origin):
            switch.host = self.config.hosts_by_dpid.get(dpid)
        self._replan_hosts({host.name for host in self._without_dpid if self.databases.dpid(host) == dpid})
        self.switches.append(switch)
        return switch

    def find_false_claim(self, dpid: int, origin: Origin) -> Host | None:
        """Returns the host whose dpid a new switch has, if it may not be that host. Any thread may ask."""
        host = self.config.hosts_by_dpid.get(dpid)
        if host is None and not self.admission.find_hosts(origin):
            host = next((each.host for each in list(self.switches) if each.dpid == dpid and each.host), None)
        return host if host and not self.admission.admits(host, origin) else None

    def refused(self, host: Host, origin: Origin) -> None:
        """A switch has claimed to be this host, and may not be."""
        self._refusals.add(host, origin.address, self.now)

    def disconnected(self, switch: Switch) -> None:
        self.switches.remove(switch)
        self._logged_down.pop(switch, None)
        self.publish(switch, None)

    def database_changed(self, name: str, database: Database) -> None:
        host = self.config.hosts[name]
        earlier = self.databases.dpid(host)
        self.databases.update(name, database)
        dpid = self.databases.dpid(host)
        self._replan_hosts({name})
        if dpid != earlier:
            for switch in self.switches:
                if switch.host is None or switch.dpid in (earlier, dpid):
                    switch.replan()

    def time_passed(self, now: float) -> None:
        """Call it every `TICK`."""
        late, self.now = now - self.now - TICK, now
        self._refusals.time_passed(now)
        self.moves.time_passed(now, self._mac_age)
        self._replan_keys(self.keys.time_passed(now))
        for switch in self.switches:
            switch.time_passed(stall=late if late > TICK / 2 else 0.0)
        self._log_problems()

    def send_probes(self, burst: int) -> None:
        """Call it between ticks: an answer expires on a whole second, and is then soon missed."""
        for switch in self.switches:
            switch.send_probes(burst)

    def _replan_hosts(self, names: set[str]) -> None:
        for switch in self.switches if names else ():
            if switch.host and switch.host.name in names:
                switch.replan()

    def _replan_keys(self, keys: Set[int]) -> None:
        for switch in self.switches if keys else ():
            if not keys.isdisjoint(switch.watched_keys):
                switch.replan()

    def identify(self, switch: Switch, recorded: str | None) -> Identity:
        """`recorded` is the host that the switch was before."""
        origin = switch.origin
        host, is_certain = self._find_claim(switch, recorded)
        if host is None:
            problem = describe_unlisted(origin, self.admission.find_hosts(origin))
            return Identity(unlisted=problem if is_certain else None)
        if not self.admission.admits(host, origin):
            self.refused(host, origin)
            return Identity(is_refused=True)
        if switch.plan.host is None:
            self._refusals.withdraw(origin.address)
        if switch.host is None:
            # The STT port may have come here from another bridge.
            self._replan_hosts({host.name})
        return Identity(host)

    def _find_claim(self, switch: Switch, recorded: str | None) -> tuple[Host | None, bool]:
        """Returns the host that the switch says it is, and whether that is certain."""
        if host := self.config.hosts_by_dpid.get(switch.dpid):
            return host, True
        # A host with neither `dpid` nor `ovsdb` is known by its origin, and its bridge by the STT port.
        match self.admission.find_hosts(switch.origin):
            case [Host(dpid=None, ovsdb=None) as host] if host.stt_port in switch.ports.values():
                return host, True
        if (host := self.config.hosts.get(recorded or "")) and host.dpid is None and not host.ovsdb:
            # Neither the loss of that port nor a new source address may take a bridge's flows away.
            others = (each for each in self.switches if each is not switch and each.host == host)
            if not any(host.stt_port in each.ports.values() and each.is_answering for each in others):
                return host, True
        dpids = {host.name: self.databases.dpid(host) for host in self._without_dpid}
        claims = [name for name, dpid in dpids.items() if dpid == switch.dpid]
        # Open vSwitch may change a dpid when a port is added, and connects before the database says so.
        if recorded in dpids and not claims and all(other.dpid != dpids[recorded] for other in self.switches):
            claims = [recorded]
        if recorded in claims:
            return self.config.hosts[recorded], True
        admitted = [name for name in claims if self.admission.admits(self.config.hosts[name], switch.origin)]
        if len(admitted or claims) == 1:
            return self.config.hosts[(admitted or claims)[0]], True
        return None, not claims and None not in dpids.values()

    def answering_hosts(self) -> set[str]:
        return {switch.host.name for switch in self.switches if switch.host and switch.is_answering}

    def absent_addresses(self) -> set[Address]:
        answering = self.answering_hosts()
        return {address for address, name in self.host_names.items() if name not in answering}

    def keys_seen(self, host: Host, uses: Set[KeyUse], contested: Iterable[int] = ()) -> None:
        self._replan_keys(self.keys.note(host.name, uses, contested, self.now))

    def addresses_moved(self, moved: Iterable[Move]) -> None:
        before = self.moves.latest
        self.moves.add(moved, self.now)
        for switch in self.switches if self.moves.latest != before else ():
            switch.follow_moves()

    def stands_by(self) -> bool:
        """Whether some switch follows another controller's file."""
        return any(switch.agreement.stands_by for switch in self.switches)

    def publish(self, switch: Switch, networks: frozenset[str] | None) -> None:
        """Takes note of the networks in which a switch has ports. None is for not known."""
        if networks is None or switch.host is None:
            if self._networks.pop(switch, None):
                self._members = None
            return
        name = switch.host.name
        if self._networks.get(switch) == (name, networks):
            return
        self._networks[switch], self._members = (name, networks), None
        for other in self.switches:
            joined = other.joined_peers.items()
            if other is not switch and any(
                (name in hosts) != (network in networks) for network, hosts in joined
            ):
                other.replan()

    def find_hosts(self, network: Network, own: Host, recorded: Records) -> tuple[list[str], list[Problem]]:
        """The hosts of a network, for one of them. No host leaves because the controller cannot reach it."""
        if not network.join:
            return list(network.hosts), []
        known, members = self._find_members()
        hosts = self.config.hosts
        remembered = recorded.members.get(network.name) or set(network.hosts)
        unreachable = {name for name in remembered - known if hosts[name].ovsdb or name in network.hosts}
        found = sorted((members[network.name] | unreachable) & hosts.keys())
        usable = [name for name in found if hosts[name].address.version == own.address.version]
        usable = usable[:MAX_HOSTS_PER_NETWORK]
        if len(usable) == len(found):
            return usable, []
        cause = (
            f"network {network.name} does not reach {name_some(sorted(set(found).difference(usable)))} from "
            f"here: a network has at most {MAX_HOSTS_PER_NETWORK} hosts, all of one IP version"
        )
        return usable, [Problem(Kind.LIMIT_REACHED, cause)]

    def _find_members(self) -> tuple[set[str], dict[str, set[str]]]:
        if self._members is None:
            self._members = ({name for name, _ in self._networks.values()}, defaultdict(set))
            for name, networks in self._networks.values():
                for network in networks:
                    self._members[1][network].add(name)
        return self._members

    def states(self) -> Iterator[HostState]:
        by_host: dict[str | int, list[Switch]] = {name: [] for name in self.config.hosts}
        for switch in (switch for switch in self.switches if not switch.is_refused):
            is_listed = switch.host and switch.host.name in by_host
            by_host.setdefault(switch.host.name if switch.host and is_listed else switch.dpid, []).append(
                switch
            )
        by_dpid = defaultdict(list)
        for each in self.config.hosts.values():
            by_dpid[self.databases.dpid(each)].append(each.name)
        held = self._find_held_keys()
        for key, connections in by_host.items():
            host = self.config.hosts[key] if isinstance(key, str) else None
            # The old connection of a switch that has come back lasts until it times out.
            answering = [switch for switch in connections if switch.is_answering]
            latest = (answering or connections)[-1] if connections else None
            dpid = latest.dpid if latest else self.databases.dpid(host) if host else None
            problems = [*_duplicates(answering, by_dpid[dpid] if host and dpid else [])]
            problems += self._switch_problems(latest) if latest else [_NOT_CONNECTED]
            if host:
                problems += self._refusals.problems(host) + self.databases.problems(host)
                problems += [] if answering else held.get(host.name, [])
            yield HostState(host, dpid, latest, problems)

    def _find_held_keys(self) -> dict[str, list[Problem]]:
        """By the host that holds them back."""
        pairs = {
            (host, network)
            for switch in self.switches
            for network, hosts in switch.held_back.items()
            for host in hosts
            if network in self.config.networks
        }
        found = defaultdict(list)
        for host, network in sorted(pairs):
            key = self.config.networks[network].key
            cause = (
                f"it holds back key {key} ({key:#x}), which it may still use for another network; it stays "
                f"out of {network} until it has connected, or {network} has a key that is new"
            )
            found[host].append(Problem(Kind.KEY_HELD, cause))
        return found

    def peers_down(self, switch: Switch) -> list[str]:
        return [self.host_names.get(peer) or str(peer) for peer in switch.tunnels.down]

    def _switch_problems(self, switch: Switch) -> list[Problem]:
        if not switch.is_answering:
            return [_SILENT]
        problems = list(switch.problems())
        if switch.tunnels.down:
            problems.append(
                Problem(
                    Kind.TUNNEL_DOWN,
                    f"the tunnel to {name_some(self.peers_down(switch))} is down; check that the peer runs, "
                    "its `address`, and that STT passes both ways (`ovs-stt doctor`)",
                )
            )
        host, source = switch.host, switch.tunnels.other_source
        if host and source and self._is_wrong_address(host, source):
            cause = (
                f"it sends from {source}, but the file gives its address as {host.address}; correct `address`"
            )
            problems.append(Problem(Kind.WRONG_ADDRESS, cause))
        return problems

    def _is_wrong_address(self, host: Host, source: Address) -> bool:
        """Behind a NAT the two differ and the peers are content. They also are if two hosts are swapped."""
        return source in self.host_names or any(host.address in other.tunnels.down for other in self.switches)

    def switch_polled(self, switch: Switch) -> None:
        """A tunnel's failure does not wait for the next tick to be logged."""
        if switch.tunnels.down != self._logged_down.get(switch, []):
            self._logged_down[switch] = list(switch.tunnels.down)
            others = [each for each in self._logged.get(switch.name, ()) if each.kind != Kind.TUNNEL_DOWN]
            found = [each for each in self._switch_problems(switch) if each.kind == Kind.TUNNEL_DOWN]
            self._log_changes(switch.name, others + found)

    def _log_problems(self) -> None:
        current = {}
        for state in self.states():
            name = f"host {state.host.name}" if state.host else f"switch {state.dpid:016x}"
            is_early = self.now - self._started < _START_TIME
            current[name] = [each for each in state.problems if not (is_early and each == _NOT_CONNECTED)]
            # What a silent host last showed has not been put right.
            self._log_changes(
                name, current[name], is_resolved=bool(state.switch and state.switch.is_answering)
            )
        self._logged = current

    def _log_changes(self, name: str, problems: list[Problem], is_resolved: bool = True) -> None:
        earlier, self._logged[name] = self._logged.get(name, []), problems
        if problems == earlier:
            return
        for problem in problems:
            if problem not in earlier:
                _log.warning("%s: %s", name, problem.text)
        for problem in earlier if is_resolved else ():
            if problem not in problems:
                _log.info("%s: no longer: %s", name, problem.text.partition(";")[0])


def _duplicates(connections: list[Switch], hosts: list[str]) -> Iterator[Problem]:
    remedy = "give each bridge its own with `ovs-vsctl set bridge BRIDGE other_config:datapath-id=...`"
    if len(connections) > 1 and len({switch.dpid for switch in connections}) == 1:
        addresses = name_some([str(switch.origin.address) for switch in connections])
        yield Problem(
            Kind.DUPLICATE_DPID, f"{len(connections)} connections have this dpid, from {addresses}; {remedy}"
        )
    elif len(connections) > 1:
        dpids = name_some([f"{switch.dpid:016x}" for switch in connections])
        yield Problem(Kind.DUPLICATE_DPID, f"the bridges {dpids} each count as this host; give it a `dpid`")
    elif len(hosts) > 1:
        yield Problem(Kind.DUPLICATE_DPID, f"the hosts {name_some(hosts)} have the same dpid; {remedy}")
