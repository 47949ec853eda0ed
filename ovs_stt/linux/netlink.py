"""Sends pyroute2's messages over a plain socket.

pyroute2's own sockets run an event loop for each calling thread and decode every notification. The
engine is called from several threads, and skips most of the notifications that a thousand ports cause.
"""

from __future__ import annotations

import enum
import errno
import os
import socket
import struct
import sys
from collections.abc import Container, Iterable, Iterator
from typing import Any, Final, NamedTuple

from pyroute2.netlink import (
    GENL_ID_CTRL,
    NLM_F_ACK,
    NLM_F_DUMP,
    NLM_F_DUMP_INTR,
    NLM_F_REQUEST,
    NLMSG_DONE,
    NLMSG_ERROR,
    nlmsg,
)

from ovs_stt.linux.sockets import SO_RCVBUFFORCE

_SOL_NETLINK: Final = 270
_NETLINK_ADD_MEMBERSHIP: Final = 1
_HEADER: Final = struct.Struct("=IHHII")
# Messages about links and about tc both start so.
FAMILY_AND_INDEX: Final = struct.Struct("=B3xi")
# From linux/genetlink.h: a command and a version.
GENERIC_HEADER: Final = struct.Struct("=BB2x")
_GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 3, 1, 2
_ERROR_CODE: Final = struct.Struct("=i")
_ATTRIBUTE: Final = struct.Struct("=HH")
_ATTRIBUTE_NUMBER_MASK: Final = 0x3FFF
_READ_SIZE: Final = 1 << 16
_EVENT_QUEUE_BYTES: Final = 16 << 20
_DUMP_ATTEMPTS: Final = 50


class Group(enum.IntEnum):
    """RTNLGRP_*, from linux/rtnetlink.h."""

    LINK = 1
    TC = 4
    IPV4_IFADDR = 5
    IPV4_ROUTE = 7
    IPV4_RULE = 8
    IPV6_IFADDR = 9
    IPV6_ROUTE = 11
    IPV6_RULE = 19
    NEXTHOP = 32


class Raw(NamedTuple):
    """A message that has not been decoded."""

    kind: int
    data: bytes

    @property
    def flags(self) -> int:
        return int(_HEADER.unpack_from(self.data)[2])

    def peek(self, fields: struct.Struct) -> tuple[Any, ...]:
        return fields.unpack_from(self.data, _HEADER.size)

    def attributes(self, fields_size: int, wanted: Container[int]) -> dict[int, bytes]:
        return find_attributes(self.data, wanted, _HEADER.size + fields_size)

    def decode(self, message_class: type[nlmsg]) -> Any:
        message = message_class(self.data)
        message.decode()
        return message


def find_attributes(data: bytes, wanted: Container[int], offset: int = 0) -> dict[int, bytes]:
    attributes = {}
    end, unpack = len(data), _ATTRIBUTE.unpack_from
    while offset < end:
        length, number = unpack(data, offset)
        if (number := number & _ATTRIBUTE_NUMBER_MASK) in wanted:
            attributes[number] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += (length + 3) & ~3
    return attributes


def each_attribute(data: bytes) -> Iterator[tuple[int, bytes]]:
    """For lists, in which a number repeats."""
    offset = 0
    while offset < len(data):
        length, number = _ATTRIBUTE.unpack_from(data, offset)
        yield number & _ATTRIBUTE_NUMBER_MASK, data[offset + _ATTRIBUTE.size : offset + length]
        offset += (length + 3) & ~3


def attribute(number: int, value: bytes) -> bytes:
    """For requests that are too frequent for pyroute2's encoder."""
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), number) + value + bytes(-len(value) % 4)


def number_in(attributes: dict[int, bytes], number: int) -> int:
    """An attribute's integer value, or 0 if it is absent."""
    return int.from_bytes(attributes.get(number, b""), sys.byteorder)


