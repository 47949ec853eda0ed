"""Keeps the underlay's side of the tables in step with the ports and the host.

The programs ask the kernel for each flow's route, so a change of routes is not urgent here. It starts
a round over all peers, which the caller advances a few at a time. Only IPsec is followed at once.
"""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import Final

from ovs_stt.engine.spec import DEFAULT_DST_PORT, PortSpec
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.counters import PeerCounters
from ovs_stt.engine.tables.layout import PathKey, SenderKey
from ovs_stt.engine.tables.port_tables import fixed
from ovs_stt.engine.underlay.firewall import Firewall
from ovs_stt.engine.underlay.listeners import Listeners
from ovs_stt.engine.underlay.paths import PathEntry, Paths
from ovs_stt.engine.underlay.senders import Ends, Senders
from ovs_stt.engine.underlay.underlays import Underlays
from ovs_stt.errors import SttError
from ovs_stt.linux.routes import devices_of_route
from ovs_stt.linux.view import Changes, HostView

log = logging.getLogger(__name__)

_RECHECKS_AT_ONCE: Final = 32


def path_key(spec: PortSpec) -> PathKey | None:
    remote = fixed(spec.remote)
    return PathKey(remote, fixed(spec.local), spec.mark or 0, spec.dst_port) if remote else None


