"""The engine's own two veth pairs, through which the kernel does what eBPF cannot.

TSO device    segments what an STT frame cannot describe, on the way from a backing port
plain device  segments everything and finishes every checksum
slow device   is where the daemon reads and writes its packets
exit device   gives a cloned segment its link header, and takes in what the daemon writes
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Final

from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.errors import SttError
from ovs_stt.linux import links, tc
from ovs_stt.linux.libbpf import Map, maps_of_program
from ovs_stt.linux.offloads import Offloads, set_offloads
from ovs_stt.linux.view import Changes, HostView

TSO_DEVICE: Final = "stt_tso_sys"
PLAIN_DEVICE: Final = "stt_plain_sys"
SLOW_DEVICE: Final = "stt_slow_sys"
EXIT_DEVICE: Final = "stt_exit_sys"
DEVICES: Final = (TSO_DEVICE, PLAIN_DEVICE, SLOW_DEVICE, EXIT_DEVICE)

# Devices share these tc blocks, so one replacement upgrades all ports at once.
SENDING_BLOCK: Final = 74710001
GUARD_BLOCK: Final = 74710002


def _attached_programs(host: HostView) -> Iterator[int]:
    """The IDs of the engine's programs, from the likeliest places on."""
    if device := host.named(EXIT_DEVICE):
        yield from tc.our_programs(host.netlink, device.ifindex, tc.Hook.INGRESS)
    for each in tc.filters(host.netlink, tc.SHARED_BLOCK, SENDING_BLOCK):
        if each.is_ours and each.program_id:
            yield each.program_id
    for ifindex in tc.devices_with_programs(host.netlink, host.links):
        yield from tc.our_programs(host.netlink, ifindex, tc.Hook.INGRESS)


@contextlib.contextmanager
def running_maps(host: HostView) -> Iterator[dict[str, Map]]:
    """The tables of the engine that an earlier daemon left running; empty if there is none."""
    with contextlib.ExitStack() as descriptors:
        for program_id in _attached_programs(host):
            maps = maps_of_program(program_id)
            for each in maps.values():
                descriptors.callback(os.close, each.fd)
            if "stt_format" in maps:
                yield maps
                return
        yield {}


def add_veth(host: HostView, name: str, peer: str, peer_mtu: int = links.MAX_MTU) -> None:
    try:
        links.add_veth(host.netlink, name, peer, peer_mtu)
    except FileExistsError:
        taken = peer if links.index_of(peer) else name
        raise SttError(f"a device named {taken} exists already: remove it, or choose another name") from None
    except OSError as error:
        raise SttError(
            f"cannot make the device {peer} ({error.strerror}): the kernel needs CONFIG_VETH, "
            "and the daemon CAP_NET_ADMIN"
        ) from None


def _restore_names(host: HostView, datapath: BpfObject) -> None:
    settings = datapath.settings
    ifindexes = settings.tso_ifindex, settings.plain_ifindex, settings.slow_ifindex, settings.exit_ifindex
    for name, ifindex in zip(DEVICES, ifindexes, strict=True):
        link = host.links.get(ifindex)
        if link and link.kind == "veth" and not host.named(name):
            links.rename(host.netlink, ifindex, name)
    host.update()


def restore_offloads(host: HostView) -> None:
    """A change of these is announced, but does not show in the announcement."""
    set_offloads(host.netlink, TSO_DEVICE, Offloads.TSO)
    set_offloads(host.netlink, PLAIN_DEVICE, Offloads.NONE)


def ensure(host: HostView, datapath: BpfObject) -> None:
    """Makes whatever is missing, and puts this daemon's programs in place."""
    netlink = host.netlink
    _restore_names(host, datapath)
    for name, peer in (TSO_DEVICE, PLAIN_DEVICE), (SLOW_DEVICE, EXIT_DEVICE):
        if not host.named(name):
            add_veth(host, name, peer)
    tso, plain, slow, exit_ = (links.index_of(name) or 0 for name in DEVICES)
    datapath.configure(tso_ifindex=tso, plain_ifindex=plain, slow_ifindex=slow, exit_ifindex=exit_)
    restore_offloads(host)
    for ifindex, block in (tso, SENDING_BLOCK), (plain, SENDING_BLOCK), (slow, GUARD_BLOCK):
        tc.add_qdisc(netlink, ifindex, block)
    for hook, program in (tc.Hook.INGRESS, "stt_daemon"), (tc.Hook.EGRESS, "stt_exit"):
        tc.attach(netlink, exit_, hook, program, datapath.programs[program])
    for block, program in (SENDING_BLOCK, "stt_device"), (GUARD_BLOCK, "stt_guard"):
        tc.attach_to_block(netlink, block, program, datapath.programs[program])
    for name, ifindex in zip(DEVICES, (tso, plain, slow, exit_), strict=True):
        links.disable_ipv6(name)
        links.release_from_master(netlink, ifindex)
        links.set_mtu(netlink, ifindex, links.MAX_MTU)
        links.set_up(netlink, ifindex, arp=False)
    host.update()


def has_lost_programs(host: HostView) -> bool:
    device = host.named(EXIT_DEVICE)
    return device is not None and tc.is_lost_from_tcx(host.netlink, device.ifindex)


def is_damaged(host: HostView, changes: Changes) -> bool:
    devices = [host.named(name) for name in DEVICES]
    return tc.SHARED_BLOCK in changes.detached or not all(
        device
        and device.is_up
        and device.mtu == links.MAX_MTU
        and not device.master
        and device.ifindex not in changes.detached
        for device in devices
    )
