"""How controllers that share a switch keep from undoing each other's work.

They talk through flows that no frame reaches. Each has a *notice* with a digest of its file, and
the *stamp* has the digest of the file that the installed flows come from. While the notices differ,
only a controller whose file has the stamp writes flows.

A notice outlives its controller. So those that differ keep rewriting theirs, and one that stays
unchanged is removed. Those that agree write nothing, since each write makes the switch check all
its cached flows.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, NamedTuple

from ..config import Config, Endpoint
from ..openflow import messages
from ..openflow.actions import write_metadata
from ..openflow.fields import METADATA, TUN_SRC, parse_fields
from ..openflow.messages import Flow, FlowEntry, Message
from . import layout
from .layout import NOTICE_COOKIE, OWNER_MASK, Table
from .problems import Kind, Problem

# Several audits, at which a live controller finds the difference and starts to rewrite its notice.
TAKEOVER_TIME: Final = 10.0
# Raise it when the same file gives other flows, so that two versions do not undo each other's.
_PIPELINE_FORMAT: Final = 2
_STAMP: Final = METADATA.equals(0)
_PORT_SHIFT: Final = 48


def digest_file(config: Config) -> int:
    """Of all that decides a flow. Order, spelling and the controller's own addresses do not."""
    hosts = [
        (host.name, host.dpid, str(host.address), host.stt_port, host.ovsdb is None)
        for host in config.hosts.values()
    ]
    networks = [
        (
            (network.name, network.key, network.learning, network.join, network.port_security),
            sorted(
                (
                    sorted(entry.hosts),
                    entry.port_pattern,
                    entry.vlan or 0,
                    sorted(entry.macs),
                    ["any"] if entry.ips is None else sorted(map(str, entry.ips)),
                )
                for entry in network.attachments
            ),
        )
        for network in config.networks.values()
    ]
    meaning = (_PIPELINE_FORMAT, config.drop_unlisted_ports, sorted(hosts), sorted(networks))
    return layout.digest(repr(meaning).encode())


class ControllerId(NamedTuple):
    """The same after a restart."""

    endpoint: Endpoint  # the controller's end of the switch's connection
    machine: str


class _Notice(NamedTuple):
    file: int
    serial: bytes
    since: float


class Agreement:
    def __init__(self, own: ControllerId) -> None:
        self.stamp: int | None = None
        self._location = layout.peer_location(own.endpoint.address)
        self._number = own.endpoint.port << _PORT_SHIFT | layout.digest(own.machine.encode())
        self._file = 0
        self._shown: int | None = None
        self._serial = 0
        self._others: dict[tuple[int, int], _Notice] = {}

    @property
    def rivals(self) -> list[str]:
        """The controllers with another file."""
        return sorted(_describe(*key) for key, notice in self._others.items() if notice.file != self._file)

    @property
    def stands_by(self) -> bool:
        return self.stamp not in (None, self._file) and bool(self.rivals)

    @property
    def is_alone(self) -> bool:
        return not self._others

    @property
    def has_other_writer(self) -> bool:
        return any(notice.file == self.stamp for notice in self._others.values())

    def problems(self) -> list[Problem]:
        if not (rivals := self.rivals):
            return []
        whose = (
            "this one's" if self.stamp == self._file else "that one's" if self.has_other_writer else "neither"
        )
        return [
            Problem(
                Kind.CONTROLLERS_DISAGREE,
                f"the controller at {', '.join(rivals)} has a different file, so the installed flows stay "
                f"(they follow {whose} file); give all the same file and reload, or stop one",
            )
        ]

    def ask(self, file: int, is_listed: bool) -> list[Message]:
        """Writes before it reads, so that of two controllers at least one sees the other."""
        self._file = file
        listing = messages.list_flows(NOTICE_COOKIE, OWNER_MASK, Table.CONTROLLERS)
        if not self.rivals and (self._shown == file or not is_listed):
            return [listing]
        self._serial += 1
        notice = Flow(
            Table.CONTROLLERS, 1, _match(self._location, self._number), write_metadata(self._serial)
        )
        return [messages.add_flow(notice, NOTICE_COOKIE | file), listing]

    def read(self, flows: Iterable[FlowEntry], now: float) -> list[Message]:
        """Returns the removal of dead controllers' notices."""
        earlier, self._others = self._others, {}
        self.stamp = self._shown = None
        removals = []
        for flow in flows:
            match, file = parse_fields(flow.match), flow.cookie & ~OWNER_MASK
            key = (match.get(TUN_SRC[6].header, 0), match.get(METADATA.header, 0))
            if key == (0, 0):
                self.stamp = file
            elif key == (self._location, self._number):
                self._shown = file
            else:
                notice = _Notice(file, flow.instructions, now)
                if key in earlier and earlier[key][:2] == notice[:2] and file != self._file:
                    notice = earlier[key]
                if now - notice.since < TAKEOVER_TIME:
                    self._others[key] = notice
                else:
                    removals.append(messages.delete_flows(flow.cookie, match=_match(*key)))
        return removals

    def claim(self, is_listed: bool) -> list[Message]:
        """Goes before a change of flows."""
        if not is_listed and not self.rivals:
            is_clean = self.stamp is None and self._shown is None
            self.stamp = self._shown = None
            return [] if is_clean else [messages.delete_flows(NOTICE_COOKIE, OWNER_MASK)]
        if self.stamp == self._file:
            return []
        self.stamp = self._file
        return [messages.add_flow(Flow(Table.CONTROLLERS, 1, _STAMP), NOTICE_COOKIE | self._file)]

    def restart_clock(self, now: float) -> None:
        """After a time in which this controller gave the others no reason to answer."""
        self._others = {key: notice._replace(since=now) for key, notice in self._others.items()}


def _match(location: int, number: int) -> bytes:
    return METADATA.equals(number) + TUN_SRC[6].equals(location)


def _describe(location: int, number: int) -> str:
    address = layout.parse_location(location)
    return f"[::{address:x}]" if isinstance(address, int) else str(Endpoint(address, number >> _PORT_SHIFT))
