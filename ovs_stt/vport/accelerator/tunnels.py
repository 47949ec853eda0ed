"""Turns the switch's Geneve and VXLAN ports into what the engine needs to know of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from ipaddress import ip_address, ip_network
from typing import Final

from ovs_stt.engine.accelerator.spec import AcceleratorSpec, KnownPeer, Network, Overlay
from ovs_stt.engine.accelerator.verdicts import EVERYONE
from ovs_stt.engine.spec import Address
from ovs_stt.protocol import OverlayKind
from ovs_stt.relay.options import atoi
from ovs_stt.relay.plan import NativeTunnel

# By port type: the kind, the default UDP port, and how the switch names the device.
TYPES: Final = {
    "geneve": (OverlayKind.GENEVE, 6081, "genev_sys_{}"),
    "vxlan": (OverlayKind.VXLAN, 4789, "vxlan_sys_{}"),
}
# With any of these, ovs-monitor-ipsec encrypts the port's traffic.
_IPSEC_OPTIONS: Final = ("psk", "remote_cert", "remote_name")


def _address(options: Mapping[str, str], name: str) -> Address | None:
    """None for "flow", and for what the switch cannot read either."""
    try:
        return ip_address(options.get(name, ""))
    except ValueError:
        return None


def build_spec(networks: Iterable[Network], tunnels: Iterable[NativeTunnel]) -> AcceleratorSpec:
    devices, peers = {}, set()
    encrypted: set[Network] = set()
    for tunnel in tunnels:
        if tunnel.type not in TYPES or tunnel.userspace:
            continue
        options, (kind, default_port, device) = tunnel.options, TYPES[tunnel.type]
        overlay = Overlay(kind, atoi(options.get("dst_port", ""))[0] & 0xFFFF or default_port)
        devices[overlay] = device.format(overlay.udp_port)
        remote, local = _address(options, "remote_ip"), _address(options, "local_ip")
        if any(option in options for option in _IPSEC_OPTIONS):
            encrypted.update([ip_network(remote)] if remote else EVERYONE)
        if remote and (not local or local.version == remote.version):
            mark = atoi(options.get("egress_pkt_mark", ""))[0] & 0xFFFFFFFF
            peers.add(KnownPeer(overlay, remote, local, mark))
    return AcceleratorSpec(frozenset(networks), devices, frozenset(peers), frozenset(encrypted))
