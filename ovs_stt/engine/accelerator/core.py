"""The accelerator as the rest of the daemon sees it.

Its thread follows the host, asks and answers. It shares one lock with the callers.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Final

from ovs_stt.engine.accelerator import layout, verdicts
from ovs_stt.engine.accelerator.answering import Grants
from ovs_stt.engine.accelerator.asking import Leases
from ovs_stt.engine.accelerator.devices import Devices
from ovs_stt.engine.accelerator.layout import Heard, LeaseKey, Usage, Way
from ovs_stt.engine.accelerator.messages import DRAIN_SECONDS, Message, Sockets, Type
from ovs_stt.engine.accelerator.status import (
    AcceleratorStatus,
    Peer,
    PeerCounters,
    PeerState,
    PeerStatus,
    Reason,
)
from ovs_stt.engine.accelerator.verdicts import Network
from ovs_stt.engine.spec import Address
from ovs_stt.engine.tables import counters
from ovs_stt.engine.tables.bpf_object import check_host, explained, load_programs
from ovs_stt.engine.tables.layout import COUNT, FIRST, PRESENT, Settings, pack_address, pack_prefix
from ovs_stt.engine.worker import CpuShare, Worker
from ovs_stt.linux import routes
from ovs_stt.linux.libbpf import possible_cpus
from ovs_stt.linux.netlink import Group, Notifications
from ovs_stt.linux.ring_buffer import RingBuffer
from ovs_stt.linux.view import HostView

log = logging.getLogger(__name__)

_OBJECT: Final = Path(__file__).parents[1] / "bpf" / "accelerator.o"
_TICK_SECONDS: Final = 1
_ALIVE_SECONDS: Final = 3
_SWEEP_SECONDS: Final = 60
_BATCH: Final = 256
_CACHED_VERDICTS: Final = 16384
# Of a core, with bursts: for reading the devices, for reading the routes, and for the peers' messages.
_HOST_SHARE, _MESSAGE_SHARE, _BURST_SECONDS = 0.025, 0.25, 0.25


class Accelerator:
    """Any thread may call it. A failure is an SttError."""

    def __init__(self, allow: Collection[Network] = (), underlays: Collection[str] = ()) -> None:
        check_host()
        self._allow, self._named_underlays = allow, underlays
        self._lock = threading.Lock()
        self._networks: Collection[Network] = ()
        # Until when each network that was taken off the list may still send.
        self._draining: dict[Network, float] = {}
        self._routed: set[int] = set()
        self._must_read_routes = self._must_read_devices = True
        self._next_tick = self._next_sweep = 0.0
        self._reading_routes, self._reading_devices = (
            CpuShare(_HOST_SHARE, _BURST_SECONDS) for _ in range(2)
        )
        self._messaging = CpuShare(_MESSAGE_SHARE, _BURST_SECONDS)
        self._judge_peer = functools.lru_cache(_CACHED_VERDICTS)(self._judge_uncached)
        with explained("start the accelerator"), contextlib.ExitStack() as undo:
            self._open(undo)
            self._shut_down = undo.pop_all()

    def _open(self, undo: contextlib.ExitStack) -> None:
        self._programs = undo.enter_context(contextlib.closing(load_programs(_OBJECT, {})))
        maps, fds = self._programs.maps, self._programs.fds
        self._settings = Settings.unpack(maps["stt_settings"].get(FIRST) or b"")._replace(
            cpu_bits=(possible_cpus() - 1).bit_length(), hash_seed=secrets.randbits(32)
        )
        # The view passes over a device's new offloads and filters.
        self._device_news = Notifications(socket.NETLINK_ROUTE, (Group.LINK, Group.TC))
        undo.callback(self._device_news.close)
        self._host = undo.enter_context(contextlib.closing(HostView()))
        self._sockets = undo.enter_context(contextlib.closing(Sockets(self._host, fds["stta_listen"])))
        self._usage = undo.enter_context(contextlib.closing(RingBuffer(maps["stta_usage"], _BATCH)))
        self._heard = undo.enter_context(contextlib.closing(RingBuffer(maps["stta_heard"], _BATCH)))
        self._devices = undo.enter_context(contextlib.closing(Devices(self._host, fds, maps["stta_served"])))
        self._leases = Leases(maps["stta_leases"], self._sockets, self._judge_sending)
        self._grants = Grants(self._sockets, self._judge_receiving)
        self._publish_addresses(self._host.addresses)
        self._follow_ipsec(is_announced=True)
        self._worker = undo.enter_context(contextlib.closing(Worker("accelerator", self._turn)))
        sources = self._host.notifications, self._host.ipsec.notifications, self._device_news
        self._worker.start([*sources, self._usage, self._heard])

    def set_networks(
        self, networks: Collection[Network], is_chosen: Callable[[str], bool] | None = None
    ) -> None:
        """The peers in networks that go are told to stop, and their last frames are still taken.

        `is_chosen` picks the tunnel devices by name, from now on.
        """
        with self._lock, explained("set up the accelerator"):
            if is_chosen:
                self._devices.is_chosen, self._must_read_devices = is_chosen, True
            until = time.monotonic() + DRAIN_SECONDS
            self._draining |= dict.fromkeys(set(self._networks) - set(networks), until)
            self._networks = networks
            self._publish_senders()
            self._judge_peer.cache_clear()
            self._recheck()
            self._must_read_routes = True
            self._follow_host(is_urgent=True)
        self._worker.wake()
        if networks:
            log.info("accelerating VXLAN and Geneve to %s", ", ".join(map(str, networks)))
        else:
            log.info("turning the accelerator off")

    def drain(self) -> None:
        """Turns it off, and waits until no peer sends to this host any more."""
        self.set_networks(())
        time.sleep(max(0.0, self._grants.drained_at - time.monotonic()))

    def close(self) -> None:
        with explained("stop the accelerator"):
            self._shut_down.close()

    def healthy(self) -> bool:
        return self._worker.healthy()

    def status(self) -> AcceleratorStatus:
        with self._lock, explained("read the accelerator's state"):
            self._follow_host(is_urgent=True)
            maps, devices = self._programs.maps, self._devices
            states = {
                peer: (PeerState.ACCELERATED if holds_lease else PeerState.IDLE, self._judge_peer(peer))
                for peer, holds_lease in self._grants.holders().items()
            }
            states |= {peer: (state, reason) for peer, state, reason in self._leases.states()}
            peers = [
                PeerStatus(peer, PeerState.FALLBACK if reason else state, reason, self._counters(peer))
                for peer, (state, reason) in sorted(
                    states.items(), key=lambda each: pack_address(each[0].remote)
                )
            ]
            scouts = maps["stta_scouts"].get(FIRST) or b""
            places = range(0, len(scouts), len(scouts) // possible_cpus())
            return AcceleratorStatus(
                draining=bool(self._draining),
                devices=devices.names,
                underlays=devices.underlay_names,
                left_alone=devices.idle_underlays() | devices.left_alone,
                neighbours=devices.neighbours(),
                removals=devices.removals(),
                missed_frames=sum(COUNT.unpack_from(scouts, place)[0] for place in places),
                drops=counters.parse_totals(maps["stt_totals"].get(FIRST) or b"")[1],
                peers=peers,
            )

    def _turn(self, ready: set[object]) -> float:
        with self._lock:
            now = time.monotonic()
            is_tick = now >= self._next_tick
            if is_tick:
                self._tick(now)
            if is_tick or ready - {self._usage, self._heard} or self._is_behind:
                self._follow_host()
            with self._messaging.spending():
                self._take_messages()
                due = [self._next_tick, self._leases.ask()]
            is_resting = time.monotonic() < self._messaging.next_start
            self._worker.listen(self._heard, not is_resting)
            due += [self._messaging.next_start] * is_resting
            due += [self._reading_routes.next_start] * self._must_read_routes
            due += [self._reading_devices.next_start] * self._must_read_devices
            return min(due)

    @property
    def _is_behind(self) -> bool:
        return self._must_read_routes or self._must_read_devices

    def _tick(self, now: float) -> None:
        self._next_tick = now + _TICK_SECONDS
        ports = (port.to_bytes(2) for port in self._sockets.listening_ports)
        alive = layout.DAEMON.pack(layout.nanoseconds(now + _ALIVE_SECONDS), *ports)
        self._programs.maps["stta_daemon"].put(FIRST, alive)
        self._must_read_devices |= self._devices.has_changed()
        if min(self._draining.values(), default=now) < now:
            self._draining = {network: until for network, until in self._draining.items() if until > now}
            self._publish_senders()
        if now >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            self._forget_idle()

    def _follow_host(self, *, is_urgent: bool = False) -> None:
        # First, so that the view holds every change that has been noticed here.
        self._must_read_devices |= self._device_news.drain() != []
        changes = self._host.take_changes()
        self._must_read_devices |= bool(changes.devices)
        self._must_read_routes |= changes.routing or bool(changes.devices)
        self._publish_addresses(changes.addresses)
        self._follow_ipsec(is_announced=changes.ipsec)
        now = time.monotonic()
        if self._must_read_routes and (
            now >= self._reading_routes.next_start or (is_urgent and not self._routed)
        ):
            with self._reading_routes.spending():
                routed = self._find_underlays()
            self._must_read_devices |= routed != self._routed
            self._routed, self._must_read_routes = routed, False
        if self._must_read_devices and (is_urgent or now >= self._reading_devices.next_start):
            with self._reading_devices.spending():
                self._devices.refresh(self._routed if self._networks else ())
                self._recheck()
            self._must_read_devices = False

    def _find_underlays(self) -> set[int]:
        if not self._networks:
            return set()
        if self._named_underlays:
            return {link.ifindex for name in self._named_underlays if (link := self._host.named(name))}
        return routes.devices_towards(self._host.netlink, self._networks)

    def _follow_ipsec(self, *, is_announced: bool) -> None:
        """The programs send nothing while the policies' stamp is not the one that was judged."""
        stamp = self._programs.run("stta_ipsec")
        if stamp != self._settings.ipsec_stamp or is_announced:
            self._host.ipsec.reload()
            self._judge_peer.cache_clear()
            self._recheck()
            self._settings = self._settings._replace(ipsec_stamp=stamp)
            self._programs.maps["stt_settings"].put(FIRST, self._settings.pack())

    def _take_messages(self) -> None:
        new_peers = [
            self._leases.note_usage(Usage(*layout.USAGE.unpack(each))) for each in self._usage.take()
        ]
        is_resting = time.monotonic() < self._messaging.next_start
        for heard in map(Heard.unpack, () if is_resting else self._heard.take()):
            message = Message.unpack(heard.message)
            if message.type == Type.QUESTION:
                new_peers.append(self._grants.answer(heard, message))
            elif message.type == Type.ANSWER:
                self._leases.note_answer(message)
        traffic = self._programs.maps["stta_traffic"]
        for key in map(layout.pack_peer, filter(None, new_peers)):
            if traffic.get(key) is None:
                # A peer beyond the table's size goes uncounted.
                with contextlib.suppress(OSError):
                    traffic.put(key, bytes(traffic.value_size))

    def _recheck(self) -> None:
        self._leases.recheck()
        self._grants.recheck()

    def _judge_uncached(self, peer: Peer) -> Reason | None:
        return verdicts.judge_peer(peer, self._networks, self._allow, self._host.ipsec)

    def _judge_sending(self, key: LeaseKey) -> Reason | None:
        return self._judge_peer(key.peer) or self._devices.judge_sending(
            key.way.ifindex, key.peer.remote.version, key.has_udp_checksum
        )

    def _judge_receiving(self, peer: Peer, way_back: Way) -> Reason | None:
        return self._judge_peer(peer) or self._devices.judge_receiving(peer, way_back.ifindex)

    def _publish_senders(self) -> None:
        senders = verdicts.admitted([*self._networks, *self._draining], self._allow)
        self._programs.maps["stta_senders"].replace_all(dict.fromkeys(map(pack_prefix, senders), PRESENT))

    def _publish_addresses(self, changed: Collection[Address]) -> None:
        table = self._programs.maps["stta_addresses"]
        for address in changed:
            if self._host.owns(address):
                # Questions to an address beyond the table's size go unanswered, which costs only speed.
                with contextlib.suppress(OSError):
                    table.put(pack_address(address), PRESENT)
            else:
                table.discard(pack_address(address))

    def _forget_idle(self) -> None:
        self._leases.forget_idle()
        self._grants.forget_idle()
        known = {*self._grants.holders(), *(peer for peer, _, _ in self._leases.states())}
        traffic = self._programs.maps["stta_traffic"]
        for key in set(traffic.keys()) - set(map(layout.pack_peer, known)):
            traffic.discard(key)

    def _counters(self, peer: Peer) -> PeerCounters:
        values = self._programs.maps["stta_traffic"].get(layout.pack_peer(peer))
        return PeerCounters(*counters.sum_over_cpus(layout.TRAFFIC, values)) if values else PeerCounters()