class Peers:
    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        is_tunnel: Callable[[int], bool],
        allow: Sequence[IPv4Network | IPv6Network],
        underlays: Sequence[str],
        send_to_programs: Callable[[bytes], None],
    ) -> None:
        self._host = host
        self._datapath = datapath
        self.listeners = Listeners(datapath)
        self.underlays = Underlays(host, datapath, underlays, is_tunnel)
        self.paths = Paths(host, datapath, is_tunnel, underlays)
        self.senders = Senders(host, datapath, self.underlays, self.listeners, allow)
        self.firewall = Firewall(
            host, datapath, self.underlays, self.listeners, self.senders, send_to_programs
        )
        self.counters = PeerCounters(datapath)
        self._holds_default_port = False
        self._flow_ports = 0
        self._round: deque[PathKey | Ends] = deque()
        self._wants_round = True
        host.ipsec.reload()

    def prepare(self) -> None:
        """Fills in what this daemon's programs need, while an earlier daemon's may still be running."""
        self._hold_default_port()
        self.underlays.publish_roles()
        self.underlays.follow_addresses(self._host.addresses)
        self.senders.start()
        self.follow_ipsec(is_announced=True)
        self.listeners.publish()

    def start(self) -> None:
        in_use = {entry.ifindex for entry in self.paths.known.values() if not entry.refusal}
        self.underlays.include(self.underlays.with_parents(in_use))
        self.underlays.refresh()
        for key in self.paths.pins:
            self._expect_replies(key, self.paths.known[key])
        self.underlays.check()

    def faults(self) -> list[str]:
        return [*self.underlays.faults(), *self.listeners.faults.values()]

    def retry_listeners(self) -> None:
        self._hold_default_port()
        self.listeners.retry()
        if self.listeners.publish():
            self.senders.follow_ipsec()

    def add_port(self, spec: PortSpec, *, adopted: bool = False) -> PathEntry | None:
        """Returns the path to the port's peer, if that is fixed."""
        key = path_key(spec)
        with contextlib.ExitStack() as undo:
            entry = self.paths.pin(key) if key else None
            if key and entry:
                undo.callback(self.paths.unpin, key)
                if entry.is_under_ipsec and not adopted:
                    raise SttError(self.paths.describe(key, entry).problem)
            numbers = self.listeners.numbers
            self.listeners.acquire(spec.dst_port, insist=adopted)
            undo.pop_all()
        self.senders.add_port(fixed(spec.remote), spec.mark or 0)
        self._flow_ports += key is None
        if adopted:
            return entry
        if spec.dst_port not in numbers:
            self.senders.follow_ipsec()
            self.listeners.publish()
        self._wants_round |= spec.dst_port not in numbers or bool(spec.mark)
        if key and entry:
            self._expect_replies(key, entry)
        return entry

    def remove_port(self, spec: PortSpec) -> None:
        key = path_key(spec)
        self._flow_ports -= key is None
        if key:
            self.paths.unpin(key)
        self.senders.remove_port(fixed(spec.remote), spec.mark or 0)
        self.listeners.release(spec.dst_port)
        if self.listeners.publish():
            self.senders.follow_ipsec()

    def forget_unused(self) -> None:
        """After ports have gone. A peer that none names may serve any flow port, so it goes with the last."""
        if not self._flow_ports:
            self.senders.forget_unnamed()
            self.paths.forget_unnamed()
        self._forget_counters()

    def learn_path(self, key: PathKey) -> None:
        entry = self.paths.learn(key)
        log.debug("looked up the way to %s: %s", key.remote, entry)
        self._expect_replies(key, entry)

    def learn_sender(self, key: SenderKey) -> None:
        if key.local:
            ends = key.remote, key.local
            self.senders.learn(ends, key.ifindex)
            verdicts = self.senders.known.get(ends)
            log.debug("judged the sender %s: drop codes by device %s", key.remote, verdicts)
            if verdicts and not any(verdicts.values()):
                self.senders.expect(ends, self.underlays.likely)
                self.counters.add(key.remote)

    def follow(self, changes: Changes) -> bool:
        """Says whether the state of a port's path may have changed."""
        self.underlays.follow_addresses(changes.addresses)
        is_concerned = self.underlays.concerned_by(changes.devices | changes.detached)
        if is_concerned or self.underlays.lags_behind_addresses:
            self.underlays.refresh(changes.detached)
        self._wants_round |= is_concerned or changes.routing
        self._publish_marks()
        return (changes.ipsec and self.follow_ipsec(is_announced=True)) or is_concerned

    def follow_ipsec(self, *, is_announced: bool = False) -> bool:
        """Says whether the policies had changed. The programs send and take nothing until this has run."""
        # First, so that a change in the middle leaves the stamp outdated and not the verdicts.
        stamp = self._datapath.ipsec_stamp()
        if stamp == self._datapath.settings.ipsec_stamp and not is_announced:
            return False
        self._host.ipsec.reload()
        self.paths.follow_ipsec()
        self.senders.follow_ipsec()
        self._publish_marks()
        self._datapath.configure(ipsec_stamp=stamp)
        log.debug("judged all peers under the IPsec policies with stamp %#x", stamp)
        return True

    def ask_for_round(self) -> None:
        self._wants_round = True

    @property
    def has_rechecks(self) -> bool:
        return self._wants_round or bool(self._round)

    def recheck(self) -> bool:
        """Looks the next few peers up again. Says whether the path of some port has changed."""
        changed = False
        for _ in range(_RECHECKS_AT_ONCE):
            if not self._round and self._wants_round:
                self._begin_round()
            if not self._round:
                break
            # It leaves the queue only once it has been dealt with.
            key = self._round[0]
            if not isinstance(key, PathKey):
                if key in self.senders.known:
                    self.senders.refresh(key)
            elif old := self.paths.known.get(key):
                entry = self.paths.refresh(key)
                self._expect_replies(key, entry)
                changed |= entry != old and key in self.paths.pins
            self._round.popleft()
        return changed

    def _hold_default_port(self) -> None:
        """Even with no port, so that a peer that is set up first gets no reset."""
        if not self._holds_default_port:
            with contextlib.suppress(SttError):
                self.listeners.acquire(DEFAULT_DST_PORT)
                self._holds_default_port = True

    def _begin_round(self) -> None:
        self._wants_round = False
        # Those that are heard on several devices come first, since one of these may have lost its route.
        multihomed = [ends for ends in self.senders.known if len(self.senders.accepted_on(ends)) > 1]
        self._round.extend(dict.fromkeys((*multihomed, *self.paths.known, *self.senders.known)))
        self.paths.expire_reported_mtus()
        self._forget_counters()

    def _forget_counters(self) -> None:
        self.counters.keep_only(key[0] for table in (self.paths.known, self.senders.known) for key in table)

    def _publish_marks(self) -> None:
        self._datapath.configure(routing_marks=self._host.rule_marks | self._host.ipsec.marks)

    def _expect_replies(self, key: PathKey, entry: PathEntry) -> None:
        self.counters.add(key.remote)
        if entry.source and entry.ifindex:
            devices = self.underlays.with_parents({entry.ifindex, *devices_of_route(self._host.netlink, key)})
            self.underlays.include(devices)
            self.senders.expect((key.remote, entry.source), devices | self.underlays.likely)
