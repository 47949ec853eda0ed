"""The Ryu app: it passes events to the policy and sends what that asks for.

    OVS_STT_CONFIG=networks.yaml ryu-manager ovs_stt_controller.app

All state belongs to the app's event loop. Other threads reach it through `_call_soon`.
"""

from __future__ import annotations

import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import ip_address
from itertools import cycle
from pathlib import Path
from typing import Any, Final

from ovs_stt.errors import SttError

from .config import Config, Endpoint, load_config
from .openflow import messages
from .policy.admission import Origin
from .policy.agreement import ControllerId
from .policy.database import Database
from .policy.preview import RESTART_NEEDED, needs_restart
from .policy.probes import BURSTS
from .policy.report import Report, describe_config, describe_inventory, describe_state
from .policy.site import TICK, Site
from .policy.switch import Switch
from .policy.trace import ROUND_TIME, Trace
from .runtime.channel import Channel
from .runtime.compat import App, event, handler, hang_up, hub, ofp_event, patch_framework, port_names
from .runtime.listener import Listener
from .runtime.ovsdb import DatabaseClient, DatabaseClients
from .runtime.server import is_local
from .runtime.status_server import StatusServer

CONFIG_VARIABLE: Final = "OVS_STT_CONFIG"
# How long a report waits for the switches' learned addresses before it uses their last answer.
_REPORT_TIMEOUT: Final = 2.0

_log = logging.getLogger(__name__)


class _Call(event.EventBase):  # type: ignore[misc]
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self.function = function


