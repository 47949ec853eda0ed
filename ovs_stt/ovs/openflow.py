"""Just enough OpenFlow to keep a few flows on a bridge.

Nicira's flow messages have one form in every version of the protocol, so they work whichever versions
a user's bridge allows. An OpenFlow framework would double the daemon's memory for this.
"""

from __future__ import annotations

import contextlib
import select
import socket
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ovs_stt.ovs.rundir import connect
from ovs_stt.protocol import Address

LOCAL: Final = 0xFFFE
CONTROLLER: Final = 0xFFFD
# "ovs-stt" and a byte that tells flows in force (0) from those on their way in (1).
COOKIE: Final = int.from_bytes(b"ovs-stt\0")

_HEADER: Final = struct.Struct("!BBHI")
_HELLO, _ERROR, _ECHO_REQUEST, _ECHO_REPLY, _VENDOR, _PACKET_IN, _FLOW_REMOVED = 0, 1, 2, 3, 4, 10, 11
_NICIRA: Final = 0x2320
_NX_FLOW_MOD, _NX_SET_ASYNC_CONFIG, _NX_SET_CONTROLLER_ID, _NX_SET_FIELD = 13, 19, 20, 33
_NX_TLV_TABLE_MOD, _NX_TLV_TABLE_REQUEST, _NX_TLV_TABLE_REPLY = 24, 25, 26
# A Geneve option's class, type and length, and the number of its tun_metadata field.
_TLV_MAPPING: Final = struct.Struct("!HBBH2x")
_FIRST_TLV_MAPPING: Final = 32
_ADD, _DELETE = 0, 3
_REPORT_REMOVAL: Final = 1
_TIMEOUT: Final = 30.0


def _field(vendor: int, number: int, value: bytes) -> bytes:
    return struct.pack("!HBB", vendor, number << 1, len(value)) + value


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def in_port(port: int) -> bytes:
    return _field(0, 0, port.to_bytes(2))


def ethertype(number: int) -> bytes:
    return _field(0, 3, number.to_bytes(2))


def ip(version: int, protocol: int) -> bytes:
    return ethertype(0x0800 if version == 4 else 0x86DD) + _field(0, 6, bytes([protocol]))


def source(address: Address) -> bytes:
    return _field(0, 7, address.packed) if address.version == 4 else _field(1, 19, address.packed)


def destination(address: Address) -> bytes:
    return _field(0, 8, address.packed) if address.version == 4 else _field(1, 20, address.packed)


def udp_destination(port: int) -> bytes:
    return _field(0, 12, port.to_bytes(2))


def ethernet_destination(mac: str) -> bytes:
    return _field(0, 1, bytes.fromhex(mac.replace(":", "")))


def masked_ethernet_destination(value: bytes, mask: bytes) -> bytes:
    return struct.pack("!HBB", 0, 1 << 1 | 1, len(value + mask)) + value + mask


def nicira_action(subtype: int, arguments: bytes) -> bytes:
    body = _padded(struct.pack("!4xIH", _NICIRA, subtype) + arguments)
    return struct.pack("!HH", 0xFFFF, len(body)) + body[4:]


def set_field(field: bytes) -> bytes:
    return nicira_action(_NX_SET_FIELD, field)


def output(port: int) -> bytes:
    return struct.pack("!HHHH", 0, 8, port, 0)


@dataclass(frozen=True)
class FlowEntry:
    priority: int
    match: bytes
    # In the form of OpenFlow 1.0. None, which means drop, suits every version.
    actions: bytes = b""


def _is_our_flow_removed(message: bytes) -> bool:
    return message[1] == _FLOW_REMOVED and COOKIE.to_bytes(8) in message


