"""Chooses what a device takes unsegmented or unfinished. The kernel does the rest before sending."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import fcntl
import functools
import struct
from typing import Final

from ovs_stt.linux.netlink import Netlink

# From linux/ethtool.h and linux/sockios.h.
_SIOCETHTOOL: Final = 0x8946
_GET_DRIVER: Final = 0x03
_DRIVER_INFO_SIZE: Final = 196
_GET_STRINGS: Final = 0x1B
_GET_FEATURES: Final = 0x3A
_SET_FEATURES: Final = 0x3B
_FEATURE_NAMES: Final = 4
_NAME_SIZE: Final = 32
_MAX_FEATURES: Final = 512

_TSO: Final = {"tx-tcp-segmentation", "tx-tcp6-segmentation", "tx-generic-segmentation"}


class Offloads(enum.Enum):
    NONE = enum.auto()
    # What an STT frame can describe.
    TSO = enum.auto()
    ALL = enum.auto()

    def allows(self, feature: str) -> bool:
        if self is Offloads.TSO:
            return feature in _TSO or feature == "tx-checksum-ip-generic"
        return self is Offloads.ALL


def _ethtool(netlink: Netlink, device: str, command: bytes, room: int = 0) -> bytes:
    data = ctypes.create_string_buffer(command, len(command) + room)
    fcntl.ioctl(netlink, _SIOCETHTOOL, struct.pack("16sP16x", device.encode(), ctypes.addressof(data)))
    return data.raw


@functools.cache
def _feature_names() -> list[str]:
    request = struct.pack("=III", _GET_STRINGS, _FEATURE_NAMES, 0)
    with contextlib.closing(Netlink()) as netlink:
        reply = _ethtool(netlink, "lo", request, _MAX_FEATURES * _NAME_SIZE)
    (count,) = struct.unpack_from("=8xI", reply)
    names = struct.unpack_from(f"{_NAME_SIZE}s" * count, reply, len(request))
    return [name.rstrip(b"\0").decode() for name in names]


@functools.cache
def _request(offloads: Offloads) -> bytes:
    names = _feature_names()
    changed = wanted = 0
    for bit, name in enumerate(names):
        # GRO would merge frames whatever their marks, and so whatever their tunnels.
        if (
            name.startswith(("tx-checksum", "tx-gso-list"))
            or name == "rx-gro"
            or name.endswith("segmentation")
        ):
            changed |= 1 << bit
            wanted |= offloads.allows(name) << bit
    shifts = range(0, len(names), 32)
    words = [mask >> shift & 0xFFFFFFFF for shift in shifts for mask in (changed, wanted)]
    return struct.pack(f"=II{len(words)}I", _SET_FEATURES, len(shifts), *words)


def set_offloads(netlink: Netlink, device: str, offloads: Offloads) -> None:
    """The kernel ignores the features that the device cannot change."""
    _ethtool(netlink, device, _request(offloads))


def driver_of(netlink: Netlink, device: str) -> str:
    reply = _ethtool(netlink, device, struct.pack("=I", _GET_DRIVER), _DRIVER_INFO_SIZE)
    return reply[4 : 4 + _NAME_SIZE].rstrip(b"\0").decode()


def features(netlink: Netlink, device: str) -> set[str]:
    """The names of those that are in effect, as `ethtool -k` gives them."""
    names = _feature_names()
    request = struct.pack("=II", _GET_FEATURES, words := -(-len(names) // 32))
    # For every 32 features: the available, the requested, the active and the fixed ones.
    block = struct.Struct("=8xI4x")
    reply = _ethtool(netlink, device, request, words * block.size)
    active = [word for (word,) in block.iter_unpack(reply[len(request) :])]
    return {name for bit, name in enumerate(names) if active[bit // 32] >> bit % 32 & 1}
