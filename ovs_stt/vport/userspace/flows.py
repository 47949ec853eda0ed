"""The flows that backing ports need on the userspace datapath."""

from __future__ import annotations

from collections.abc import Set
from socket import IPPROTO_ICMPV6, IPPROTO_UDP
from typing import Final

from ovs_stt.engine.spec import Address
from ovs_stt.ovs import openflow as of
from ovs_stt.vport.userspace.devices import BRIDGE_IPV4, BRIDGE_IPV6, HELPER_OFPORT, HostAddress, is_automatic

_ARP: Final = 0x0806
_HIGHEST: Final = 0xFFFF


def helper_flows(addresses: Set[HostAddress]) -> frozenset[of.FlowEntry]:
    """Geneve packets out to the engine, and in to the switch's tunnel code.

    The switch unwraps a packet that is output to a port with an address, if it is aimed at the MAC and an
    address of any one device. Borrowing the MAC of the device that has the packet's real destination
    lets flows see that destination as tun_dst. Without such a device, it becomes the bridge's own.
    """
    from_switch, from_engine = of.in_port(of.LOCAL), of.in_port(HELPER_OFPORT)
    unwrap = of.output(of.LOCAL)
    flows = {
        # The switch asks for its gateway only when it has lost the entry, which we then restore.
        of.FlowEntry(1, from_switch + of.ethertype(_ARP), of.output(of.CONTROLLER)),
        of.FlowEntry(1, from_switch + of.ip(6, IPPROTO_ICMPV6), of.output(of.CONTROLLER)),
    }
    for own in (BRIDGE_IPV4, BRIDGE_IPV6):
        udp = of.ip(own.version, IPPROTO_UDP)
        flows.add(of.FlowEntry(1, from_switch + udp, of.output(HELPER_OFPORT)))
        flows.add(of.FlowEntry(1, from_engine + udp, of.set_field(of.destination(own)) + unwrap))
    for address, mac in {host.address: host.mac for host in addresses if host.mac}.items():
        match = from_engine + of.ip(address.version, IPPROTO_UDP) + of.destination(address)
        flows.add(of.FlowEntry(2, match, of.set_field(of.ethernet_destination(mac)) + unwrap))
    return frozenset(flows)


def guard_flows(
    interfaces: Set[str], addresses: Set[HostAddress], udp_ports: Set[int], unmarked_ports: Set[int]
) -> frozenset[of.FlowEntry]:
    """The block on the backing ports' UDP ports, for a bridge on which the host has an address.

    Such a bridge would unwrap a tenant's or a stranger's Geneve packet for any address of the host, ahead
    of nftables. It is also where an unmarked port's packet would go if a route of the user's beat ours.
    """
    if not any(host.device in interfaces for host in addresses):
        return frozenset()
    reachable: set[Address] = {*(host.address for host in addresses), BRIDGE_IPV4, BRIDGE_IPV6}
    own = {host.address for host in addresses if not is_automatic(host.address)}
    ends = ((of.destination, reachable, udp_ports), (of.source, own, unmarked_ports))
    return frozenset(
        of.FlowEntry(_HIGHEST, of.ip(address.version, IPPROTO_UDP) + end(address) + of.udp_destination(port))
        for end, guarded, ports in ends
        for address in guarded
        for port in ports
    )
