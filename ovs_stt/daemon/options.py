"""The daemon's options, which `ovs-stt run` and `ovs-stt install` both take."""

from __future__ import annotations

import argparse
import ipaddress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ovs_stt.linux.sockets import is_device_name


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        type=_networks,
        action="extend",
        default=[],
        metavar="CIDR,...",
        help="drop STT from every other sender (default: allow all)",
    )
    parser.add_argument(
        "--underlay",
        type=_devices,
        action="extend",
        default=[],
        metavar="DEV,...",
        help="accept STT only on these devices (default: on any with a route back to the sender)",
    )
    parser.add_argument(
        "--metrics",
        type=_listen_address,
        metavar="[ADDR:]PORT",
        help="serve Prometheus metrics, on 127.0.0.1 unless ADDR is given",
    )


def _networks(text: str) -> list[IPv4Network | IPv6Network]:
    networks = []
    for item in text.split(","):
        try:
            interface = ipaddress.ip_interface(item.strip())
        except ValueError:
            raise argparse.ArgumentTypeError(
                f"{item!r} is not an address or a network such as 192.0.2.0/24"
            ) from None
        # Guessing between the host and its network could let in more senders than were meant.
        if int(interface.ip) != int(interface.network.network_address):
            raise argparse.ArgumentTypeError(
                f"{item!r} has host bits set: write {interface.network} for the network, "
                f"or {interface.ip} for the one host"
            )
        networks.append(interface.network)
    return networks


def _devices(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(map(is_device_name, names)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of device names such as eth0,eth1")
    return names


def _listen_address(text: str) -> tuple[IPv4Address | IPv6Address, int]:
    host, _, port = text.rpartition(":")
    try:
        if host.startswith("[") and host.endswith("]"):
            address: IPv4Address | IPv6Address = IPv6Address(host[1:-1])
        else:
            address = IPv4Address("127.0.0.1" if host in ("", "localhost") else host)
        if port.isdecimal() and 0 < int(port) < 65536:
            return address, int(port)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not like 9471, 192.0.2.1:9471 or [2001:db8::1]:9471")
