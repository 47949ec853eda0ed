"""Reads the settings of VXLAN and Geneve devices, and finds the NICs below a device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final, NamedTuple

from ovs_stt.linux import links
from ovs_stt.linux.links import Link
from ovs_stt.linux.netlink import Netlink, find_attributes


class _Numbers(NamedTuple):
    """Of a kind's attributes, from linux/if_link.h."""

    port: int
    external: int
    ipv6_ends: tuple[int, ...]
    remote_checksum: tuple[int, ...] = ()


_NUMBERS: Final = {"vxlan": _Numbers(15, 25, (16, 17), (21, 22)), "geneve": _Numbers(5, 6, (7,))}
KINDS: Final = frozenset(_NUMBERS)
_ON_ONE_PARENT: Final = {"vlan", "macvlan", "macvtap", "ipvlan"}


class UdpTunnel(NamedTuple):
    udp_port: int
    # Of the underlay. A device in external mode listens on both.
    ip_versions: tuple[int, ...]
    offloads_checksums_to_peer: bool


def udp_tunnel(netlink: Netlink, link: Link) -> UdpTunnel:
    numbers = _NUMBERS[link.kind or ""]
    found = find_attributes(links.kind_data(netlink, link.ifindex), range(64))

    def is_on(number: int) -> bool:
        """A flag has no value, and a switch one byte."""
        return found.get(number, b"\0") != b"\0"

    version = 6 if found.keys() & set(numbers.ipv6_ends) else 4
    return UdpTunnel(
        udp_port=int.from_bytes(found[numbers.port]),
        ip_versions=(4, 6) if is_on(numbers.external) else (version,),
        offloads_checksums_to_peer=any(map(is_on, numbers.remote_checksum)),
    )


def nics_below(link: Link, host: Mapping[int, Link]) -> list[Link]:
    """The devices by which its packets leave the host: itself, unless it is a bridge, a bond or the like."""
    if link.kind in _ON_ONE_PARENT and link.peer_namespace is None and (parent := host.get(link.peer or 0)):
        return nics_below(parent, host)
    if link.kind == "openvswitch":
        # The ports of all its bridges have one master.
        masters = {each.ifindex for each in host.values() if each.kind == "openvswitch"}
    else:
        masters = {link.ifindex}
    ports = [each for each in host.values() if each.master in masters and each.kind not in KINDS]
    nics = [nic for port in ports if port.kind != "openvswitch" for nic in nics_below(port, host)]
    # A bridge has tenants' ports too. Unlike those, hardware has no kind.
    return [nic for nic in nics if nic.kind is None] or nics or [link]
