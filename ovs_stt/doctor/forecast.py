"""Says what the accelerator would gain on this host, from its tunnels and its NICs. It needs no daemon."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ipaddress import IPv4Network, IPv6Network
from typing import Final

from ovs_stt.doctor.finding import Finding, Level
from ovs_stt.engine.accelerator import survey
from ovs_stt.engine.accelerator.status import PROBLEMS, Reason
from ovs_stt.linux import links, offloads, routes, tunnels
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.qdiscs import Qdiscs

_EVERYWHERE: Final = (IPv4Network("0.0.0.0/0"), IPv6Network("::/0"))
_MOST_DEVICES: Final = 5
_RUN: Final = "ovs-stt run --accelerate CIDR  # on each host, with the network of the hosts' addresses"


def forecast() -> Iterator[Finding]:
    with contextlib.closing(Netlink()) as netlink:
        host = {link.ifindex: link for link in links.all_links(netlink)}
        qdiscs = Qdiscs(netlink)
        found = survey.find_tunnels(netlink, qdiscs, host)
        unfit = [(each.link.name, each.reason) for each in found if each.reason]
        for name, reason in unfit[:_MOST_DEVICES]:
            message = f"The accelerator would leave {name} alone, since {PROBLEMS[reason]}."
            yield Finding(Level.NOTE, "accelerator_device", message)
        served = [each.link.name for each in found if not each.reason]
        if not served:
            message = "This host has no kernel VXLAN or Geneve device that the accelerator could speed up."
            yield Finding(Level.NOTE, "gain_none", message)
            return
        routed = (host[each] for each in sorted(routes.devices_towards(netlink, _EVERYWHERE) & host.keys()))
        underlays = [
            survey.describe_underlay(netlink, qdiscs, host, link)
            for link in routed
            if link.has_ethernet_header and not link.is_loopback and link.kind not in tunnels.KINDS
        ]
        # Routes lead to containers too. Where the host has hardware, only that leads to peers.
        hardware = [each for each in underlays if each.nics[0].kind is None]
        names = ", ".join(served[:_MOST_DEVICES]) + " and others" * (len(served) > _MOST_DEVICES)
        for underlay in (hardware or underlays)[:_MOST_DEVICES]:
            nics = ", ".join(
                f"{nic.name} ({offloads.driver_of(netlink, nic.name)})" for nic in underlay.nics[:2]
            )
            yield _judge(underlay, f"For {names} over {underlay.link.name}", nics)


def _judge(underlay: survey.Underlay, subject: str, nics: str) -> Finding:
    if underlay.reason is Reason.OFFLOADED:
        message = f"{subject}, expect no gain: {nics} offloads UDP tunnels itself, so nothing would move."
        return Finding(Level.NOTE, "gain_none", message)
    if underlay.reason is Reason.NO_NIC_TSO:
        message = f"{subject}, expect no gain: {nics} does no TCP segmentation, so nothing would move."
        fix = f"ethtool -K {underlay.nics[0].name} tx on tso on  # if it can"
        return Finding(Level.NOTE, "gain_none", message, fix)
    if underlay.reason:
        return Finding(Level.NOTE, "gain_none", f"{subject}, expect no gain: {PROBLEMS[underlay.reason]}.")
    subject += " and IPv4 peers" * (not underlay.has_tso[6])
    which = "tunnels that have a UDP checksum" if underlay.offloads_tunnel[False] else "UDP tunnels"
    message = (
        f"{subject}, expect bulk TCP to cost far less CPU: {nics} offloads TCP segmentation, "
        f"but not {which}. Requests and UDP stay as they are."
    )
    return Finding(Level.NOTE, "gain_large", message, _RUN)
