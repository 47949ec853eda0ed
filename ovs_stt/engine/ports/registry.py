"""The set of ports: adds, changes and removes each one whole, and follows its device."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import Final

from ovs_stt.engine.ports import attachments
from ovs_stt.engine.ports.attachments import Attachments, is_for_switch, is_made_by_engine, tx_device_name
from ovs_stt.engine.ports.device_index import DeviceIndex
from ovs_stt.engine.spec import (
    FLOW,
    MAX_PORTS,
    Attachment,
    Device,
    GeneveBacking,
    MetadataBacking,
    PortSpec,
    is_shared,
)
from ovs_stt.engine.status import Stray
from ovs_stt.engine.tables import layout, records
from ovs_stt.engine.tables.bpf_object import BpfObject, explained
from ovs_stt.engine.tables.port_tables import Endpoint, Port, PortTables, match_of
from ovs_stt.engine.underlay.paths import PathEntry
from ovs_stt.engine.underlay.peers import Peers
from ovs_stt.errors import SttError
from ovs_stt.linux import links, tc
from ovs_stt.linux.view import Changes, HostView

log = logging.getLogger(__name__)

_ETHERNET_MTU: Final = 1500
_JUMBO_MTU: Final = 9216
_TWO_TAGS: Final = 8
_POLLS_AT_ONCE: Final = 32


def _first_mtu(path: PathEntry | None, spec: PortSpec) -> int:
    """Tenants get Ethernet's MTU on any underlay, and jumbo frames where the underlay has them."""
    mtu = path.mtu if path and _ETHERNET_MTU < path.mtu <= _JUMBO_MTU else _ETHERNET_MTU
    return mtu + _TWO_TAGS if isinstance(spec.attachment, Device) and spec.attachment.two_tags else mtu


def _same_device(old: PortSpec, new: PortSpec) -> bool:
    return type(old.attachment) is type(new.attachment) and old.attachment.name == new.attachment.name


def _is_on_metadata_backing(port: Port | None) -> bool:
    return port is not None and isinstance(port.spec.attachment, MetadataBacking)


