"""Lets a port send only from its own addresses, and counts the frames that break the rule.

A frame passes CHECK_MAC, CHECK_NEIGHBOUR (the MAC address inside ARP and neighbour discovery),
CHECK_IP and CHECK_TARGET (the address that a neighbour advertisement claims), all before the switch
learns from it. Each check has a table, so the flows are the sum of a port's addresses, not their product.
"""

from __future__ import annotations

from collections.abc import Iterator
from ipaddress import ip_network
from typing import Final, NamedTuple

from ..config.model import Prefix
from ..openflow import fields, messages
from ..openflow.actions import apply, goto, resubmit, set_field
from ..openflow.fields import ARP_SHA, ARP_SPA, ETH_SRC, ETH_TYPE, IN_PORT, IP_PROTO, IP_SRC, ND_TARGET, Field
from ..openflow.messages import Flow
from .conversation import Conversation
from .layout import INSTALLED_COOKIE, NETWORK, OWNER_MASK, VIOLATION, Table, flow_cookie
from .plan import LocalNetwork, Plan, Sources, TenantPort
from .problems import Kind, Problem

# For how many seconds after its last violation a port is reported.
REPORT_TIME: Final = 60.0
RULES: Final = ("mac", "ip")

_ARP: Final = ETH_TYPE.equals(0x0806)
_IP: Final = {4: ETH_TYPE.equals(0x0800), 6: ETH_TYPE.equals(0x86DD)}
_VLAN_ETHERTYPES: Final = (0x8100, 0x88A8)
_IGMP, _UDP, _ICMP6 = 2, 17, 58


def _icmp6(kind: int) -> bytes:
    return _IP[6] + IP_PROTO.equals(_ICMP6) + fields.ICMPV6_TYPE.equals(kind)


# Without the code, the switch leaves a message's addresses out of the flow that it caches in the
# kernel, and the verdict on one message then holds for the next.
_SOLICITATION: Final = _icmp6(135) + fields.ICMPV6_CODE.equals(0)
_ADVERTISEMENT: Final = _icmp6(136) + fields.ICMPV6_CODE.equals(0)
# The switch does not look into fragments. Neighbour discovery counts only with this hop limit, and
# may not be fragmented (RFC 6980).
_FRAGMENTED_DISCOVERY: Final = (
    _IP[6] + IP_PROTO.equals(_ICMP6) + fields.IP_TTL.equals(255) + fields.IP_FRAG.masked(1, 1)
)
# What a host sends before it has an address: an ARP probe, DHCP, IGMP, and for IPv6 the reports of
# MLD, a router solicitation and duplicate address detection.
_FROM_NO_ADDRESS: Final = (
    _ARP + ARP_SPA.equals(0),
    _IP[4]
    + IP_SRC[4].equals(0)
    + IP_PROTO.equals(_UDP)
    + fields.UDP_SRC.equals(68)
    + fields.UDP_DST.equals(67),
    _IP[4] + IP_SRC[4].equals(0) + IP_PROTO.equals(_IGMP),
    *(_icmp6(kind) + IP_SRC[6].equals(0) for kind in (131, 143, 133, 135)),
)
_LINK_LOCAL: Final = (ip_network("169.254.0.0/16"), ip_network("fe80::/10"))
# Link-local too, but guests trust whoever answers there with their credentials.
_METADATA_SERVICE: Final = (ip_network("169.254.169.254/32"), ip_network("fe80::a9fe:a9fe/128"))

_PASS: Final = apply(resubmit(Table.FIND_SOURCE))
_BROKE: Final = {
    rule: apply(set_field(VIOLATION, index)) + goto(Table.VIOLATIONS) for index, rule in enumerate(RULES)
}


def _secured(plan: Plan) -> Iterator[tuple[LocalNetwork, TenantPort, Sources]]:
    return (
        (network, port, port.sources) for network in plan.networks for port in network.ports if port.sources
    )


def build_flows(plan: Plan) -> Iterator[Flow]:
    secured = list(_secured(plan))
    if secured:
        yield from _shared_flows()
    for network, port, sources in secured:
        yield from _port_flows(NETWORK.equals(network.key) + IN_PORT.equals(port.number), sources)
        yield from (_counter(network, port, rule) for rule in RULES)