class Connection:
    """To a bridge's management socket. Every failure is an OSError."""

    def __init__(self, path: Path, wants_packets: bool = False) -> None:
        self._socket = connect(path, _TIMEOUT)
        self._buffer = b""
        try:
            # The switch announces the highest version that it allows.
            self._version = self._next()[0]
            self._send(_HELLO, b"")
            if not wants_packets:
                # With the usual ID of 0 we would change what the bridge does on a table miss.
                self._send_nicira(_NX_SET_CONTROLLER_ID, struct.pack("!6xH", 0x7374))
            sent_by_action, deleted = 1 << 1, 1 << 2
            masks = struct.pack("!6I", sent_by_action * wants_packets, 0, 0, 0, deleted, 0)
            self._send_nicira(_NX_SET_ASYNC_CONFIG, masks)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def replace_flows(self, flows: Collection[FlowEntry]) -> None:
        """Leaves exactly these flows under our cookie, with no moment in which one is missing."""
        # A deletion that is reported meanwhile may be our own, of an outdated flow. If so, it comes once.
        for _ in range(3):
            for cookie in (COOKIE + 1, COOKIE):
                for flow in flows:
                    self._modify(_ADD, cookie, flow)
                self._modify(_DELETE, 0, FlowEntry(0, _field(1, 30, (cookie ^ 1).to_bytes(8))))
            # The switch works through a connection's messages in order.
            self._send(_ECHO_REQUEST, b"")
            heard = []
            while (message := self._next())[1] != _ECHO_REPLY:
                if message[1] == _ERROR:
                    raise OSError(f"the switch refused a flow with OpenFlow error {message[8:12].hex()}")
                heard.append(message)
            if not any(map(_is_our_flow_removed, [*heard, *self._messages()])):
                return
        raise OSError("something keeps deleting the flows with cookie " + hex(COOKIE))

    def needs_repair(self) -> bool:
        """Whether one of our flows was deleted, or sent us a packet. Does not block."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        if poller.poll(0):
            self._receive()
        return any(
            message[1] == _PACKET_IN or _is_our_flow_removed(message) for message in [*self._messages()]
        )

    def mapped_options(self) -> dict[int, tuple[int, ...]]:
        """The class, type and length of the Geneve option in each tun_metadata field that has one."""
        self._send_nicira(_NX_TLV_TABLE_REQUEST, b"")
        is_reply = struct.pack("!II", _NICIRA, _NX_TLV_TABLE_REPLY)
        while (message := self._next())[1] != _VENDOR or not message.startswith(is_reply, _HEADER.size):
            if message[1] == _ERROR:
                raise OSError(f"the switch answered with OpenFlow error {message[8:12].hex()}")
        return {entry[3]: entry[:3] for entry in _TLV_MAPPING.iter_unpack(message[_FIRST_TLV_MAPPING:])}

    def map_options(self, options: Mapping[int, tuple[int, ...]]) -> None:
        """The next request reports a refusal."""
        if options:
            mappings = b"".join(_TLV_MAPPING.pack(*option, field) for field, option in options.items())
            self._send_nicira(_NX_TLV_TABLE_MOD, struct.pack("!H6x", _ADD) + mappings)

    def interrupt(self) -> None:
        """Makes another thread's request fail now."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _modify(self, command: int, cookie: int, flow: FlowEntry) -> None:
        no_buffer, any_port = 0xFFFFFFFF, 0xFFFF
        fixed = struct.pack(
            "!QH4xHIHHH6x",
            cookie,
            command,
            flow.priority,
            no_buffer,
            any_port,
            _REPORT_REMOVAL,
            len(flow.match),
        )
        self._send_nicira(_NX_FLOW_MOD, fixed + _padded(flow.match) + flow.actions)

    def _send_nicira(self, subtype: int, body: bytes) -> None:
        self._send(_VENDOR, struct.pack("!II", _NICIRA, subtype) + body)

    def _send(self, kind: int, body: bytes, xid: int = 0) -> None:
        self._socket.sendall(_HEADER.pack(self._version, kind, _HEADER.size + len(body), xid) + body)

    def _receive(self) -> None:
        data = self._socket.recv(1 << 16)
        if not data:
            raise ConnectionResetError("the switch has closed the bridge's connection")
        self._buffer += data

    def _messages(self) -> Iterator[bytes]:
        while len(self._buffer) >= _HEADER.size:
            _, kind, length, xid = _HEADER.unpack_from(self._buffer)
            if length < _HEADER.size:
                raise OSError("the switch sent a malformed OpenFlow message")
            if len(self._buffer) < length:
                return
            message, self._buffer = self._buffer[:length], self._buffer[length:]
            if kind == _ECHO_REQUEST:
                self._send(_ECHO_REPLY, message[_HEADER.size :], xid)
            else:
                yield message

    def _next(self) -> bytes:
        while (message := next(self._messages(), None)) is None:
            self._receive()
        return message
