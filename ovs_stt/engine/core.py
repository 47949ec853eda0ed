"""The engine as the rest of the daemon sees it.

It runs two threads. The slow path's takes no lock, so that packets never wait for netlink. The
reconciler's shares one lock with the callers, which guards netlink, the tables and their mirrors here.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence, Set
from ipaddress import IPv4Network, IPv6Network
from typing import Final

from ovs_stt.engine import claim
from ovs_stt.engine.accelerator.hooks import remove_leftovers
from ovs_stt.engine.key_path import KeyPath
from ovs_stt.engine.reconciler import Reconciler
from ovs_stt.engine.removal import remove_everything
from ovs_stt.engine.slow_path import SlowPath
from ovs_stt.engine.spec import DEFAULT_DST_PORT, Address, PortSpec
from ovs_stt.engine.status import EngineStatus, PathStatus, PortStatus, Stray
from ovs_stt.engine.tables import counters, internal_devices, migration
from ovs_stt.engine.tables.bpf_object import BpfObject, check_host, explained
from ovs_stt.engine.tables.layout import CUT_KEY, PathKey
from ovs_stt.engine.tables.port_tables import Port
from ovs_stt.engine.underlay.peers import path_key
from ovs_stt.engine.worker import Worker
from ovs_stt.errors import SttError
from ovs_stt.linux.view import HostView

_LOOKUPS_AT_ONCE: Final = 256


def cleanup() -> list[str]:
    """Removes what a stopped daemon left forwarding, and returns a line for each thing removed."""
    if os.geteuid():
        raise SttError("removing the engine needs root: run it with sudo")
    with explained("remove the engine"), claim.claim_namespace(), contextlib.closing(HostView()) as host:
        return [*remove_leftovers(), *remove_everything(host)]


class Engine:
    """Any thread may call it. A failure is an SttError, and leaves nothing half applied."""

    @classmethod
    def start(cls, allow: Sequence[IPv4Network | IPv6Network] = (), underlays: Sequence[str] = ()) -> Engine:
        """Adopts the ports and counters of an engine that is still forwarding, if there is one."""
        check_host()
        with explained("start the engine"):
            return cls(allow, underlays)

    def __init__(self, allow: Sequence[IPv4Network | IPv6Network], underlays: Sequence[str]) -> None:
        self._lock = threading.RLock()
        self._subscribers: list[Callable[[], None]] = []
        with contextlib.ExitStack() as undo:
            self._claim = undo.enter_context(claim.claim_namespace())
            host = self._host = undo.enter_context(contextlib.closing(HostView()))
            with internal_devices.running_maps(host) as running:
                datapath = self._datapath = undo.enter_context(contextlib.closing(BpfObject(running)))
                migration.retire_accelerator(host.netlink, running)
            undo.callback(self._remove_if_unused)
            self._slow_drops = counters.SlowDrops(datapath)
            self._device_drops = counters.DeviceDrops(host, datapath, self._slow_drops)
            self._worker = Worker("reconciler", self._reconcile)
            self._slow_worker = Worker("slow path", self._serve_slow_path)
            self._slow_path = undo.enter_context(contextlib.closing(SlowPath(datapath, self._worker.wake)))
            undo.callback(self._worker.close)
            undo.callback(self._slow_worker.close)
            self.key_path = KeyPath(host, datapath, self._lock)
            self._reconciler = Reconciler(host, datapath, self._slow_path, self.key_path, allow, underlays)
            self._ports, self._peers = self._reconciler.ports, self._reconciler.peers
            undo.callback(self._peers.listeners.close)

            self._reconciler.start()
            undo.callback(self._prepare_for_absence)
            self._slow_worker.start(self._slow_path.sources)
            self._worker.start([self._claim, host.notifications, host.ipsec.notifications])
            self._shut_down = undo.pop_all()

    def close(self) -> None:
        """Forwarding goes on in the kernel if any port exists. Otherwise nothing is left behind."""
        with explained("stop the engine"):
            self._shut_down.close()

    def healthy(self) -> bool:
        """Whether both threads are running. Like `faults`, it waits for nothing."""
        return self._worker.healthy() and self._slow_worker.healthy()

    def faults(self) -> list[str]:
        """What the engine has failed to do, and keeps trying."""
        return self._reconciler.faults

    def firewall_faults(self) -> list[str]:
        """The peers of ports that the host's own rules refuse."""
        return self._peers.firewall.faults

    def subscribe(self, callback: Callable[[], None]) -> None:
        """The reconciler's thread calls it when a port's device, path or refusal, or a socket, changes."""
        self._subscribers.append(callback)

    def listening_sockets(self) -> list[socket.socket]:
        """Duplicates, for the caller to close. New firewall rules act while any process holds them."""
        return self._peers.listeners.duplicate_sockets()

    def apply(self, owner: str, specs: Iterable[PortSpec]) -> dict[str, SttError]:
        """Makes these the owner's ports, and returns the errors by port.

        A refused port is absent, and is tried again for as long as it is wanted.
        """
        wanted = self._reconciler.wanted
        self.sync()
        with self._lock, explained("remove a port"):
            names = wanted.replace(owner, specs)
        for name in names:
            # One port at a time, so that new peers are looked up in between.
            with self._lock, explained("set up the port"):
                wanted.reconcile(owner, name)
        with self._lock:
            self._reconciler.retry_refused()
            self.sync()
            return wanted.refusals(owner)

    def refusals(self, owner: str) -> dict[str, SttError]:
        """Why ports that `apply` was given are absent now."""
        with self._lock:
            return self._reconciler.wanted.refusals(owner)

    def set_port(self, spec: PortSpec) -> None:
        """Adds the port, or changes the one of that name."""
        for error in self.set_ports([spec]).values():
            raise error

    def set_ports(self, specs: Iterable[PortSpec]) -> dict[str, SttError]:
        """Returns the errors by port. A port that fails stays as it was, and is not tried again."""
        errors: dict[str, SttError] = {}
        self.sync()
        for spec in specs:
            try:
                with self._lock:
                    self._ports.put(spec)
            except SttError as error:
                errors[spec.name] = error
        self.sync()
        return errors

    def remove_ports(self, names: Iterable[str]) -> None:
        with self._lock, explained("remove a port"):
            self._ports.remove(names)
            self._reconciler.retry_refused()
        self._worker.wake()

    def sync(self) -> None:
        """Catches up with the host now, as the reconciler's thread soon would."""
        with self._lock:
            self._reconciler.follow_host()
            self._reconciler.recheck_peers()
            if self._reconciler.changed or self._peers.has_rechecks:
                self._worker.wake()

    def ports(self) -> dict[str, PortSpec]:
        with self._lock:
            return {name: port.spec for name, port in self._ports.by_name.items()}

    def port_status(self, name: str) -> PortStatus:
        with self._lock:
            if name not in self._ports.by_name:
                raise SttError(f"there is no STT port named {name}: `ovs-stt show` lists them")
            return self._describe(self._ports.by_name[name])

    def probe_path(self, remote: Address, local: Address | None = None) -> PathStatus:
        with self._lock, explained("look up the route"):
            self.sync()
            key = PathKey(remote, local, 0, DEFAULT_DST_PORT)
            return self._peers.paths.describe(key, self._peers.paths.resolve(key))

    def status(self) -> EngineStatus:
        with self._lock, explained("read the engine's counters"):
            self.sync()
            self._device_drops.update(self._ports.by_name.values())
            ports = [self._describe(port) for port in self._ports.by_name.values()]
            entries = list(self._peers.paths.known.items())
            links = filter(None, map(self._host.links.get, self._peers.underlays.attached))
            underlays = sorted(link.name for link in links)
            strays = self._current_strays()
            refused_senders = self._peers.firewall.refused_senders()
        # With thousands of peers the rest takes a while, and it only reads.
        totals, drops = counters.totals(self._datapath)
        return EngineStatus(
            ports=ports,
            paths=list(dict.fromkeys(self._peers.paths.describe(*entry) for entry in entries)),
            underlays=underlays,
            allow=[str(network) for network in self._peers.senders.allow],
            counters=totals,
            drops=drops,
            strays=strays,
            peers=self._peers.counters.read(),
            tcx=self._peers.underlays.uses_tcx,
            wide_keys=self.key_path.status(),
            refused_senders=refused_senders,
        )

    def refuse_keys(self, keys: Set[tuple[int, int]]) -> None:
        """Geneve backing ports send nothing under these keys, each given with its port's UDP port."""
        with self._lock, explained("refuse a key"):
            self._datapath["stt_cut_keys"].replace_all({CUT_KEY.pack(*key): b"\1" for key in keys})

    def has_strays(self) -> bool:
        return bool(self._datapath["stt_strays"].keys())

    def forget_stray(self, stray: Stray) -> None:
        counters.forget_stray(self._datapath, stray)

    def _prepare_for_absence(self) -> None:
        with self._lock:
            if self._ports.by_name:
                self._reconciler.prepare_for_absence()

    def _remove_if_unused(self) -> None:
        if not self._datapath["stt_records"].keys():
            remove_everything(self._host)

    def _serve_slow_path(self, _ready: set[object]) -> None:
        self._slow_path.serve()
        self._slow_drops.add(self._slow_path.take_drops())

    def _reconcile(self, ready: set[object]) -> float:
        if self._claim in ready:
            claim.turn_away(self._claim)
        # Taken first: the changes that made these packets wait are then followed before they go back.
        waiting = self._slow_path.take_lookups(_LOOKUPS_AT_ONCE)
        with self._lock:
            due = self._reconciler.turn()
            for key in dict.fromkeys(key for key, _ in waiting):
                self._reconciler.learn(key)
            changed, self._reconciler.changed = self._reconciler.changed, False
        self._worker.listen(self._host.notifications, not self._reconciler.is_host_busy)
        for _, packet in waiting:
            self._slow_path.send(packet)
        for callback in self._subscribers if changed else ():
            callback()
        return time.monotonic() if waiting else due

    def _describe(self, port: Port) -> PortStatus:
        key, paths = path_key(port.spec), self._peers.paths
        path = paths.describe(key, paths.known[key]) if key else None
        return PortStatus(port.spec, self._device_drops.of_port(port), path, port.endpoint.is_up)

    def _current_strays(self) -> list[Stray]:
        """Leaves out, for good, those that a port now takes."""
        current = []
        for stray in counters.strays(self._datapath):
            if self._ports.would_take(stray):
                counters.forget_stray(self._datapath, stray)
            else:
                current.append(stray)
        return current