class Ports:
    def __init__(self, host: HostView, datapath: BpfObject, peers: Peers, devices: DeviceIndex) -> None:
        self._host = host
        self._datapath = datapath
        self._records = datapath["stt_records"]
        self._peers = peers
        self._devices = devices
        self._attachments = Attachments(host, datapath)
        self._tables = PortTables(datapath)
        self.by_name: dict[str, Port] = {}
        # By port: why its device could not be set up.
        self.faults: dict[str, str] = {}
        self._on_metadata_backing = 0
        self._to_poll: deque[str] = deque()
        self._gso_max_size = links.USUAL_GSO_MAX_SIZE
        self._free_slots = list(reversed(range(MAX_PORTS)))

    @property
    def has_metadata_backing(self) -> bool:
        return self._on_metadata_backing > 0

    def adopt(self) -> None:
        """Takes over the recorded ports, and removes the devices that no record accounts for."""
        recorded = records.load(self._records)
        self._free_slots = [slot for slot in self._free_slots if slot not in recorded]
        for slot, spec in recorded.items():
            port = self.by_name[spec.name] = Port(
                spec, slot, self._attachments.observe(spec.attachment, slot)
            )
            self._devices.replace(None, port)
            self._on_metadata_backing += _is_on_metadata_backing(port)
            self._peers.add_port(spec, adopted=True)
        self._tables.adopt(list(self.by_name.values()))
        hidden_ends = filter(attachments.is_hidden_end, self._host.links.values())
        if unrecorded := [link for link in hidden_ends if not self._devices.users([link.name])]:
            peers = (
                self._host.links.get(link.peer or 0, link)
                for link in unrecorded
                if link.peer_namespace is None
            )
            names = {link.name for link in (*unrecorded, *peers)}
            log.warning("removing devices of which no record is left: %s", ", ".join(sorted(names)))
            self._attachments.remove([link.name for link in unrecorded])

    def reconnect(self) -> None:
        """Gives adopted ports this daemon's programs, and deals with those whose device has gone."""
        ports = self.by_name.values()
        names: set[int | str] = {tx_device_name(port.spec.attachment, port.slot) for port in ports}
        self.follow(Changes(devices=names, detached={port.endpoint.ifindex for port in ports} - {0}))

    def put(self, spec: PortSpec) -> None:
        """Adds the port, or changes the one of that name. After a failure the old port is unchanged."""
        old = self.by_name.get(spec.name)
        if old and old.spec == spec:
            return
        self._check(spec, old)
        attachment = spec.attachment
        keeps_device = bool(old and _same_device(old.spec, spec))
        if not keeps_device:
            self._check_device(attachment)
        with explained("set up the port"), contextlib.ExitStack() as undo:
            path = self._peers.add_port(spec)
            undo.callback(self._peers.forget_unused)
            undo.callback(self._peers.remove_port, spec)
            # A new device gets a new slot, since the slot names its hidden end.
            slot = old.slot if old and keeps_device else self._take_slot()
            if not keeps_device:
                undo.callback(self._free_slot, slot)
                self._attachments.create(attachment, slot, _first_mtu(path, spec))
                if is_made_by_engine(attachment):
                    undo.callback(self._attachments.remove, [tx_device_name(attachment, slot)])
            elif old and old.endpoint.mtu == _first_mtu(path, old.spec) != _first_mtu(path, spec):
                links.set_mtu(self._host.netlink, old.endpoint.visible_ifindex, _first_mtu(path, spec))
            if old:
                if not keeps_device:
                    # Removed first, or a crash here would leave two records of one name.
                    self._records.discard(layout.INDEX.pack(old.slot))
                undo.callback(records.save, self._records, old.slot, old.spec)
            records.save(self._records, slot, spec)
            self._host.update()
            is_ready = not keeps_device and (is_for_switch(attachment) or self._is_in_use(attachment))
            if not is_ready:
                self._attachments.connect(attachment, slot)
            new = Port(spec, slot, self._attachments.observe(attachment, slot))
            self._replace(old, new)
            undo.callback(self._replace, new, old)
            if not keeps_device and not is_ready and is_made_by_engine(attachment):
                self._limit_gso(new, links.USUAL_GSO_MAX_SIZE)
                self._attachments.bring_up(attachment, new.endpoint)
            undo.pop_all()
        log.debug("%s: %s", "changed" if old else "added", spec)
        if old:
            with explained("remove the port's old device"):
                self._peers.remove_port(old.spec)
                self._discard_devices([] if keeps_device else [old])

    def displace(self, spec: PortSpec, wanted: Mapping[str, PortSpec]) -> str | None:
        """Frees the key and addresses that `spec` needs, if their port is about to get others.

        Returns that port's name. The caller must `put` it next, since it receives nothing meanwhile.
        """
        holder = self.by_name.get(self._tables.clash(spec) or "")
        future = wanted.get(holder.spec.name) if holder and holder.spec.owner == spec.owner else None
        if not holder or not future or (match_of(future), future.ptap) == (match_of(spec), spec.ptap):
            return None
        self._tables.withdraw(holder)
        return future.name

    def remove(self, names: Iterable[str]) -> None:
        leaving = [self.by_name[name] for name in set(names) if name in self.by_name]
        for port in leaving:
            self._replace(port, None)
            self._peers.remove_port(port.spec)
            self.faults.pop(port.spec.name, None)
            log.debug("removed: %s", port.spec)
        if leaving:
            self._discard_devices(leaving)

    def would_take(self, stray: Stray) -> bool:
        return self._tables.has_match(stray)

    def follow(self, changes: Changes) -> bool:
        """Says whether the changes concerned a port."""
        return self._follow(self._devices.users(changes.devices | changes.detached), changes.detached)

    def check(self) -> bool:
        """Retries the broken ports, and polls a few others for changes that the kernel does not announce."""
        if not self._to_poll:
            # One port stands for all that share its device.
            self._to_poll.extend(
                {
                    port.endpoint.ifindex: name
                    for name, port in self.by_name.items()
                    if port.endpoint.in_other_namespace or not isinstance(port.spec.attachment, Device)
                }.values()
            )
        polled = self.by_name.keys() & {
            self._to_poll.popleft() for _ in range(min(_POLLS_AT_ONCE, len(self._to_poll)))
        }
        ports = [self.by_name[name] for name in polled]
        detached = {port.endpoint.ifindex for port in ports if self._attachments.has_lost_programs(port)}
        return self._follow(polled | (self.by_name.keys() & self.faults.keys()), detached)

    def set_gso_max_size(self, size: int) -> None:
        """Limits the GSO frames of `link` devices, so that the NIC takes them uncut once wrapped."""
        before, self._gso_max_size = self._gso_max_size, size
        if size != before:
            for port in self.by_name.values():
                self._limit_gso(port, before)

    def _limit_gso(self, port: Port, before: int) -> None:
        """Applies the GSO limit to a `link` device. On a switch's port it would make tenants lose TSO."""
        attachment, endpoint = port.spec.attachment, port.endpoint
        if not is_made_by_engine(attachment) or is_for_switch(attachment):
            return
        ifindex = endpoint.visible_ifindex if isinstance(attachment, Device) else endpoint.ifindex
        if not (link := links.current(self._host.netlink, ifindex)):
            return
        # A smaller size that the operator has set stays.
        if link.gso_max_size > self._gso_max_size or link.gso_max_size == before != self._gso_max_size:
            links.set_gso_max_size(self._host.netlink, link.ifindex, self._gso_max_size)

    def _follow(self, names: Collection[str], detached: Collection[int]) -> bool:
        before = [self.by_name[name] for name in names]
        connected: set[int] = set()
        self.remove([port.spec.name for port in before if not self._follow_device(port, detached, connected)])
        return any(self.by_name.get(port.spec.name) is not port for port in before)

    def _follow_device(self, port: Port, detached: Collection[int], connected: set[int]) -> bool:
        """Returns False if the port must go. `connected` ensures that a shared device is attached once."""
        name, attachment, before = port.spec.name, port.spec.attachment, port.endpoint
        fault = self.faults.pop(name, None)
        try:
            self._attachments.restore_name(port)
            endpoint = self._attachments.observe(attachment, port.slot)
            remade = not endpoint.ifindex and is_made_by_engine(attachment)
            if remade:
                if not is_for_switch(attachment):
                    log.info("%s: its device was deleted, so the port goes too", name)
                    return False
                self._attachments.create(attachment, port.slot, before.mtu or _ETHERNET_MTU)
                self._host.update()
                endpoint = self._attachments.observe(attachment, port.slot)
            if endpoint != before:
                self._replace(port, dataclasses.replace(port, endpoint=endpoint))
            lost_filter = endpoint.ifindex in detached or endpoint.visible_ifindex in detached
            is_due = fault or lost_filter or endpoint.ifindex != before.ifindex
            if is_due and endpoint.ifindex not in connected:
                self._attachments.connect(attachment, port.slot)
                connected.add(endpoint.ifindex)
            if remade or self._was_left_down(port, endpoint):
                self._attachments.bring_up(attachment, endpoint)
            self._attachments.restore_settings(attachment, endpoint)
        except (OSError, SttError) as error:
            self.faults[name] = f"cannot set up the device of {name}: {error}"
            if self.faults[name] != fault:
                log.warning("%s", self.faults[name])
        return True

    def _was_left_down(self, port: Port, endpoint: Endpoint) -> bool:
        """True if the hidden end of its veth is down, as after a crash during setup."""
        hidden = self._host.links.get(endpoint.ifindex)
        return isinstance(port.spec.attachment, Device) and hidden is not None and not hidden.is_up

    def _check(self, spec: PortSpec, old: Port | None) -> None:
        attachment = spec.attachment
        if old and old.spec.owner != spec.owner:
            raise SttError(f"the name {spec.name} belongs to another STT port: choose another name")
        if not old and len(self.by_name) >= MAX_PORTS:
            raise SttError(
                f"this host has its limit of {MAX_PORTS} STT ports: use one flow port for many peers"
            )
        if isinstance(attachment, Device) and FLOW in (spec.remote, spec.local, spec.in_key, spec.out_key):
            raise SttError("a plain device has no flows to choose for it: give fixed addresses and keys")
        if is_shared(attachment) and (spec.remote is FLOW or is_made_by_engine(attachment)):
            raise SttError("ports can share only a device of the switch, and each needs a fixed peer")
        if holder := self._tables.clash(spec):
            raise SttError(f"port {holder} already takes the same frames: change the key or an address")

    def _check_device(self, attachment: Attachment) -> None:
        if isinstance(attachment, GeneveBacking):
            return
        attachments.check_name(attachment.name)
        users = self._devices.users([attachment.name])
        if users and not (is_shared(attachment) and self.by_name[min(users)].spec.attachment == attachment):
            raise SttError(f"the device {attachment.name} belongs to port {min(users)}: choose another")
        if is_made_by_engine(attachment) and self._host.named(attachment.name):
            raise SttError(
                f"a device named {attachment.name} exists already: remove it, or choose another name"
            )

    def _is_in_use(self, attachment: Attachment) -> bool:
        """True if other ports already share this device, so that it needs no setup."""
        return is_shared(attachment) and bool(self._devices.users([attachment.name]))

    def _replace(self, old: Port | None, new: Port | None) -> None:
        self._tables.replace(old, new)
        self._devices.replace(old, new)
        self._on_metadata_backing += _is_on_metadata_backing(new) - _is_on_metadata_backing(old)
        if new:
            self.by_name[new.spec.name] = new
        elif old:
            del self.by_name[old.spec.name]

    def _discard_devices(self, ports: list[Port]) -> None:
        made = [port for port in ports if is_made_by_engine(port.spec.attachment)]
        self._attachments.remove(tx_device_name(port.spec.attachment, port.slot) for port in made)
        for ifindex in {port.endpoint.ifindex for port in ports}:
            if ifindex in self._host.links and not self._devices.users([ifindex]):
                tc.detach(self._host.netlink, ifindex)
        for port in ports:
            self._free_slot(port.slot)
        self._peers.forget_unused()

    def _take_slot(self) -> int:
        if not self._free_slots:
            raise SttError(f"this host has its limit of {MAX_PORTS} STT ports: delete one first")
        slot = self._free_slots.pop()
        counters = self._datapath["stt_port_stats"]
        counters.put(layout.INDEX.pack(slot), bytes(counters.value_size))
        return slot

    def _free_slot(self, slot: int) -> None:
        self._records.discard(layout.INDEX.pack(slot))
        self._free_slots.append(slot)
