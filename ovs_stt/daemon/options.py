"""The daemon's options, which `ovs-stt run` and `ovs-stt install` both take."""

from __future__ import annotations

import argparse
from ipaddress import IPv4Address, IPv6Address

from ovs_stt.daemon.setting import Network, parse_networks
from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import is_device_name


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accelerate",
        type=_networks,
        action="extend",
        default=[],
        metavar="CIDR,...",
        help="carry the host's VXLAN and Geneve tunnels as STT to peers in these networks",
    )
    parser.add_argument(
        "--no-relay",
        action="store_true",
        help="only accelerate: serve no STT ports, and leave Open vSwitch alone",
    )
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
        help="send and accept STT only on these devices (default: any that has a route to the peer)",
    )
    parser.add_argument(
        "--metrics",
        type=_listen_address,
        metavar="[ADDR:]PORT",
        help="serve Prometheus metrics, on 127.0.0.1 unless ADDR is given",
    )


def _networks(text: str) -> list[Network]:
    try:
        if networks := parse_networks(text):
            return networks
    except SttError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    raise argparse.ArgumentTypeError(f"{text!r} is not an address or a network such as 192.0.2.0/24")


def _devices(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(map(is_device_name, names)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of device names such as eth0,eth1")
    return names


def _listen_address(text: str) -> tuple[IPv4Address | IPv6Address, int]:
    host, _, port = text.rpartition(":")
    try:
        if host.startswith("[") and host.endswith("]"):
            # Also IPv4, so that one manifest serves nodes of either version.
            address = IPv6Address(host[1:-1]) if ":" in host else IPv4Address(host[1:-1])
        else:
            address = IPv4Address("127.0.0.1" if host in ("", "localhost") else host)
        if port.isdecimal() and 0 < int(port) < 65536:
            return address, int(port)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not like 9471, 192.0.2.1:9471 or [2001:db8::1]:9471")
