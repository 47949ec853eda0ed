"""A tenant behind a TAP device, as a virtual machine is. A process copies its frames, as QEMU would."""

from __future__ import annotations

import fcntl
import multiprocessing
import os
import select
import struct
from contextlib import ExitStack

from ovs_stt.lab import Host, Namespace
from ovs_stt.lab.host import Tenant

# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TAP_WITH_VIRTIO_HEADER = 0x0002 | 0x1000 | 0x4000
_CHECKSUMS_AND_TSO = 0x01 | 0x02 | 0x04
_LONGEST_FRAME = 1 << 17


def add_tenant_on_tap(host: Host, port: str, address: str, mtu: int, stack: ExitStack) -> None:
    """Adds it to br0. `stack` ends the copying, which must come before the tenant's removal."""
    tenant = Tenant(host, port, (address,), "br0")
    host.tenants.append(tenant)
    taps = (_open_tap(host, port, mtu, stack), _open_tap(tenant, tenant.device, mtu, stack))
    host.sysctl({f"net/ipv6/conf/{port}/disable_ipv6": 1})
    host.ip(f"link set dev {port} up")
    tenant.add_addresses(tenant.device, address)
    copier = multiprocessing.get_context("fork").Process(target=_copy_frames, args=taps, daemon=True)
    copier.start()
    stack.callback(copier.join)
    stack.callback(copier.kill)
    host.switch.add_port("br0", port)


def _open_tap(where: Namespace, name: str, mtu: int, stack: ExitStack) -> int:
    where.ip(f"tuntap add dev {name} mode tap vnet_hdr", f"link set dev {name} mtu {mtu}")
    with where.entered():
        tap = os.open("/dev/net/tun", os.O_RDWR)
    stack.callback(os.close, tap)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    return tap


def _copy_frames(one: int, other: int) -> None:
    opposite, buffer = {one: other, other: one}, memoryview(bytearray(_LONGEST_FRAME))
    poller = select.epoll()
    for tap in opposite:
        poller.register(tap, select.EPOLLIN)
    while True:
        for tap, _ in poller.poll():
            os.write(opposite[tap], buffer[: os.readv(tap, [buffer])])