class TenantNetworks(App):  # type: ignore[misc]
    OFP_VERSIONS: Final = [messages.VERSION]

    def __init__(self, *args: Any, config_path: Path | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._switches: dict[Any, Switch] = {}  # by the framework's Datapath
        self._reload_error: str | None = None
        self._report_readers: list[tuple[float, Any]] = []  # a deadline, and the queue to answer on
        self._hangups = _catch_sighup()
        try:
            self._path = config_path or _path_from_environment()
            config = self._load()
            self._listener = Listener(config, self._screen)
            self._status = self._open_status(config)
        except SttError as error:
            if config_path:
                raise
            # ryu-manager would show a traceback.
            raise SystemExit(f"ovs-stt controller: {error}") from None
        self._databases = DatabaseClients(partial(self._call_soon, self._database_changed))
        self._site = Site(config, time.monotonic(), self._databases.catch_up, is_local)
        patch_framework(self._listener.serve_forever)
        self.register_handler(_Call, _run_call)

    def _open_status(self, config: Config) -> StatusServer | None:
        if config.status is None:
            return None
        try:
            return StatusServer(
                config.status,
                lambda: self._ask(self._report_wanted),
                lambda: self._ask(self._inventory_wanted),
                self._trace,
            )
        except SttError as error:
            if not config.is_status_default:
                raise
            # As when a second controller runs on this machine.
            _log.warning("going on without a status address: %s", error)
            return None

    def _screen(self, origin: Origin, dpid: int) -> bool:
        """Runs in the thread of a switch's connection."""
        if host := self._site.find_false_claim(dpid, origin):
            self._call_soon(self._site.refused, host, origin)
        return host is None

    def start(self) -> None:
        self._databases.configure(self._site.config)
        super().start()
        hub.spawn(self._keep_time)
        if self._status:
            hub.spawn(self._status.serve_forever)

    @handler.set_ev_cls(  # type: ignore[untyped-decorator]
        ofp_event.EventOFPStateChange, [handler.MAIN_DISPATCHER, handler.DEAD_DISPATCHER]
    )
    def connection_changed(self, change: Any) -> None:
        datapath = change.datapath
        if change.state == handler.MAIN_DISPATCHER:
            address, port, *_ = datapath.local_address
            own = ControllerId(Endpoint(ip_address(address), port), socket.gethostname())
            channel = Channel(datapath, partial(self._call_soon, self._replies_received, datapath))
            switch = self._site.connected(datapath.id, datapath.origin, own, channel.send)
            self._switches[datapath] = switch
            _log.info("%s: connected from %s", switch.name, switch.origin.address)
            switch.down_ports = _down_ports(datapath)
            switch.ports_changed(port_names(datapath))
        elif datapath in self._switches:
            _log.info("%s: disconnected", self._switches[datapath].name)
            self._site.disconnected(self._switches.pop(datapath))

    @handler.set_ev_cls(  # type: ignore[untyped-decorator]
        ofp_event.EventOFPPortStateChange, handler.MAIN_DISPATCHER
    )
    def ports_changed(self, change: Any) -> None:
        datapath = change.datapath
        if switch := self._switches.get(datapath):
            is_deleted = change.reason == datapath.ofproto.OFPPR_DELETE
            switch.down_ports = _down_ports(datapath)
            switch.ports_changed(port_names(datapath), change.port_no if is_deleted else None)

    def _call_soon(self, function: Callable[..., None], *args: Any) -> None:
        self.send_event(self.name, _Call(lambda: function(*args)))

    def _replies_received(self, datapath: Any, replies: list[messages.Message]) -> None:
        if switch := self._switches.get(datapath):
            switch.replies_received(replies)
        self._answer_report_readers()

    def _database_changed(self, client: DatabaseClient, database: Database) -> None:
        if self._databases.is_current(client):
            self._site.database_changed(client.host, database)

    def _keep_time(self) -> None:
        # Waiting for each task to start keeps them from piling up behind a long one.
        started = hub.Queue()
        schedule: list[tuple[Callable[[], None], float]] = [(self._time_passed, TICK / 2)]
        schedule += [(partial(self._site.send_probes, burst), TICK / 2 / BURSTS) for burst in range(BURSTS)]
        for task, duration in cycle(schedule):
            next_task = time.monotonic() + duration
            self._call_soon(started.put, None)
            self._call_soon(task)
            started.get()
            while (remaining := next_task - time.monotonic()) > 0:
                self._hangups.settimeout(remaining)
                with suppress(TimeoutError):
                    self._hangups.recv(4096)
                    self._call_soon(self._reload)
            if not self.is_active:
                return

    def _time_passed(self) -> None:
        self._site.time_passed(time.monotonic())
        for datapath, switch in self._switches.items():
            if switch.is_gone:
                hang_up(datapath)
        self._answer_report_readers()

    def _load(self) -> Config:
        config = load_config(self._path)
        for warning in config.warnings:
            _log.warning("%s, %s", self._path, warning)
        return config

    def _reload(self) -> None:
        try:
            config = self._load()
            if needs_restart(describe_config(self._site.config), describe_config(config)):
                raise SttError(RESTART_NEEDED)
            self._listener.load_certificates(config)
        except SttError as error:
            self._reload_error = str(error)
            _log.error("reload refused, and the old file stays in force: %s", error)
            return
        self._reload_error = None
        self._databases.configure(config)
        self._site.config_changed(config)
        _log.info("reloaded %s: %d hosts, %d networks", self._path, len(config.hosts), len(config.networks))

    def _ask(self, question: Callable[[Any], None]) -> Report:
        """Runs in the thread of an HTTP client."""
        answer = hub.Queue()
        self._call_soon(question, answer)
        report: Report = answer.get()
        return report

    def _trace(self, one: str, other: str) -> Report:
        """Runs in the thread of an HTTP client."""
        trace = Trace(self._site, one, other)
        while not (report := self._ask(lambda answer: answer.put(trace.advance() or {}))):
            hub.sleep(ROUND_TIME)
        return report

    def _inventory_wanted(self, answer: Any) -> None:
        answer.put(describe_inventory(self._site))

    def _report_wanted(self, answer: Any) -> None:
        if not self._report_readers:
            for switch in self._site.switches:
                switch.report_wanted()
        self._report_readers.append((time.monotonic() + _REPORT_TIMEOUT, answer))
        self._answer_report_readers()

    def _answer_report_readers(self) -> None:
        if not self._report_readers:
            return
        deadline, _ = self._report_readers[0]
        if time.monotonic() < deadline and any(
            switch.awaits_report and switch.is_answering for switch in self._site.switches
        ):
            return
        readers, self._report_readers = self._report_readers, []
        report = describe_state(self._site, self._reload_error)
        for _, answer in readers:
            answer.put(report)


def _run_call(call: _Call) -> None:
    call.function()


def _down_ports(datapath: Any) -> set[int]:
    return {
        number
        for number, port in datapath.ports.copy().items()
        if port.state & datapath.ofproto.OFPPS_LINK_DOWN or port.config & datapath.ofproto.OFPPC_PORT_DOWN
    }


def _path_from_environment() -> Path:
    if not os.environ.get(CONFIG_VARIABLE):
        raise SttError(f"set {CONFIG_VARIABLE} to the file of hosts and networks")
    return Path(os.environ[CONFIG_VARIABLE])


def _catch_sighup() -> socket.socket:
    """A socket that becomes readable on SIGHUP. A handler may not touch the framework's queues."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    earlier = signal.getsignal(signal.SIGHUP)

    def on_sighup(number: int, frame: Any) -> None:
        with suppress(BlockingIOError):
            writer.send(b"\0")
        if callable(earlier):
            earlier(number, frame)

    signal.signal(signal.SIGHUP, on_sighup)
    return reader