def _shared_flows() -> Iterator[Flow]:
    yield Flow(Table.CHECK_MAC, 0, b"", _BROKE["mac"])

    onward = goto(Table.CHECK_IP)
    yield Flow(Table.CHECK_NEIGHBOUR, 0, b"", onward)
    # Discovery with any code is refused here, unless a flow of higher priority allows it.
    # The switch reads one tag, and cannot check what is behind a second.
    for match in (_ARP, _icmp6(135), _icmp6(136), *map(ETH_TYPE.equals, _VLAN_ETHERTYPES)):
        yield Flow(Table.CHECK_NEIGHBOUR, 1, match, _BROKE["mac"])
    for kind, option in ((_SOLICITATION, fields.ND_SLL), (_ADVERTISEMENT, fields.ND_TLL)):
        yield Flow(Table.CHECK_NEIGHBOUR, 2, kind + option.equals(0), onward)
        # The switch shows a message that it cannot read, such as one with two options, as all zeros.
        yield Flow(Table.CHECK_NEIGHBOUR, 4, kind + ND_TARGET.equals(0), _BROKE["mac"])
    yield Flow(Table.CHECK_NEIGHBOUR, 5, _FRAGMENTED_DISCOVERY, _BROKE["mac"])

    yield Flow(Table.CHECK_IP, 0, b"", _PASS)
    for match in (_ARP, *_IP.values()):
        yield Flow(Table.CHECK_IP, 1, match, _BROKE["ip"])
    for match in _FROM_NO_ADDRESS:
        yield Flow(Table.CHECK_IP, 2, match, _PASS)
    for prefix in _LINK_LOCAL:
        yield from _allow(2, b"", prefix)
    for prefix in _METADATA_SERVICE:
        yield from (flow._replace(instructions=_BROKE["ip"]) for flow in _allow(3, b"", prefix))

    yield Flow(Table.CHECK_TARGET, 0, b"", _PASS)
    yield Flow(Table.CHECK_TARGET, 1, _ADVERTISEMENT, _BROKE["ip"])


def _port_flows(from_port: bytes, sources: Sources) -> Iterator[Flow]:
    for mac in sources.macs:
        yield Flow(Table.CHECK_MAC, 1, from_port + ETH_SRC.equals(mac), goto(Table.CHECK_NEIGHBOUR))
        for kind, field in ((_ARP, ARP_SHA), (_SOLICITATION, fields.ND_SLL), (_ADVERTISEMENT, fields.ND_TLL)):
            yield Flow(Table.CHECK_NEIGHBOUR, 3, from_port + kind + field.equals(mac), goto(Table.CHECK_IP))
    if sources.ips is None:
        yield Flow(Table.CHECK_IP, 4, from_port, _PASS)
    for prefix in sources.ips or ():
        yield from _allow(4, from_port, prefix)


def _allow(priority: int, match: bytes, prefix: Prefix) -> Iterator[Flow]:
    def within(field: Field) -> bytes:
        return field.masked(int(prefix.network_address), int(prefix.netmask))

    from_prefix = match + _IP[prefix.version] + within(IP_SRC[prefix.version])
    yield Flow(Table.CHECK_IP, priority, from_prefix, goto(Table.CHECK_TARGET))
    if prefix.version == 4:
        yield Flow(Table.CHECK_IP, priority, match + _ARP + within(ARP_SPA), _PASS)
    else:
        yield Flow(Table.CHECK_TARGET, priority, match + _ADVERTISEMENT + within(ND_TARGET), _PASS)


def _counter(network: LocalNetwork, port: TenantPort, rule: str) -> Flow:
    match = NETWORK.equals(network.key) + IN_PORT.equals(port.number) + VIOLATION.equals(RULES.index(rule))
    return Flow(Table.VIOLATIONS, 1, match)


class Offence(NamedTuple):
    network: str
    port: str
    rule: str


class Violations:
    """The counters of one switch. They are the switch's own, and so outlast the controller."""

    def __init__(self) -> None:
        self.counts: dict[Offence, int] = {}
        self._by_cookie: dict[int, Offence] = {}
        self._last_seen: dict[Offence, float] = {}
        self._total: int | None = None

    @property
    def is_needed(self) -> bool:
        return bool(self._by_cookie)

    def follow(self, plan: Plan) -> None:
        self._by_cookie = {
            flow_cookie(_counter(network, port, rule)): Offence(network.name, port.name, rule)
            for network, port, _ in _secured(plan)
            for rule in RULES
        }
        self._total = None

    def check(self, now: float, is_news: bool) -> Conversation[None]:
        """Without `is_news`, a count may be from any time before this connection."""
        self._last_seen = {each: then for each, then in self._last_seen.items() if now - then < REPORT_TIME}
        total, _ = messages.parse_counts(
            (yield [messages.count_flows(INSTALLED_COOKIE, OWNER_MASK, Table.VIOLATIONS)])
        )
        if total == self._total:
            return
        replies = yield [messages.list_flows(INSTALLED_COOKIE, OWNER_MASK, Table.VIOLATIONS)]
        earlier, self._total = self.counts, total
        self.counts = {
            self._by_cookie[flow.cookie]: flow.packets
            for flow in messages.parse_flows(replies)
            if flow.cookie in self._by_cookie
        }
        if is_news:
            self._last_seen |= {
                each: now for each, count in self.counts.items() if count > earlier.get(each, 0)
            }

    def problems(self) -> list[Problem]:
        return [
            Problem(
                Kind.VIOLATION,
                f"port {each.port} has sent frames from {'a MAC' if each.rule == 'mac' else 'an IP'} address "
                f"that is not its own, which the port security of network {each.network} dropped",
                each.port,
            )
            for each in self._last_seen
            if self._by_cookie and each in self.counts
        ]
