"""The flows that give a received frame its port and its addresses, on the userspace datapath.

There the switch unwraps any Geneve packet that is output to a port with an address, whoever sent it. So
backing ports match only packets with a secret IPv6 address, which the helper bridge writes into the engine's:

- A port with a fixed peer is shown with a secret `remote_ip`.
- A port with `remote_ip=flow` is shown with an `in_key` that Geneve cannot carry, and only sends. Beside it
  is a hidden *receiver*, whose `local_ip` is the secret.

A `local_ip` on the port itself would tie it to one address family and to the switch's unmarked routes. It
would have to be IPv4 for IPv4 peers, which is short enough to guess: the switch does not check that a
packet's IP version fits its EtherType, so a forger can choose the destination that is matched.

These flows then restore the fields that the user's flows expect. Without them nothing more gets in.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs import openflow as of
from ovs_stt.ovs.client import connect_to_switch
from ovs_stt.ovs.kept_flows import KeptFlows

# What flows see as the destination where the packet has no room for the real one beside the secret.
IPV4_DESTINATION: Final = IPv4Address("169.254.116.113")
IPV6_DESTINATION: Final = IPv6Address("fe80::7374:7401")
# At a receiver, an IPv4 peer's address is mapped to IPv6, and has the host's own from this bit up.
DESTINATION_BIT: Final = 64

_MAPPED_WITH_DESTINATION: Final = IPv6Address("::ffff:0:0"), IPv6Address("ffff:ffff:0:0:ffff:ffff::")
_HIGHEST_PRIORITY: Final = 0xFFFF
_LINE: Final = re.compile(r"^(?:  (\S.*):|    (.+) (\d+)/\d+: \(geneve\b.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Receiving:
    """Strings and numbers only, since the keeper gets it as JSON."""

    secret: str
    # By the port's name: the UDP port of its backing port, and its peer unless flows choose that.
    ports: Mapping[str, tuple[int, str | None]]
    # For the keeper to refresh, or the ports would stop sending: the arguments of `tnl/neigh/set`.
    neighbours: Sequence[Sequence[str]]


def receiver_name(udp_port: int) -> str:
    return f"sttrx{udp_port}_sys"


def _flows(secret: IPv6Address, arrives_at: int, ofport: int, peer: str | None) -> Iterator[of.FlowEntry]:
    match = of.in_port(arrives_at) + of.TUN_IPV6_DST.equals(secret.packed)
    onward = of.load(ofport, of.IN_PORT) + of.resubmit(0)
    as_ipv4 = of.load(0, of.TUN_IPV6_SRC) + of.load(0, of.TUN_IPV6_DST) + onward
    as_ipv6 = of.load(int(IPV6_DESTINATION), of.TUN_IPV6_DST) + onward
    if peer is None:
        from_ipv4 = of.TUN_IPV6_SRC.masked(*(each.packed for each in _MAPPED_WITH_DESTINATION))
        ends = of.push(of.TUN_IPV6_SRC, 32) + of.pop(of.TUN_SRC)
        ends += of.push(of.TUN_IPV6_SRC, 32, DESTINATION_BIT) + of.pop(of.TUN_DST)
        yield of.FlowEntry(_HIGHEST_PRIORITY, match + from_ipv4, ends + as_ipv4)
        yield of.FlowEntry(_HIGHEST_PRIORITY - 1, match, as_ipv6)
    elif (address := ip_address(peer)).version == 4:
        ends = of.load(int(address), of.TUN_SRC) + of.load(int(IPV4_DESTINATION), of.TUN_DST)
        yield of.FlowEntry(_HIGHEST_PRIORITY, match, ends + as_ipv4)
    else:
        yield of.FlowEntry(_HIGHEST_PRIORITY, match, of.load(int(address), of.TUN_IPV6_SRC) + as_ipv6)


class ReceiveFlows:
    """Call `keep` when the ports change, and whenever one of `descriptors` is readable."""

    def __init__(self, rundir: Path) -> None:
        self._rundir = rundir
        self._bridges: dict[str, KeptFlows] = {}
        # The bridges to which we have given flows. They may have lost their last port since.
        self._with_flows: set[str] = set()

    def descriptors(self) -> list[int]:
        return [bridge.fileno() for bridge in self._bridges.values()]

    def notice(self) -> None:
        for name in [name for name, bridge in self._bridges.items() if not bridge.notice()]:
            self._bridges.pop(name).close()

    def keep(self, receiving: Receiving, switch_pid: int = 0, keep_others: bool = False) -> dict[str, str]:
        """Returns the bridge of each port that has its flows. The others are not in the switch yet."""
        places = self._find_ports(switch_pid)
        # Connected before the ports' numbers are read, we hear of every later change to them.
        while new := {places[name][0] for name in receiving.ports if name in places} - self._bridges.keys():
            self._bridges.update((bridge, KeptFlows(self._rundir, bridge)) for bridge in new)
            places = self._find_ports(switch_pid)
        for bridge in self._with_flows - self._bridges.keys():
            with contextlib.suppress(FileNotFoundError, ConnectionError):
                self._bridges[bridge] = KeptFlows(self._rundir, bridge)
        flows: dict[str, set[of.FlowEntry]] = {bridge: set() for bridge in self._bridges}
        served = {}
        for name in receiving.ports.keys() & places.keys():
            (udp_port, peer), (bridge, ofport) = receiving.ports[name], places[name]
            if entrance := places.get(name if peer else receiver_name(udp_port)):
                flows[bridge].update(_flows(IPv6Address(receiving.secret), entrance[1], ofport, peer))
                served[name] = bridge
        for bridge, wanted in flows.items():
            # The switch may be removing the bridge. If not, `notice` leads to another try.
            with contextlib.suppress(ConnectionError):
                self._bridges[bridge].put(wanted, keep_others)
            if not wanted:
                self._bridges.pop(bridge).close()
        self._with_flows = set(self._bridges)
        return served

    def _find_ports(self, switch_pid: int) -> dict[str, tuple[str, int]]:
        """The bridge and the OpenFlow number of each Geneve port. OpenFlow itself shortens long names."""
        try:
            with connect_to_switch(self._rundir, switch_pid) as switch:
                listing = switch.call("dpif/show")
        except OSError:
            raise SttError("ovs-vswitchd did not answer `dpif/show`; see its log") from None
        places, bridge = {}, ""
        for heading, name, ofport in _LINE.findall(listing):
            bridge = heading or bridge
            if name:
                places[name] = bridge, int(ofport)
        return places

    def close(self) -> None:
        """The flows stay."""
        while self._bridges:
            self._bridges.popitem()[1].close()
