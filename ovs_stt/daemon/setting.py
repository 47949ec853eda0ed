"""Reads a list of networks, from an option or from `other_config:stt-accelerate`."""

from __future__ import annotations

import re
from ipaddress import IPv4Network, IPv6Network, ip_interface
from typing import Final, TypeAlias

from ovs_stt.errors import SttError

SETTING: Final = "stt-accelerate"
MAX_NETWORKS: Final = 4096

Network: TypeAlias = IPv4Network | IPv6Network


def parse_networks(text: str) -> list[Network]:
    """Commas or spaces part the networks. An empty value has none."""
    networks = []
    for item in re.findall(r"[^\s,]+", text):
        try:
            interface = ip_interface(item)
        except ValueError:
            raise SttError(
                f"{item!r} is not an address or a network: list the underlay's networks, as in 192.0.2.0/24"
            ) from None
        # Guessing between the host and its network could let in more senders than were meant.
        if int(interface.ip) != int(interface.network.network_address):
            raise SttError(
                f"{item!r} has host bits set: write {interface.network} for the network, "
                f"or {interface.ip} for the one host"
            )
        if interface.version == 6 and interface.ip.ipv4_mapped:
            raise SttError(f"{item!r} is IPv4 in IPv6's form: write it as IPv4, as in 192.0.2.0/24")
        networks.append(interface.network)
    if len(networks) > MAX_NETWORKS:
        raise SttError(f"it lists more than {MAX_NETWORKS} networks: merge them into wider ones")
    return list(dict.fromkeys(networks))
