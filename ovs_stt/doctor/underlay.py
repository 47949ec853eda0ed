"""Checks of the devices that carry STT."""

from __future__ import annotations

import contextlib
import shlex
import socket
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from pyroute2.ethtool.ioctl import IoctlEthtool
from pyroute2.netlink.rtnl import RTM_GETADDR
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.engine.underlay.underlays import MOST_OVERHEAD
from ovs_stt.linux import tc
from ovs_stt.linux.links import USUAL_GSO_MAX_SIZE, all_links
from ovs_stt.linux.netlink import Netlink, message
from ovs_stt.linux.offloads import driver_of

# ETH_P_ALL, ETH_P_IP and ETH_P_IPV6: a filter for any other protocol never sees STT.
_STT_PROTOCOLS: Final = (0x0003, 0x0800, 0x86DD)
# The names of `ethtool -K`, and the kernel's features behind each.
_OFFLOADS: Final = {
    "sg": ("tx-scatter-gather",),
    "tx": ("tx-checksum-ip-generic", "tx-checksum-ipv4"),
    "tso": ("tx-tcp-segmentation",),
    "rx": ("rx-checksum",),
    "gro": ("rx-gro",),
}
# Their LRO does not say how to cut a merged packet, so the engine has to copy it out piece by piece.
COPIED_LRO_DRIVERS: Final = ("mlx5_core", "hv_netvsc")


@dataclass(frozen=True)
class Link:
    name: str
    index: int
    # None for a real NIC.
    kind: str | None
    master: int
    mtu: int
    gso_max_size: int
    # Of global scope, and of any other.
    addresses: frozenset[str]
    local_addresses: frozenset[str]


def read_links() -> dict[str, Link]:
    with contextlib.closing(Netlink()) as netlink:
        devices = all_links(netlink)
        entries = [raw.decode(ifaddrmsg) for raw in netlink.dump(RTM_GETADDR, message(ifaddrmsg))]
    addresses = defaultdict(set)
    for entry in entries:
        is_global = not entry["scope"]
        addresses[entry["index"], is_global].add(entry.get("IFA_LOCAL") or entry.get("IFA_ADDRESS"))
    return {
        device.name: Link(
            name=device.name,
            index=device.ifindex,
            kind=device.kind,
            master=device.master,
            mtu=device.mtu,
            gso_max_size=device.gso_max_size,
            addresses=frozenset(addresses[device.ifindex, True]),
            local_addresses=frozenset(addresses[device.ifindex, False]),
        )
        for device in devices
    }


def own_addresses(links: Mapping[str, Link]) -> set[str]:
    return {address for link in links.values() for address in link.addresses | link.local_addresses}


def with_addresses(names: Iterable[str], links: Mapping[str, Link]) -> set[str]:
    return {name for name in names if name in links and links[name].addresses}


def check_devices(names: Iterable[str], report: Report, links: Mapping[str, Link]) -> Iterator[Finding]:
    listening = report["underlays"]
    for link in (links[name] for name in sorted(names) if name in links and name != "lo"):
        # A bond or a bridge claims offloads whatever the NICs below it do.
        nics = [lower for lower in links.values() if lower.master == link.index and lower.kind is None]
        for device in (link, *nics):
            yield _check_offloads(device)
        if link.name not in listening:
            yield Finding(
                Level.ERROR,
                "not_listening",
                f"The route to a peer uses {link.name}, but the daemon does not receive STT on that device.",
                f"ovs-stt run --underlay {shlex.quote(','.join(sorted([*listening, link.name])))}",
            )
        elif not report["tcx"]:  # By tcx, we run before every filter.
            yield from _check_filters(link)


def _check_offloads(link: Link) -> Finding:
    with contextlib.closing(IoctlEthtool(link.name)) as ethtool:
        features = ethtool.get_features()
    off = [name for name, bits in _OFFLOADS.items() if not any(map(features.is_active, bits))]
    if link.kind == "veth" and off == ["gro"]:
        off = []  # A veth hands TSO frames over whole, which leaves nothing to merge.
    # What is off although it was asked for, as on a TAP device, no command can turn on.
    fixable = [
        name
        for name in off
        if any(features.is_available(bit) and not features.is_requested(bit) for bit in _OFFLOADS[name])
    ]
    if fixable:
        return Finding(
            Level.WARNING,
            "offloads_off",
            f"Offloads are off on {link.name}: {', '.join(off)}. STT works without them, but slowly.",
            f"ethtool -K {link.name} {' '.join(f'{name} on' for name in fixable)}",
        )
    if features.is_active("rx-lro") and (driver := _driver(link)) in COPIED_LRO_DRIVERS:
        return Finding(
            Level.WARNING,
            "slow_lro",
            f"{link.name} has LRO on. With the driver {driver}, STT must copy each packet. GRO is faster.",
            f"ethtool -K {shlex.quote(link.name)} lro off",
        )
    if "tso" in off:
        return Finding(Level.NOTE, "no_tso", f"{link.name} cannot do TSO, so STT gains less speed on it.")
    if link.gso_max_size < USUAL_GSO_MAX_SIZE:
        return Finding(
            Level.NOTE,
            "small_tso",
            f"{link.name} does TSO only up to {link.gso_max_size} bytes. Longer frames are cut in software. "
            "The daemon's own devices follow that limit, but each tenant chooses its own.",
            f"ip link set DEV gso_max_size {link.gso_max_size - MOST_OVERHEAD}  # in each tenant",
        )
    return passed(f"{link.name} does TSO.")


def _driver(link: Link) -> str:
    with contextlib.closing(Netlink()) as netlink:
        return driver_of(netlink, link.name)


def _check_filters(link: Link) -> Iterator[Finding]:
    filters = ingress_filters(link.index)
    ours = next((each for each in filters if each.is_ours), None)
    if ours is not None and ours is not filters[0]:
        first = filters[0]
        if first.priority > 1:
            fix = f"{filter_selector(ours)}  # removes ours, and the daemon puts it back in front"
        else:
            fix = f"{filter_selector(first)}  # then add it again with a pref above {ours.priority}"
        yield Finding(
            Level.WARNING,
            "foreign_filter",
            f"Another program's tc filter (pref {first.priority}) runs before ours on {link.name}. "
            "Unless its verdict is `continue`, no STT arrives.",
            f"tc filter del dev {shlex.quote(link.name)} ingress {fix}",
        )


def ingress_filters(ifindex: int) -> list[tc.Filter]:
    """Those that can see IP, in the order in which they run."""
    with contextlib.closing(Netlink()) as netlink:
        return [each for each in tc.filters(netlink, ifindex, tc.Hook.INGRESS) if _sees_stt(each)]


def _sees_stt(entry: tc.Filter) -> bool:
    return bool(entry.handle) and not entry.chain and socket.ntohs(entry.info & 0xFFFF) in _STT_PROTOCOLS


def filter_selector(entry: tc.Filter) -> str:
    """How `tc filter del` names it. A BPF filter may share its preference with others, which must stay."""
    return f"pref {entry.priority}" + f" handle {entry.handle:#x} bpf" * entry.is_bpf
