"""What a port is, as the engine is told it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Final, TypeAlias

from ovs_stt import protocol

Address: TypeAlias = protocol.Address

DEFAULT_DST_PORT: Final = protocol.DEFAULT_PORT
MAX_PORTS: Final = 4096
# What Open vSwitch gives its tunnel devices.
SWITCH_TUNNEL_MTU: Final = 65000
# Room for a jumbo frame and the Geneve headers; the switch sizes its receive buffers by it.
GENEVE_BACKING_MTU: Final = 16384
# Keys from this one up are wide. As a Geneve ID, it may say that the key is in the option.
WIDE_KEY_ID: Final = 0xFFFFFF
# A Geneve option: class, type, length.
WIDE_KEY_OPTION: Final = (0xFFFF, 0xD3, 8)


class Flow(enum.Enum):
    """Taken from each packet's metadata on sending; matches anything on receipt."""

    FLOW = "flow"


class Inherit(enum.Enum):
    """Copied from the inner IP header."""

    INHERIT = "inherit"


FLOW: Final = Flow.FLOW
INHERIT: Final = Inherit.INHERIT


@dataclass(frozen=True)
class Device:
    """An Ethernet device that the engine makes and removes. It carries no tunnel metadata."""

    name: str
    # False where the reader cannot take GSO frames or unfinished checksums.
    offloads: bool = True
    # True where a switch is the only reader: the host's stack neither hears nor speaks on it.
    switch_only: bool = False
    # True where full frames may have two VLAN tags. A switch counts one or both against the MTU.
    two_tags: bool = False


@dataclass(frozen=True)
class MetadataBacking:
    """A kernel tunnel device in metadata mode, whose traffic the engine takes over.

    Someone else makes the device, and it may come and go, unless `create` is set.
    """

    name: str
    create: bool = False
    # For a Geneve device of Open vSwitch, which rejects tunnel options that eBPF has set. A frame with
    # a wide key then loops through the switch's helper bridge: see key_path.py.
    loop_wide_keys: bool = False
    # Other ports may have the device too, each with a fixed peer of its own.
    shared: bool = False


@dataclass(frozen=True)
class GeneveBacking:
    """A device on which a userspace switch sends and expects Geneve packets.

    Someone else makes the device, and it may come and go. Ports share it, told apart by `udp_port`.
    """

    name: str
    udp_port: int
    switch_mac: str
    # The switch's own addresses. As the source of a Geneve packet they mean "none chosen".
    switch_ipv4: IPv4Address
    switch_ipv6: IPv6Address
    # Whether frames from IPv4 peers go to the switch in IPv6 packets too, with mapped addresses.
    ipv6_only: bool = False


Attachment = Device | MetadataBacking | GeneveBacking


def is_shared(attachment: Attachment) -> bool:
    return isinstance(attachment, MetadataBacking) and attachment.shared


@dataclass(frozen=True)
class PortSpec:
    """One tunnel port. A `Device` attachment allows no `FLOW` value."""

    name: str
    # Who asked for the port: "link" or "ovs". One owner cannot replace another's port.
    owner: str
    attachment: Attachment
    remote: Address | Flow
    local: Address | Flow | None = None
    in_key: int | Flow = 0
    out_key: int | Flow = 0
    dst_port: int = DEFAULT_DST_PORT
    tos: int | Inherit = 0
    ttl: int | Inherit = 64
    dont_fragment: bool = True
    mark: int | None = None
    local_bypass: bool = False
    # Loses to an otherwise equal port, instead of clashing with it.
    ptap: bool = False
