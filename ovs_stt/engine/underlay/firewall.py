"""The daemon's part in applying the host's INPUT rules. bpf/receive/firewall.h has the mechanism.

The programs ask the firewall when a sender sends, which works only while a process holds the listening
sockets. For the time after that, the daemon keeps the verdicts on idle senders and spare uplinks current.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Final

from ovs_stt.engine.status import RefusedSender
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import FirewallKey
from ovs_stt.engine.underlay.listeners import Listeners
from ovs_stt.engine.underlay.senders import Senders
from ovs_stt.engine.underlay.underlays import Underlays
from ovs_stt.linux import firewall_rules
from ovs_stt.linux.view import HostView

_QUESTIONS_PER_TICK: Final = 128
_QUESTIONS_AT_EXIT: Final = 8192
_REFUSAL_LIFETIME_SECONDS: Final = 120
_MAX_FAULTS: Final = 5


class Firewall:
    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        underlays: Underlays,
        listeners: Listeners,
        senders: Senders,
        send_to_programs: Callable[[bytes], None],
    ) -> None:
        self._host = host
        self._refusals = datapath["stt_refusals"]
        self._underlays = underlays
        self._listeners = listeners
        self._senders = senders
        self._send = send_to_programs
        self._round: Iterator[FirewallKey] = iter(())
        # All that the last round's questions and answers depended on.
        self._basis: object = None
        self._chains: tuple[int, list[firewall_rules.Chain]] | None = None
        # One for each peer that a port names and the rules refuse.
        self.faults: list[str] = []

    def tick(self) -> None:
        generation = firewall_rules.generation()
        basis = generation, self._senders.version, self._listeners.version, set(self._underlays.spares)
        if not self._ask(_QUESTIONS_PER_TICK) and basis != self._basis:
            self._basis, self._round = basis, self._questions()
            self._ask(_QUESTIONS_PER_TICK)
        self.refused_senders()

    def ask_before_exit(self) -> None:
        self._round = self._questions()
        self._ask(_QUESTIONS_AT_EXIT)

    def refused_senders(self) -> list[RefusedSender]:
        """The recent ones, with named peers first. Also brings `faults` up to date."""
        found = []
        for packed, value in self._refusals.items():
            key, (packets, last_ns) = FirewallKey.unpack(packed), layout.REFUSAL.unpack(value)
            link = self._host.links.get(key.ifindex)
            is_recent = time.monotonic() - last_ns / 1e9 < _REFUSAL_LIFETIME_SECONDS
            if not link or not is_recent or key.dst_port not in self._listeners.numbers:
                self._refusals.discard(packed)
            else:
                found.append((key, link.name, packets))
        chains = self._input_chains() if found else []
        refusals = [
            RefusedSender(
                remote=key.remote,
                local=key.local,
                dst_port=key.dst_port,
                device=device,
                packets=packets,
                is_named=self._senders.is_named(key.remote),
                rule=firewall_rules.command_to_accept(chains, key.remote, key.dst_port),
            )
            for key, device, packets in found
        ]
        refusals.sort(key=lambda refusal: (not refusal.is_named, -refusal.packets))
        self.faults = [refusal.describe() for refusal in refusals[:_MAX_FAULTS] if self._is_fault(refusal)]
        return refusals

    def _is_fault(self, refusal: RefusedSender) -> bool:
        """Not so where a stranger on some other link claims a peer's address."""
        link = self._host.named(refusal.device)
        devices = self._senders.accepted_on((refusal.remote, refusal.local))
        return refusal.is_named and link is not None and link.ifindex in devices

    def _input_chains(self) -> list[firewall_rules.Chain]:
        generation = firewall_rules.generation()
        if not self._chains or self._chains[0] != generation:
            self._chains = generation, firewall_rules.input_chains()
        return self._chains[1]

    def _questions(self) -> Iterator[FirewallKey]:
        # The refused come first, so that the report soon shows that a new rule has helped.
        yield from map(FirewallKey.unpack, self._refusals.keys())
        for ends in list(self._senders.known):
            if devices := self._senders.accepted_on(ends):
                for ifindex, dst_port in itertools.product(
                    devices | self._underlays.spares, self._listeners.numbers
                ):
                    yield FirewallKey(*ends, ifindex, dst_port)

    def _ask(self, most: int) -> int:
        """Returns how many of the round's questions it has taken."""
        keys = list(itertools.islice(self._round, most))
        for key in keys:
            link = self._host.links.get(key.ifindex)
            if link and not link.is_loopback:
                self._send(layout.pack_firewall_question(key, link.mac))
        return len(keys)
