"""Reads the engine's statistics, and adds the daemon's own to them."""

from __future__ import annotations

import dataclasses
import struct
import threading
import time
from collections.abc import Collection, Iterable, Mapping

from ovs_stt.engine.spec import Address, Device, MetadataBacking
from ovs_stt.engine.status import PeerStatus, PortCounters, Stray
from ovs_stt.engine.tables import internal_devices, layout
from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.drops import COUNTERS, DROP_CODES
from ovs_stt.engine.tables.port_tables import Port
from ovs_stt.linux import links
from ovs_stt.linux.view import HostView


def sum_over_cpus(fields: struct.Struct, values: bytes) -> list[int]:
    return [sum(column) for column in zip(*fields.iter_unpack(values), strict=True)]


def totals(datapath: BpfObject) -> tuple[dict[str, int], dict[str, int]]:
    return parse_totals(datapath.single("stt_totals") + datapath.single("stt_slow_totals"))


def parse_totals(values: bytes) -> tuple[dict[str, int], dict[str, int]]:
    """The counters, and the drops by reason."""
    sums = sum_over_cpus(layout.TOTALS, values)
    drops = {reason: sums[layout.COUNTER_SLOTS + code] for reason, code in DROP_CODES.items()}
    return dict(zip(COUNTERS, sums, strict=False)), drops


class SlowDrops:
    """The drops that the daemon counts. They go into a table too, so that they outlive it."""

    def __init__(self, datapath: BpfObject) -> None:
        self._datapath = datapath
        self._lock = threading.Lock()

    def add(self, drops: Mapping[str, int]) -> None:
        if not any(drops.values()):
            return
        with self._lock:
            sums = list(layout.TOTALS.unpack(self._datapath.single("stt_slow_totals")))
            for reason, count in drops.items():
                sums[layout.COUNTER_SLOTS + DROP_CODES[reason]] += count
            self._datapath["stt_slow_totals"].put(layout.FIRST, layout.TOTALS.pack(*sums))


class DeviceDrops:
    """Counts what the kernel drops at the engine's devices, where no program sees it."""

    def __init__(self, host: HostView, datapath: BpfObject, slow_drops: SlowDrops) -> None:
        self._host = host
        self._port_stats = datapath["stt_port_stats"]
        # By ifindex: how many are in the totals already.
        self._counted = datapath["stt_dev_drops"]
        self._slow_drops = slow_drops
        self._kernel: dict[int, links.Drops] = {}

    def update(self, ports: Collection[Port]) -> None:
        self._kernel = links.drop_counts(self._host.netlink)
        # These are veths, where a drop shows at both ends.
        own = filter(None, map(self._host.named, internal_devices.DEVICES))
        dropped = {link.ifindex: self._at(link.ifindex).sent for link in own}
        for port in ports:
            at_device = self._at(port.endpoint.ifindex)
            if not any(at_device):
                continue
            # The programs count some frames that the device will refuse, with a better reason.
            foreseen = self._by_programs(port).rx_dropped if isinstance(port.spec.attachment, Device) else 0
            # A tunnel device drops what the host itself says on it before the programs are there.
            sent = 0 if isinstance(port.spec.attachment, MetadataBacking) else at_device.sent
            dropped[port.endpoint.ifindex] = max(sent - foreseen, 0) + at_device.received
        counted = {layout.INDEX.unpack(k)[0]: layout.COUNT.unpack(v)[0] for k, v in self._counted.items()}
        for ifindex, count in dropped.items():
            if count > counted.get(ifindex, 0):
                self._counted.put(layout.INDEX.pack(ifindex), layout.COUNT.pack(count))
                self._slow_drops.add({"device_dropped": count - counted.get(ifindex, 0)})
        for ifindex in counted.keys() - self._kernel.keys():
            self._counted.discard(layout.INDEX.pack(ifindex))

    def of_port(self, port: Port) -> PortCounters:
        """With its own device's drops as of the last update."""
        counters, at_device = self._by_programs(port), self._at(port.endpoint.ifindex)
        if not isinstance(port.spec.attachment, Device):
            return counters
        return dataclasses.replace(
            counters,
            rx_dropped=max(counters.rx_dropped, at_device.sent),
            tx_dropped=counters.tx_dropped + at_device.received,
        )

    def _at(self, ifindex: int) -> links.Drops:
        return self._kernel.get(ifindex, links.Drops())

    def _by_programs(self, port: Port) -> PortCounters:
        values = self._port_stats.get(layout.INDEX.pack(port.slot)) or b""
        return PortCounters(*sum_over_cpus(layout.PORT_COUNTERS, values))


class PeerCounters:
    """The programs count for the peers that have an entry here."""

    def __init__(self, datapath: BpfObject) -> None:
        self._table = datapath["stt_peer_stats"]
        self._peers = set(map(layout.unpack_address, self._table.keys()))

    def add(self, peer: Address) -> None:
        if len(self._peers) < self._table.capacity and peer not in self._peers:
            self._table.put(layout.pack_address(peer), bytes(self._table.value_size))
            self._peers.add(peer)

    def keep_only(self, peers: Iterable[Address]) -> None:
        for peer in self._peers.difference(peers):
            self._table.discard(layout.pack_address(peer))
            self._peers.remove(peer)

    def read(self) -> list[PeerStatus]:
        peers = []
        for peer, values in sorted(self._table.items()):
            columns = list(zip(*layout.PEER_COUNTERS.iter_unpack(values), strict=True))
            rx_packets, rx_bytes, _, tx_packets, tx_bytes, _ = map(sum, columns)
            now = time.monotonic_ns()
            idle = [(now - last) / 1e9 if (last := max(times)) else None for times in columns[2::3]]
            peers.append(
                PeerStatus(layout.unpack_address(peer), rx_packets, rx_bytes, tx_packets, tx_bytes, *idle)
            )
        return peers


def strays(datapath: BpfObject) -> list[Stray]:
    found = []
    for key, frames in datapath["stt_strays"].items():
        remote, local, tunnel_key, dst_port, _ = layout.Match.unpack(key)
        if remote and local:
            found.append(Stray(remote, local, dst_port, tunnel_key, struct.unpack("=Q", frames)[0]))
    return sorted(found, key=lambda stray: -stray.frames)


def forget_stray(datapath: BpfObject, stray: Stray) -> None:
    datapath["stt_strays"].discard(
        layout.Match(stray.remote, stray.local, stray.key, stray.dst_port, 0).pack()
    )