def message(
    message_class: type[nlmsg], attributes: Iterable[tuple[str, Any]] = (), /, **fields: Any
) -> bytes:
    """All but the header. Encoding takes longer than most requests, so those of every port are cached."""
    result = message_class()
    result.update(fields)
    result["attrs"] = [list(attribute) for attribute in attributes]
    result.encode()
    return bytes(result.data[_HEADER.size :])


def for_device(body: bytes, ifindex: int) -> bytes:
    """The same message about links or tc, for another device."""
    return FAMILY_AND_INDEX.pack(body[0], ifindex) + body[FAMILY_AND_INDEX.size :]


def nested(*attributes: tuple[str, Any], **fields: Any) -> dict[str, Any]:
    return {"attrs": [list(attribute) for attribute in attributes], **fields}


def _split(data: bytes) -> Iterator[tuple[int, Raw]]:
    offset = 0
    while offset < len(data):
        length, kind, _, sequence, _ = _HEADER.unpack_from(data, offset)
        yield sequence, Raw(kind, data[offset : offset + length])
        offset += (length + 3) & ~3


class Netlink:
    """Requests, one at a time. A refusal is an OSError."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self._sequence = 0

    def request(self, kind: int, body: bytes, flags: int = 0) -> list[Raw]:
        return self._exchange(kind, body, flags | NLM_F_ACK)[:-1]

    def dump(self, kind: int, body: bytes) -> list[Raw]:
        """Starts over when a change interrupts it, since it may then have skipped what did not change."""
        for _ in range(_DUMP_ATTEMPTS):
            replies = self._exchange(kind, body, NLM_F_DUMP)
            if not any(reply.flags & NLM_F_DUMP_INTR for reply in replies):
                return replies[:-1]
        raise OSError(errno.EBUSY, "the kernel's tables change faster than they can be read")

    def fileno(self) -> int:
        """It serves for the devices' ioctls too, which saves opening a socket for each."""
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def _exchange(self, kind: int, body: bytes, flags: int) -> list[Raw]:
        """The replies, with the message that ends them."""
        self._sequence = self._sequence % 0xFFFFFFFF + 1
        header = _HEADER.pack(_HEADER.size + len(body), kind, flags | NLM_F_REQUEST, self._sequence, 0)
        self._socket.send(header + body)
        replies: list[Raw] = []
        while True:
            for sequence, reply in _split(self._socket.recv(_READ_SIZE)):
                if sequence != self._sequence:
                    continue
                replies.append(reply)
                if reply.kind not in (NLMSG_ERROR, NLMSG_DONE):
                    continue
                if code := -reply.peek(_ERROR_CODE)[0]:
                    raise OSError(code, os.strerror(code))
                return replies


def generic_family(netlink: Netlink, name: str) -> int:
    """Its number, or FileNotFoundError. Asking loads its module, if the kernel has it."""
    request = GENERIC_HEADER.pack(_GET_FAMILY, 1) + attribute(_FAMILY_NAME, f"{name}\0".encode())
    (reply,) = netlink.request(GENL_ID_CTRL, request)
    return number_in(reply.attributes(GENERIC_HEADER.size, [_FAMILY_ID]), _FAMILY_ID)


class Notifications:
    def __init__(self, protocol: int, groups: Iterable[int], queue_bytes: int = _EVENT_QUEUE_BYTES) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, queue_bytes)
            self._socket.bind((0, 0))
            for group in groups:
                self._socket.setsockopt(_SOL_NETLINK, _NETLINK_ADD_MEMBERSHIP, group)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def each(self) -> Iterator[Raw | None]:
        """All that has come since the last call, with None where some of it was lost."""
        while True:
            try:
                data = self._socket.recv(_READ_SIZE)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                yield None
            else:
                for _, event in _split(data):
                    yield event

    def drain(self) -> list[Raw] | None:
        """The same, or None if any was lost."""
        events = list(self.each())
        return None if None in events else list(filter(None, events))

    def close(self) -> None:
        self._socket.close()
