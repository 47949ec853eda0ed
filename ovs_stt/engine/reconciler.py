"""Brings the kernel's state in line with the wanted ports and the host, and retries until it holds.

It has no thread and no lock of its own: the engine calls it, holding the lock that guards all its parts.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from ipaddress import IPv4Network, IPv6Network
from typing import Final

from ovs_stt.engine.key_path import KeyPath
from ovs_stt.engine.ports.checksum_requests import ChecksumRequests
from ovs_stt.engine.ports.device_index import DeviceIndex
from ovs_stt.engine.ports.registry import Ports
from ovs_stt.engine.ports.wanted import WantedPorts
from ovs_stt.engine.slow_path import SlowPath
from ovs_stt.engine.tables import internal_devices
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import PathKey, SenderKey
from ovs_stt.engine.underlay.peers import Peers
from ovs_stt.engine.worker import CpuShare
from ovs_stt.errors import SttError
from ovs_stt.linux import routes, tc
from ovs_stt.linux.view import Changes, HostView

log = logging.getLogger(__name__)

# For retries, and for what the kernel announces no change of.
_TICK_SECONDS: Final = 1
# A path's MTU can rise unannounced.
_ROUND_SECONDS: Final = 600
# Rounds over the peers and the host's notifications each get this share of a core, with bursts.
_CPU_SHARE: Final = 0.025
_BURST_SECONDS: Final = 0.1
# Past their share, notifications are read many at a time, but no later than this.
_BUSY_HOST_SECONDS: Final = 0.1


class Reconciler:
    def __init__(
        self,
        host: HostView,
        datapath: BpfObject,
        slow_path: SlowPath,
        key_path: KeyPath,
        allow: Sequence[IPv4Network | IPv6Network],
        underlays: Sequence[str],
    ) -> None:
        self._host = host
        self._datapath = datapath
        self._slow_path = slow_path
        self._key_path = key_path
        self.devices = DeviceIndex(host, datapath)
        self.peers = Peers(host, datapath, self.devices.is_tunnel, allow, underlays, slow_path.send)
        self.ports = Ports(host, datapath, self.peers, self.devices)
        self.wanted = WantedPorts(self.ports)
        self._checksum_requests = ChecksumRequests(host, datapath)
        self._listeners_version = 0
        # Set when a port, its path, a refusal or a listening socket has changed. The engine clears it.
        self.changed = False
        # Replaced whole, so that it can be read without the lock.
        self.faults: list[str] = []
        self._failures: dict[str, str] = {}
        self._following, self._rechecking = (CpuShare(_CPU_SHARE, _BURST_SECONDS) for _ in range(2))
        self.is_host_busy = False
        self._next_tick = 0.0
        self._next_round = time.monotonic() + _ROUND_SECONDS

    def start(self) -> None:
        """Takes over from an earlier daemon. The tables are complete before any program is replaced."""
        host = self._host
        if host.named(internal_devices.SLOW_DEVICE):
            self._slow_path.bind()
        self.ports.adopt()
        self.devices.publish(host.links)
        self.peers.prepare()
        self._enable_route_lookups()
        self._restore_internal_devices()
        self.peers.start()
        self.ports.reconnect()
        self.follow_host()
        underlays = self.peers.underlays
        for ifindex in (
            tc.devices_with_programs(host.netlink, host.links) - underlays.attached - underlays.spares
        ):
            if not self.devices.is_tunnel(ifindex) and not self._key_path.owns(ifindex):
                tc.detach(host.netlink, ifindex, [tc.Hook.INGRESS])

    def turn(self) -> float:
        """Does what is due, and returns the monotonic time at which more will be."""
        with self._following.spending():
            self.follow_host()
        now = time.monotonic()
        self._following.next_start = min(self._following.next_start, now + _BUSY_HOST_SECONDS)
        self.is_host_busy = now < self._following.next_start
        if now >= self._next_round:
            self._next_round = now + _ROUND_SECONDS
            self.peers.ask_for_round()
        if now >= self._next_tick:
            self._next_tick = now + _TICK_SECONDS
            self._tick()
        if self.peers.has_rechecks and now >= self._rechecking.next_start:
            with self._rechecking.spending():
                self.recheck_peers()
        return min(
            self._next_tick,
            self._following.next_start if self.is_host_busy else math.inf,
            self._rechecking.next_start if self.peers.has_rechecks else math.inf,
        )

    def follow_host(self) -> None:
        steps: dict[str, Callable[[Changes], bool]] = {
            "restore the engine's own devices": self._follow_internal_devices,
            "follow the ports' devices": self.ports.follow,
            "follow the devices that wide keys pass": self._key_path.follow,
            "follow the underlay": self.peers.follow,
            "follow the NICs": self._checksum_requests.notice,
        }
        with self._attempt("read the host's changes"):
            # Following a change can cause the next, as when a device is made again.
            while changes := self._host.take_changes():
                for action, step in steps.items():
                    with self._attempt(action):
                        self.changed |= step(changes)
                if steps.keys() & self._failures.keys():
                    self._host.put_back(changes)
                    break
        with self._attempt("follow the IPsec policies"):
            self.changed |= self.peers.follow_ipsec()
        with self._attempt("pass on the underlay's largest TSO size"):
            self.ports.set_gso_max_size(self.peers.underlays.gso_max_size)
        with self._attempt("give a virtio NIC's TSO packets their checksum request"):
            self._checksum_requests.reconcile(self.ports.has_metadata_backing)
        self.changed |= self._listeners_version != self.peers.listeners.version
        self._listeners_version = self.peers.listeners.version
        self._collect_faults()

    def prepare_for_absence(self) -> None:
        """Does at once what a failover or an idle peer will need while no daemon runs."""
        self.follow_host()
        with self._attempt("check the underlay devices"):
            self.peers.underlays.check()
        with self._attempt("ask the firewall"):
            self.peers.firewall.ask_before_exit()

    def learn(self, key: PathKey | SenderKey) -> None:
        """After a failure the programs count the peer's waiting packets as dropped, and ask again."""
        try:
            if isinstance(key, PathKey):
                self.peers.learn_path(key)
            else:
                self.peers.learn_sender(key)
        except (OSError, SttError) as error:
            log.error("cannot look up the peer %s: %s", key.remote, error)

    def recheck_peers(self) -> None:
        with self._attempt("look the peers up again"):
            self.changed |= self.peers.recheck()

    def retry_refused(self) -> None:
        with self._attempt("retry the refused ports"):
            self.changed |= self.wanted.retry()

    def _tick(self) -> None:
        self._enable_route_lookups()
        with self._attempt("check the underlay devices"):
            self.peers.underlays.check()
        with self._attempt("listen on the TCP ports"):
            self.peers.retry_listeners()
        with self._attempt("judge the senders that have lost a route"):
            self.peers.senders.end_grace_periods()
        with self._attempt("ask the firewall"):
            self.peers.firewall.tick()
        with self._attempt("check the engine's own devices"):
            self._key_path.check()
            if internal_devices.has_lost_programs(self._host):
                self._restore_internal_devices()
            internal_devices.restore_offloads(self._host)
        with self._attempt("check the ports' devices"):
            self.changed |= self.ports.check()
        self.retry_refused()
        self.follow_host()

    def _follow_internal_devices(self, changes: Changes) -> bool:
        if internal_devices.is_damaged(self._host, changes):
            log.info("putting the engine's own devices and filters back")
            self._restore_internal_devices()
        self.devices.publish(device for device in changes.devices if isinstance(device, int))
        return False

    def _restore_internal_devices(self) -> None:
        internal_devices.ensure(self._host, self._datapath)
        self._slow_path.bind()

    def _enable_route_lookups(self) -> None:
        # A write to conf.all.forwarding undoes it.
        with self._attempt("turn forwarding on for lo, without which tunnels follow routes slowly"):
            routes.enable_loopback_forwarding()

    @contextlib.contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        """A failure is a fault until the same action succeeds, and holds up no other."""
        try:
            yield
        except Exception as error:
            fault = f"cannot {action}: {error}"
            if self._failures.get(action) != fault:
                log.error("%s; trying again", fault, exc_info=not isinstance(error, OSError | SttError))
            self._failures[action] = fault
        else:
            if self._failures.pop(action, None):
                log.info("now able to %s", action)

    def _collect_faults(self) -> None:
        self.faults = [*self._failures.values(), *self.peers.faults(), *self.ports.faults.values()]
