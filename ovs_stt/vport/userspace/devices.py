"""The helper bridge's network devices, and its addresses."""

from __future__ import annotations

import contextlib
import secrets
import socket
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, IPv6Network
from pathlib import Path
from typing import Final

from ovs_stt.engine.spec import GENEVE_BACKING_MTU, GeneveBacking
from ovs_stt.errors import SttError
from ovs_stt.linux import addresses, links, routes
from ovs_stt.linux.netlink import Group, Netlink, Notifications
from ovs_stt.linux.offloads import Offloads, set_offloads

HELPER_BRIDGE: Final = "sttbr_sys"
HELPER_MAC: Final = "02:73:74:74:00:01"
# The two ends of a veth pair. The first is the helper bridge's one port.
HELPER_PORT: Final = "sttsw_sys"
ENGINE_END: Final = "sttgw_sys"
HELPER_OFPORT: Final = 1
# The bridge's addresses, and the imaginary gateway through which our routes lead.
BRIDGE_IPV4: Final = IPv4Address("169.254.116.113")
GATEWAY_IPV4: Final = IPv4Address("169.254.116.114")
BRIDGE_IPV6: Final = IPv6Address("fe80::7374:7401")
GATEWAY_IPV6: Final = IPv6Address("fe80::7374:7402")
# No device has this address, so the host's stack ignores what the engine is not there to take.
GATEWAY_MAC: Final = "02:73:74:74:00:02"

_LINK_LOCAL: Final = IPv6Network("fe80::/10")
_IPV6_SETTINGS: Final = Path("/proc/sys/net/ipv6/conf")
# Version 0.1.0 wrote this to `disable_ipv6` of the switch's ports.
_DISABLED_BY_US: Final = "7471"


def host_events() -> Notifications:
    """Tells when the host's devices, addresses or IPv6 routes have changed."""
    groups = Group.LINK, Group.IPV4_IFADDR, Group.IPV6_IFADDR, Group.IPV6_ROUTE
    # A lost notification says as much as any other, so the queue can be short.
    return Notifications(socket.NETLINK_ROUTE, groups, queue_bytes=1 << 16)


def backing(udp_port: int, ipv6_only: bool) -> GeneveBacking:
    return GeneveBacking(ENGINE_END, udp_port, HELPER_MAC, BRIDGE_IPV4, BRIDGE_IPV6, ipv6_only)


def exists(name: str) -> bool:
    return links.index_of(name) is not None


def any_exists() -> bool:
    return exists(ENGINE_END) or exists(HELPER_BRIDGE)


@contextlib.contextmanager
def _netlink(purpose: str) -> Iterator[Netlink]:
    try:
        with contextlib.closing(Netlink()) as netlink:
            yield netlink
    except OSError as error:
        raise SttError(f"cannot {purpose}: {error}") from None


def create_link() -> None:
    if exists(ENGINE_END) and exists(HELPER_PORT):
        return
    if not _IPV6_SETTINGS.exists():
        raise SttError(
            "on the userspace datapath, it needs IPv6 inside the host; boot without ipv6.disable=1, "
            "or use a fixed port with a short name"
        )
    with _netlink(f"make the veth pair {ENGINE_END} and {HELPER_PORT}; are both names free?") as netlink:
        links.add_veth(netlink, ENGINE_END, HELPER_PORT, GENEVE_BACKING_MTU)
        links.set_mtu(netlink, socket.if_nametoindex(ENGINE_END), GENEVE_BACKING_MTU)
        for name in (ENGINE_END, HELPER_PORT):
            links.disable_ipv6(name)
            links.set_up(netlink, socket.if_nametoindex(name))
        # With userspace TSO, the switch would leave the outer checksum and the segmenting to this device.
        set_offloads(netlink, HELPER_PORT, Offloads.NONE)


def _bridge_addresses() -> set[addresses.Interface]:
    with _netlink(f"list the addresses of {HELPER_BRIDGE}") as netlink:
        return addresses.of_device(netlink, index) if (index := links.index_of(HELPER_BRIDGE)) else set()


def find_secret() -> IPv6Address:
    """The bridge's address that only the switch and the daemon know. A new one unless the bridge has it."""
    for address in _bridge_addresses():
        if isinstance(address, IPv6Interface) and address.network.prefixlen == address.max_prefixlen:
            return address.ip
    return _LINK_LOCAL[secrets.randbelow(_LINK_LOCAL.num_addresses)]


def _needed_addresses(secret: IPv6Address) -> list[addresses.Interface]:
    return [IPv6Interface(secret), IPv6Interface((BRIDGE_IPV6, 126)), IPv4Interface((BRIDGE_IPV4, 30))]


def has_addresses(secret: IPv6Address) -> bool:
    return _bridge_addresses().issuperset(_needed_addresses(secret))


def address_bridge(secret: IPv6Address) -> None:
    """The device stays down, so the host gets no route through it."""
    if has_addresses(secret):
        return
    with _netlink(f"give {HELPER_BRIDGE} its addresses") as netlink:
        index = socket.if_nametoindex(HELPER_BRIDGE)
        # The host may have IPv6 off by default.
        if (setting := _IPV6_SETTINGS / HELPER_BRIDGE / "disable_ipv6").read_text().strip() != "0":
            setting.write_text("0")
        # The IPv6 ones stay tentative, which is enough. With `nodad`, the switch would not hear of them.
        for address in _needed_addresses(secret):
            addresses.add_without_route(netlink, index, address)


def restore_ipv6() -> None:
    """On the devices from which version 0.1.0 took it."""
    for setting in _IPV6_SETTINGS.glob("*/disable_ipv6"):
        with contextlib.suppress(FileNotFoundError):
            if setting.read_text().strip() == _DISABLED_BY_US:
                setting.write_text("0")


def delete(name: str) -> None:
    with _netlink(f"remove {name}") as netlink:
        links.remove(netlink, [socket.if_nametoindex(name)])


def remove() -> list[str]:
    """The bridge's own device outlives a switch that was killed."""
    names = [name for name in (ENGINE_END, HELPER_BRIDGE) if exists(name)]
    for name in names:
        delete(name)
    return names


def host_ipv6_prefixes() -> frozenset[IPv6Network]:
    with _netlink("list the host's IPv6 routes") as netlink:
        prefixes = routes.ipv6_prefixes(netlink)
    return frozenset(prefix for prefix in prefixes if not (prefix.is_link_local or prefix.is_multicast))
