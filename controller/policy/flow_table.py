"""The controller's flows on one switch, and the steps that make them the wanted ones."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Set
from typing import Final

from ..openflow import messages, stt_port
from ..openflow.fields import IN_PORT, Field
from ..openflow.messages import Flow, Message
from . import pipeline
from .conversation import Conversation
from .layout import INSTALLED_COOKIE, OWNER_MASK, flow_cookie
from .plan import Plan
from .problems import Kind, Problem

_MESSAGES_PER_ROUND: Final = 2000

_log = logging.getLogger(__name__)


class FlowTable:
    def __init__(self) -> None:
        self.count = 0
        self.added = 0
        self.removed = 0
        self.faults: list[Problem] = []
        self._installed: set[int] | None = None  # cookies; None until the switch has told us
        self.wide_key_field: Field | None = None

    @property
    def is_known(self) -> bool:
        return self._installed is not None

    def forget(self) -> None:
        self._installed = None

    def expect(self, cookies: Iterable[int]) -> None:
        """These were seen on the switch. One that is news shows that another controller has been at work."""
        if self._installed is not None and not self._installed.issuperset(cookies):
            self.forget()

    def audit(self) -> Conversation[None]:
        """Someone may delete flows behind our back, as `ovs-ofctl del-flows` does. Counting them is cheap."""
        _, count = messages.parse_counts((yield [messages.count_flows(INSTALLED_COOKIE, OWNER_MASK)]))
        if self.faults or count != self.count:
            self.forget()
        self.count = count

    def install(self, name: str, plan: Plan, records: Iterable[Flow]) -> Conversation[None]:
        if self._installed is None:
            replies = yield [messages.list_flows(INSTALLED_COOKIE, OWNER_MASK)]
            self._installed = {flow.cookie for flow in messages.parse_flows(replies)}
            self.wide_key_field = None
        installed, faults = self._installed, []
        if any(stt_port.is_wide(network.key) and network.peers for network in plan.networks):
            self.wide_key_field = yield from stt_port.map_option()
            if self.wide_key_field is None:
                faults.append(stt_port.UNMAPPED)
        flows = [*records, *pipeline.build_flows(plan, self.wide_key_field)]
        changes = self._take_changes(name, flows, installed)
        refusals = []
        for start in range(0, len(changes), _MESSAGES_PER_ROUND):
            refusals += messages.parse_errors((yield changes[start : start + _MESSAGES_PER_ROUND]))
        if refusals:
            faults.append(
                f"the switch refused flows ({refusals[0]}); see its log, and check that it is Open vSwitch"
            )
        self.faults = [Problem(Kind.FLOWS_REFUSED, fault) for fault in faults]

    def cut_off(self, deleted: Set[int], reused: Set[int]) -> Conversation[None]:
        """For flows that cannot be replaced: no new port may inherit a network with its number."""
        yield [
            *(messages.delete_flows(INSTALLED_COOKIE, OWNER_MASK, IN_PORT.equals(port)) for port in deleted),
            *(messages.delete_flows(INSTALLED_COOKIE, OWNER_MASK, out_port=port) for port in reused),
        ]

    def _take_changes(self, name: str, flows: list[Flow], installed: set[int]) -> list[Message]:
        """Adds before it deletes, and a changed flow replaces its old self, so traffic finds no gap."""
        wanted = {flow_cookie(flow): flow for flow in flows}
        added = [
            messages.add_flow(flow, cookie) for cookie, flow in wanted.items() if cookie not in installed
        ]
        removed = [messages.delete_flows(cookie) for cookie in installed - wanted.keys()]
        self._installed, self.count = set(wanted), len(wanted)
        self.added += len(added)
        self.removed += len(removed)
        if added or removed:
            _log.info("%s: adding %d flows and removing %d", name, len(added), len(removed))
        before = [pipeline.SET_GROUP] if added else []
        after = [pipeline.DELETE_GROUP] if removed and not wanted else []
        return before + added + removed + after
