"""The tables, registers and cookies of the pipeline.

Flows outlive the controller, and the next version reads what this one left: a change to the
meaning of a learned flow needs a new `_LEARNED_FORMAT`, which makes the switches learn afresh.
"""

from __future__ import annotations

from enum import IntEnum
from hashlib import blake2b
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from ..config import Address
from ..openflow import fields
from ..openflow.messages import Flow


class Table(IntEnum):
    """All but the first are far from the low numbers that other apps use."""

    CLASSIFY = 0
    FIND_SOURCE = 200
    CHECK_SOURCE = 201
    CHECK_ROOM = 202
    REFRESH = 203
    RELEARN = 204
    FIND_DESTINATION = 205
    DELIVER = 206
    FLOOD_PORTS = 207
    FLOOD_PEERS = 208
    # The switch fills these two itself.
    WHERE = 209
    HEARD = 210
    # port_security.py
    CHECK_MAC = 211
    CHECK_NEIGHBOUR = 212
    CHECK_IP = 213
    CHECK_TARGET = 214
    VIOLATIONS = 215
    # probes.py
    SEND_PROBES = 216
    ANSWERS = 217
    # records.py and agreement.py
    RECORDS = 218
    CONTROLLERS = 219


# Priorities in table 0, which other apps share.
ADMIT_PRIORITY: Final = 40_000
REFUSE_PRIORITY: Final = 39_999
UNLISTED_PRIORITY: Final = 1

NETWORK: Final = fields.METADATA  # the network's key
ARRIVAL: Final = fields.xxreg(0)  # the location that the frame came from
LEARNED: Final = fields.xxreg(1)  # the location of MAC, or 0
MAC: Final = fields.xreg(4)  # the address being looked up
MAC_HALVES: Final = (fields.reg(8), fields.reg(9))  # how a switch reports MAC in OpenFlow 1.3
IS_HEARD: Final = fields.reg(10)  # whether MAC has sent a frame within its network's mac_age
HAS_MOVED: Final = fields.reg(11)
HAD_ROOM: Final = fields.reg(12)  # whether a new source could be learned
VIOLATION: Final = fields.reg(13)  # which rule of port security the frame broke

RELEARN_GROUP: Final = 0x53545400

# The top 16 bits of a cookie say whose flow it is.
OWNER_MASK: Final = 0xFFFF << 48
# With INSTALLED_COOKIE, this matches all four.
ALL_OWNERS_MASK: Final = 0xFFFC << 48
INSTALLED_COOKIE: Final = 0x5354 << 48
LEARNED_COOKIE: Final = 0x5355 << 48
NOTICE_COOKIE: Final = 0x5356 << 48
ANSWER_COOKIE: Final = 0x5357 << 48
_LEARNED_FORMAT: Final = 1

_IPV4_MAPPED: Final = 0xFFFF << 32


def flow_cookie(flow: Flow) -> int:
    """A digest of the flow, so that comparing cookies is comparing flows."""
    head = b"%d %d %d " % (flow.table, flow.priority, len(flow.match))
    return INSTALLED_COOKIE | digest(head + flow.match + flow.instructions)


def learned_cookie(key: int, mac_age: int, port: int = 0) -> int:
    """The switch counts learned flows by cookie: one for each port of a network, and one for the rest.

    It holds the age, because a switch never changes the timeout of a flow that it relearns.
    """
    return LEARNED_COOKIE | digest(b"%d %d %d %d" % (_LEARNED_FORMAT, key, mac_age, port))


def digest(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=6).digest())


def peer_location(address: Address) -> int:
    """A location is a port number, or a peer's address in IPv6 form. Neither depends on our state."""
    return int(address) | (_IPV4_MAPPED if address.version == 4 else 0)


def parse_location(location: int) -> int | Address:
    if location < 2**32:
        return location
    return IPv4Address(location ^ _IPV4_MAPPED) if location >> 32 == 0xFFFF else IPv6Address(location)
