"""The helper bridge's flows: Geneve packets out to the engine, and in to the switch's tunnel code."""

from __future__ import annotations

from collections.abc import Iterator
from ipaddress import IPv6Address, IPv6Network
from socket import IPPROTO_ICMPV6, IPPROTO_UDP
from typing import Final

from ovs_stt.ovs import openflow as of
from ovs_stt.relay.receive_flows import DESTINATION_BIT
from ovs_stt.vport.userspace.devices import HELPER_OFPORT

_ARP: Final = 0x0806
_MAPPED_IPV4: Final = IPv6Network("::ffff:0:0/96")
_FROM_SWITCH, _FROM_ENGINE = of.in_port(of.LOCAL), of.in_port(HELPER_OFPORT)
# The switch unwraps a packet that is output to a port with an address, if it is aimed at such an address.
_UNWRAP: Final = of.output(of.LOCAL)

SENDING: Final = frozenset(
    {
        # The switch asks for its gateway only when it has lost the entry, which we then restore.
        of.FlowEntry(1, _FROM_SWITCH + of.ethertype(_ARP), of.output(of.CONTROLLER)),
        of.FlowEntry(1, _FROM_SWITCH + of.ip(6, IPPROTO_ICMPV6), of.output(of.CONTROLLER)),
        of.FlowEntry(1, _FROM_SWITCH + of.ip(4, IPPROTO_UDP), of.output(HELPER_OFPORT)),
        of.FlowEntry(1, _FROM_SWITCH + of.ip(6, IPPROTO_UDP), of.output(HELPER_OFPORT)),
    }
)


def secret_peer(secret: IPv6Address) -> IPv6Address:
    """The `remote_ip` of a backing port with a fixed peer. The switch sends nothing to its own address."""
    return IPv6Address(int(secret) ^ 1)


def receiving(secret: IPv6Address, udp_port: int, has_peer: bool, upgrading: bool) -> Iterator[of.FlowEntry]:
    """Writes the secret into one port's packets, as relay/receive_flows.py describes."""
    match = _FROM_ENGINE + of.ip(6, IPPROTO_UDP) + of.udp_destination(udp_port)
    actions = of.load(int(secret), of.IPV6_DST)
    if has_peer:
        # While `remote_ip` changes from the real peer to the secret one, either copy may be the one to match.
        actions += _UNWRAP * upgrading + of.load(int(secret_peer(secret)), of.IPV6_SRC)
    else:
        save_destination = of.move(of.IPV6_DST, of.IPV6_SRC, 32, to_bit=DESTINATION_BIT)
        yield of.FlowEntry(4, match + of.IPV6_SRC.within(_MAPPED_IPV4), save_destination + actions + _UNWRAP)
    yield of.FlowEntry(3, match, actions + _UNWRAP)
