"""Keeps the helper bridge's flows in place, tells the engine where each bridge expects wide keys, and tests
the path.

The switch announces no change to a bridge's table of Geneve options, so the tables are polled. That has a
thread of its own, since a pass of the planner takes time for every port.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import threading
import time
import weakref
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from ovs_stt.engine.key_path import KeyForm, KeyPath
from ovs_stt.engine.spec import WIDE_KEY_OPTION
from ovs_stt.ovs import openflow
from ovs_stt.wide_keys import flows

HELPER_BRIDGE: Final = "stt_key_sys"

_POLL_SECONDS: Final = 1.0
# A script or a controller is likely to map the option soon after a port or the switch has come.
_QUICK_POLL_SECONDS, _QUICK_FOR_SECONDS = 0.1, 5.0
_PROBE_EVERY_SECONDS: Final = 5.0
_PROBES_AT_ONCE: Final = 32
# A shorter trouble is the switch starting, or making a device.
_FAULT_AFTER_SECONDS: Final = 3.0
_STOP_SECONDS: Final = 2.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DesiredState:
    # Tells one run of the switch from another.
    connection: int = 0
    helper_device: str | None = None
    # The backing ports' devices, by the name of their bridge.
    devices: Mapping[str, Set[str]] = field(default_factory=dict)


class WideKeyError(Exception):
    """Why wide keys may not arrive."""


class Watcher:
    """Readable when `fault` has changed, or the last target has gone."""

    def __init__(self, key_path: KeyPath, rundir: Path) -> None:
        self.fault: str | None = None
        self._key_path = key_path
        self._rundir = rundir
        self._desired = DesiredState()
        self._stopping = False
        self._quick_until = self._next_probe = 0.0
        self._trouble_since: float | None = None
        # The state that the last round met, and the number of rounds so far.
        self._met: DesiredState | None = None
        self._rounds = 0
        self._round_ended = threading.Condition()
        self._bridges: dict[str, openflow.Connection] = {}
        self._wakeup, self._news = (os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(2))
        for descriptor in self._wakeup, self._news:
            weakref.finalize(self, os.close, descriptor)
        self._thread = threading.Thread(target=self._run, name="wide keys", daemon=True)
        self._thread.start()

    def fileno(self) -> int:
        return self._news

    def take_news(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._news)

    def set_desired(self, desired: DesiredState) -> None:
        if desired != self._desired:
            self._desired, self._quick_until = desired, time.monotonic() + _QUICK_FOR_SECONDS
            os.eventfd_write(self._wakeup, 1)

    def wait_for_desired(self, timeout: float) -> None:
        """Returns early if a whole round has failed to meet it."""
        with self._round_ended:
            last = self._rounds + 2
            if self._met != self._desired:
                os.eventfd_write(self._wakeup, 1)
            self._round_ended.wait_for(lambda: self._met == self._desired or self._rounds >= last, timeout)

    def close(self) -> None:
        """Leaves the path as it is."""
        self._stopping = True
        os.eventfd_write(self._wakeup, 1)
        for connection in list(self._bridges.values()):
            connection.interrupt()
        # A switch without a database leaves a new connection waiting. The thread ends when that fails.
        self._thread.join(_STOP_SECONDS)

    def _run(self) -> None:
        had_targets = True
        while not self._stopping:
            try:
                self._round(self._desired)
                self._report(None)
            except WideKeyError as trouble:
                self._report(str(trouble))
            except Exception as error:
                self._report(f"internal error ({error!r})")
            has_targets = self._stopping or bool(self._key_path.targets())
            if had_targets and not has_targets:
                os.eventfd_write(self._news, 1)
            had_targets = has_targets
            self._sleep()
        for name in list(self._bridges):
            self._disconnect(name)

    def _sleep(self) -> None:
        poller = select.poll()
        poller.register(self._wakeup, select.POLLIN)
        if helper := self._bridges.get(HELPER_BRIDGE):
            poller.register(helper, select.POLLIN)
        is_quick = self._stopping or time.monotonic() < self._quick_until
        poller.poll(1000 * (_QUICK_POLL_SECONDS if is_quick else _POLL_SECONDS))
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)

    def _report(self, trouble: str | None) -> None:
        now, fault = time.monotonic(), None
        if not trouble:
            self._trouble_since = None
        elif self._trouble_since is None:
            _log.debug("wide keys: %s", trouble)
            self._trouble_since, self._quick_until = now, now + _QUICK_FOR_SECONDS
        elif now - self._trouble_since >= _FAULT_AFTER_SECONDS:
            fault = f"keys from 0xffffff up may be dropped: {trouble}"
        if fault != self.fault:
            self.fault = fault
            os.eventfd_write(self._news, 1)

    def _round(self, desired: DesiredState) -> None:
        if not desired.connection:
            return
        met = None
        try:
            self._meet(desired)
            met = desired
        finally:
            with self._round_ended:
                self._met, self._rounds = met, self._rounds + 1
                self._round_ended.notify_all()
        self._probe()

    def _meet(self, desired: DesiredState) -> None:
        """One bridge's trouble holds up no other."""
        troubles = []
        if desired != self._met:
            self._drop_unwanted(desired)
        self._key_path.repair()
        for bridge in (HELPER_BRIDGE, *desired.devices) if desired.helper_device else ():
            try:
                if bridge == HELPER_BRIDGE:
                    self._keep_flows()
                    self._key_path.set_helper(desired.helper_device)
                else:
                    self._read_form(bridge, desired.devices[bridge])
            except OSError as error:
                # The forms stay: so do the kernel's flows while the switch is away.
                self._disconnect(bridge)
                troubles.append(
                    f"cannot use the OpenFlow socket of bridge {bridge} ({error}); see ovs-vswitchd's log"
                )
        if trouble := next(iter(troubles), self._key_path.failure):
            raise WideKeyError(trouble)

    def _drop_unwanted(self, desired: DesiredState) -> None:
        wanted = {device for devices in desired.devices.values() for device in devices}
        for device in self._key_path.targets().keys() - wanted:
            self._key_path.remove_target(device)
        for bridge in self._bridges.keys() - (
            {HELPER_BRIDGE, *desired.devices} if desired.helper_device else set()
        ):
            self._disconnect(bridge)
        if not desired.helper_device:
            self._key_path.set_helper(None)

    def _connect(self, bridge: str) -> openflow.Connection:
        if bridge not in self._bridges:
            self._bridges[bridge] = openflow.Connection(self._rundir / f"{bridge}.mgmt")
        if self._stopping:
            raise WideKeyError("the daemon is stopping")
        return self._bridges[bridge]

    def _disconnect(self, bridge: str) -> None:
        if connection := self._bridges.pop(bridge, None):
            connection.close()

    def _keep_flows(self) -> None:
        if HELPER_BRIDGE in self._bridges:
            if not self._bridges[HELPER_BRIDGE].needs_repair():
                return
            _log.warning("a flow of the helper bridge %s was deleted; restoring it", HELPER_BRIDGE)
        connection = self._connect(HELPER_BRIDGE)
        mapped = connection.mapped_options()
        connection.map_options(
            {n: option for n, option in enumerate(flows.OPTIONS) if mapped.get(n) != option}
        )
        connection.replace_flows(flows.FLOWS)

    def _read_form(self, bridge: str, devices: Set[str]) -> None:
        mapped = self._connect(bridge).mapped_options().values()
        form = KeyForm.OPTION if WIDE_KEY_OPTION in mapped else KeyForm.TUN_ID
        for device in devices:
            self._key_path.set_target(device, form)

    def _probe(self) -> None:
        """Each target that is new or has failed, and now and then one of the others."""
        for _ in range(_PROBES_AT_ONCE):
            device, probed_at = self._key_path.longest_unprobed() or ("", 0.0)
            if not device or (probed_at and time.monotonic() < self._next_probe):
                return
            self._next_probe = time.monotonic() + _PROBE_EVERY_SECONDS
            if problem := self._key_path.probe(device):
                # A flow that was changed is not reported, as a deleted one is.
                self._disconnect(HELPER_BRIDGE)
                raise WideKeyError(f"{device}: {problem}")
