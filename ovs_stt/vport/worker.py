"""The thread that does everything slow, so that the relay never waits for the engine or the switch."""

from __future__ import annotations

import dataclasses
import logging
import select
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Final

from ovs_stt.engine.spec import GeneveCarrier, MetadataCarrier
from ovs_stt.engine.wakeup import Wakeup
from ovs_stt.errors import SttError
from ovs_stt.vport.disguise import carrier_port, needs_helper, needs_steering
from ovs_stt.vport.egress import EgressStatus
from ovs_stt.vport.firewall import Firewall
from ovs_stt.vport.host_events import HostEvents
from ovs_stt.vport.plan import Answer, Plan, Request, Wanted
from ovs_stt.vport.ports import Ports
from ovs_stt.vport.userspace import devices
from ovs_stt.vport.userspace.helper import Helper

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

_RETRY_INTERVAL: Final = 2.0
# The engine's news come in bursts, one for each device; a look at them is taken at most this often.
_NEWS_INTERVAL: Final = 0.2
_STUCK_AFTER: Final = 120.0
_log = logging.getLogger(__name__)


class Worker:
    def __init__(self, engine: Engine, rundir: Path) -> None:
        self.progress_time = time.monotonic()
        self._engine = engine
        self._firewall = Firewall()
        self._helper = Helper(rundir)
        self._ports = Ports(engine, self._firewall, self._note_progress, self._on_prepared)
        ports = self._ports
        self.answer = Answer(0, Plan(dict(ports.active), dict(ports.sources), {}, dict(ports.device_indexes)))
        self._egress = EgressStatus(engine)
        self._request: Request | None = None
        self._wakeup = Wakeup()
        # Refused ports whose names other devices have, and a watch for those devices to go.
        self._taken_names: list[str] = []
        self._host_events: HostEvents | None = None
        self._engine_has_news = False
        self._next_news = 0.0
        self._retry_time: float | None = 0.0
        self._steering = False
        self._last_failure = ""
        self._busy = False
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="ports", daemon=True)

    def start(self, on_answer: Callable[[], None]) -> None:
        self._on_answer = on_answer
        self._engine.subscribe(self._on_engine_news)
        self._thread.start()

    def submit(self, request: Request) -> None:
        """Only the latest request counts."""
        self._request = request
        self._wakeup.set()

    def healthy(self) -> bool:
        return self._thread.is_alive() and not (
            self._busy and time.monotonic() - self.progress_time > _STUCK_AFTER
        )

    def close(self) -> None:
        """Ports, carriers and their block all stay."""
        self._stopping = True
        self._wakeup.set()
        if self._thread.is_alive():
            self._thread.join(_STUCK_AFTER)
        self._helper.close()
        self._firewall.close()
        self._stop_watching()
        self._wakeup.close()

    def _note_progress(self) -> None:
        self.progress_time = time.monotonic()

    def _on_prepared(self, names: frozenset[str]) -> None:
        self.answer = dataclasses.replace(self.answer, prepared=names)
        self._on_answer()

    def _on_engine_news(self) -> None:
        if not self._engine_has_news:
            self._engine_has_news = True
            self._wakeup.set()

    def _run(self) -> None:
        while not self._stopping:
            readable = self._wait()
            self._note_progress()
            self._busy = True
            self._wakeup.clear()
            if not self._stopping:
                self._step(self._request, readable)
            self._busy = False

    def _wait(self) -> Collection[int]:
        poller = select.poll()
        if self._host_events:
            poller.register(self._host_events, select.POLLIN)
        for descriptor in (self._wakeup.fileno(), self._firewall.fileno(), *self._helper.descriptors()):
            if descriptor is not None:
                poller.register(descriptor, select.POLLIN)
        times = (
            self._retry_time,
            self._helper.refresh_time,
            self._next_news if self._engine_has_news else None,
        )
        soonest = min((when for when in times if when is not None), default=None)
        return dict(poller.poll(None if soonest is None else max(0.0, soonest - time.monotonic()) * 1000))

    def _attempt(self, action: Callable[[], object]) -> str | None:
        """Returns what went wrong, and sees to a retry."""
        try:
            action()
        except Exception as error:
            expected = isinstance(error, SttError | OSError)
            failure = str(error) if expected else f"internal error ({error!r}); see the log of `ovs-stt run`"
            if failure != self._last_failure:
                _log.error("%s", failure, exc_info=not expected)
            self._last_failure = failure
            self._retry_time = time.monotonic() + _RETRY_INTERVAL
            return failure
        return None

    def _step(self, request: Request | None, readable: Collection[int]) -> None:
        now = time.monotonic()
        retry = self._retry_time is not None and self._retry_time <= now
        if retry:
            self._retry_time = None
        if self._host_events and self._host_events.happened():
            retry |= not all(map(devices.exists, self._taken_names))
        asked = request is not None and request.serial != self.answer.serial
        news = self._engine_has_news and self._next_news <= now
        if news:
            self._engine_has_news, self._next_news = False, now + _NEWS_INTERVAL
        self._attempt(self._repair_firewall)
        self._attempt(lambda: self._helper.notice(readable))
        if request is None:
            return
        failure = None
        # A refused port may have become possible: its rival has gone, or the device that had its name.
        if (news and (self._ports.check_devices() or self._ports.errors)) or asked or retry:
            failure = self._attempt(lambda: self._reconcile(request.wanted))
        plan = self._plan(request, failure)
        if (asked or retry) and request.applied is not None:
            self._attempt(lambda: self._after_switch(request, plan))
        if asked or retry or news:
            self._attempt(lambda: self._egress.update(plan.ports, paths_changed=news or retry))
        unfinished = self._firewall.ports or self._ports.errors or devices.any_exists()
        answer = Answer(request.serial, plan, self._egress.by_port, wants_confirmation=bool(unfinished))
        if answer != self.answer:
            self.answer = answer
            self._on_answer()

    def _reconcile(self, wanted: Wanted) -> None:
        self._ports.reconcile(wanted)
        if self._ports.errors and not self._host_events:
            self._host_events = HostEvents()
            # A device may have gone between the refusal and the start of the watch.
            self._ports.reconcile(wanted)
        self._taken_names = list(filter(devices.exists, self._ports.errors))
        if not self._ports.errors:
            self._stop_watching()

    def _stop_watching(self) -> None:
        if self._host_events:
            self._host_events.close()
            self._host_events = None

    def _repair_firewall(self) -> None:
        adopted = self._firewall.fileno() is None
        # Someone may have flushed the block while no daemon ran.
        self._firewall.block(self._firewall.ports | self._ports.carrier_ports())
        if self._firewall.repair() and not adopted:
            _log.warning("the nftables block on the carriers' UDP ports was changed; it has been restored")

    def _plan(self, request: Request, failure: str | None) -> Plan:
        ports = self._ports
        errors = dict(ports.errors)
        if failure:
            for name, port in request.wanted.ports.items():
                if ports.sources.get(name) != port.spec:
                    errors.setdefault(name, f"{name}: {failure}")
        routed = self._route_carriers(request, errors)
        return Plan(
            dict(ports.active),
            dict(ports.sources),
            errors,
            dict(ports.device_indexes),
            routed,
            request.connection,
        )

    def _route_carriers(self, request: Request, errors: dict[str, str]) -> frozenset[str]:
        """Returns the userspace carriers that the switch may be shown."""
        carriers = {n: s for n, s in self._ports.active.items() if isinstance(s.attachment, GeneveCarrier)}
        if not carriers:
            self._helper.close()
            return frozenset()
        unmarked = {
            port for spec in carriers.values() if needs_steering(spec) and (port := carrier_port(spec))
        }
        # The unmarked routes stay until the switch has dropped the last carrier that used them.
        applied = request.applied
        self._steering = bool(unmarked) or (
            self._steering and not (applied and applied.ports == self._ports.active)
        )
        ready = []
        failure = self._attempt(
            lambda: ready.append(
                self._helper.configure(request, self._firewall.ports, unmarked, self._steering)
            )
        )
        if any(ready):
            return frozenset(carriers)
        # Carriers that work already are left to work while we try again.
        previous = self.answer.plan
        kept = frozenset(
            name
            for name in previous.routed
            if previous.connection == request.connection and previous.ports[name] == carriers.get(name)
        )
        if applied and needs_helper(applied) and not kept:
            failure = failure or "ovs-vswitchd did not make the carriers' helper bridge; see its log"
        if failure:
            errors.update({name: f"{name}: {failure}" for name in carriers.keys() - kept})
        return kept

    def _after_switch(self, request: Request, plan: Plan) -> None:
        assert request.applied is not None
        if any(isinstance(spec.attachment, MetadataCarrier) for spec in plan.ports.values()):
            self._engine.sync()
        # Otherwise the switch may still have carriers that are no longer in the plan.
        if request.applied.ports == plan.ports and request.applied.routed == plan.routed:
            if not needs_helper(plan):
                self._steering = False
                self._helper.remove(request.switch_pid)
            self._firewall.block(self._ports.carrier_ports())
