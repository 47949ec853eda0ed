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
from ipaddress import IPv6Network
from pathlib import Path
from typing import Final, NamedTuple

from ovs_stt.ovs.rundir import connect

LOCAL: Final = 0xFFFE
CONTROLLER: Final = 0xFFFD
# The port on which the packet came in.
INGRESS: Final = 0xFFF8
# "ovs-stt" and a byte that tells flows in force (0) from those on their way in (1).
COOKIE: Final = int.from_bytes(b"ovs-stt\0")

_HEADER: Final = struct.Struct("!BBHI")
_HELLO, _ERROR, _ECHO_REQUEST, _ECHO_REPLY, _VENDOR, _PACKET_IN, _FLOW_REMOVED = 0, 1, 2, 3, 4, 10, 11
_PORT_STATUS: Final = 12
_NICIRA, _ONF = 0x2320, 0x4F4E4600
_OPENFLOW_10, _OPENFLOW_13, _OPENFLOW_15 = 1, 4, 6
_APPLY_ACTIONS, _SET_FIELD = 4, 25
_NICIRA_ACTION: Final = struct.Struct("!HH4xH")
_MOVE, _LOAD, _RESUBMIT, _PUSH, _POP = 6, 33, 14, 27, 28
_NX_FLOW_MOD, _NX_SET_ASYNC_CONFIG, _NX_SET_CONTROLLER_ID = 13, 19, 20
_NX_TLV_TABLE_MOD, _NX_TLV_TABLE_REQUEST, _NX_TLV_TABLE_REPLY = 24, 25, 26
# A Geneve option's class, type and length, and the number of its tun_metadata field.
_TLV_MAPPING: Final = struct.Struct("!HBBH2x")
_FIRST_TLV_MAPPING: Final = 32
_ADD, _DELETE = 0, 3
_REPORT_REMOVAL: Final = 1
_TIMEOUT: Final = 30.0
_BARRIER: Final = b"barrier"
_READS_AT_ONCE: Final = 64


def _field(vendor: int, number: int, value: bytes) -> bytes:
    return struct.pack("!HBB", vendor, number << 1, len(value)) + value


class Field(NamedTuple):
    """A field of Nicira's extensible match."""

    number: int
    size: int
    vendor: int = 1

    @property
    def header(self) -> bytes:
        return struct.pack("!HBB", self.vendor, self.number << 1, self.size)

    @property
    def bits(self) -> int:
        return 8 * self.size

    def equals(self, value: bytes) -> bytes:
        return self.header + value

    def masked(self, value: bytes, mask: bytes) -> bytes:
        return struct.pack("!HBB", self.vendor, self.number << 1 | 1, 2 * self.size) + value + mask

    def within(self, network: IPv6Network) -> bytes:
        return self.masked(network.network_address.packed, network.netmask.packed)


IN_PORT, ETH_DST = Field(0, 2, vendor=0), Field(1, 6, vendor=0)
IPV6_SRC, IPV6_DST, PKT_MARK = Field(19, 16), Field(20, 16), Field(33, 4)
TUN_ID, TUN_SRC, TUN_DST = Field(16, 8), Field(31, 4), Field(32, 4)
TUN_IPV6_SRC, TUN_IPV6_DST = Field(109, 16), Field(110, 16)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def in_port(port: int) -> bytes:
    return IN_PORT.equals(port.to_bytes(2))


def ethertype(number: int) -> bytes:
    return _field(0, 3, number.to_bytes(2))


def ip(version: int, protocol: int) -> bytes:
    return ethertype(0x0800 if version == 4 else 0x86DD) + _field(0, 6, bytes([protocol]))


def udp_destination(port: int) -> bytes:
    return _field(0, 12, port.to_bytes(2))


def _nicira_action(subtype: int, arguments: bytes) -> bytes:
    body = _padded(struct.pack("!4xIH", _NICIRA, subtype) + arguments)
    return struct.pack("!HH", 0xFFFF, len(body)) + body[4:]


def move(source: Field, destination: Field, bits: int, to_bit: int = 0) -> bytes:
    """OpenFlow 1.5 lacks this action; `push` and `pop` do the same there."""
    return _nicira_action(_MOVE, struct.pack("!HHH", bits, 0, to_bit) + source.header + destination.header)


def load(value: int, field: Field) -> bytes:
    return _nicira_action(_LOAD, field.equals(value.to_bytes(field.size)))


def push(field: Field, bits: int = 0, from_bit: int = 0) -> bytes:
    """By default, all its bits."""
    return _nicira_action(_PUSH, struct.pack("!H4sH", from_bit, field.header, bits or field.bits))


def pop(field: Field) -> bytes:
    return _nicira_action(_POP, struct.pack("!H4sH", 0, field.header, field.bits))


def resubmit(table: int) -> bytes:
    return _nicira_action(_RESUBMIT, struct.pack("!HB", INGRESS, table))


def output(port: int) -> bytes:
    """Only for a bridge that speaks OpenFlow 1.0 alone."""
    return struct.pack("!HHHH", 0, 8, port, 0)


@dataclass(frozen=True)
class FlowEntry:
    priority: int
    match: bytes
    actions: bytes = b""


def _instructions(actions: bytes, version: int) -> bytes:
    """What a flow of this version has in place of a list of actions."""
    if not actions or version == _OPENFLOW_10:
        return actions
    converted = b""
    while actions:
        _, length, subtype = _NICIRA_ACTION.unpack_from(actions)
        action, actions = actions[:length], actions[length:]
        if subtype == _LOAD and version >= _OPENFLOW_15:
            field = action[_NICIRA_ACTION.size :]
            body = _padded(bytes(4) + field[: 4 + field[3]])
            action = struct.pack("!HH", _SET_FIELD, len(body)) + body[4:]
        converted += action
    return struct.pack("!HH4x", _APPLY_ACTIONS, 8 + len(converted)) + converted


def _is_our_flow_removed(message: bytes) -> bool:
    return message[1] == _FLOW_REMOVED and COOKIE.to_bytes(8) in message


class Connection:
    """To a bridge's management socket. Every failure is an OSError."""

    def __init__(self, path: Path, wants_packets: bool = False, wants_ports: bool = False) -> None:
        self._socket = connect(path, _TIMEOUT)
        self._buffer = b""
        self._needs_repair = False
        try:
            # The switch announces the highest version that it allows.
            self._version = self._next()[0]
            self._send(_HELLO, b"")
            if not wants_packets:
                # With the usual ID of 0 we would change what the bridge does on a table miss.
                self._send_nicira(_NX_SET_CONTROLLER_ID, struct.pack("!6xH", 0x7374))
            sent_by_action, deleted = 1 << 1, 1 << 2
            any_change = 0b111 * wants_ports
            masks = struct.pack("!6I", sent_by_action * wants_packets, 0, any_change, 0, deleted, 0)
            self._send_nicira(_NX_SET_ASYNC_CONFIG, masks)
        except OSError:
            self.close()
            raise

    def fileno(self) -> int:
        return self._socket.fileno()

    def replace_flows(self, flows: Collection[FlowEntry], keep_others: bool = False) -> None:
        """Leaves exactly these flows under our cookie, with no moment in which one is missing."""
        # A deletion that is reported meanwhile may be our own, of an outdated flow. If so, it comes once.
        for _ in range(3):
            for cookie in (COOKIE + 1, COOKIE):
                for flow in flows:
                    self._modify(_ADD, cookie, flow)
                if not keep_others:
                    self._modify(_DELETE, 0, FlowEntry(0, _field(1, 30, (cookie ^ 1).to_bytes(8))))
            heard = self._finish_requests("a flow")
            self._needs_repair |= any(message[1] == _PORT_STATUS for message in heard)
            if not any(map(_is_our_flow_removed, heard)):
                break
        else:
            self._needs_repair = True
        if self._needs_repair:
            # The reply makes the connection readable, as the message that we have just read would have.
            self._send(_ECHO_REQUEST, b"")

    def needs_repair(self) -> bool:
        """Whether one of our flows was deleted or sent us a packet, or a port has changed. Does not block."""
        messages = self.waiting_messages()
        found, self._needs_repair = self._needs_repair, False
        return found or any(
            message[1] in (_PACKET_IN, _PORT_STATUS) or _is_our_flow_removed(message) for message in messages
        )

    def waiting_messages(self) -> list[bytes]:
        """Does not block."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        for _ in range(_READS_AT_ONCE):
            if not poller.poll(0):
                break
            self._receive()
        return list(self._messages())

    def monitor_flows(self) -> list[bytes]:
        """Returns the messages that describe all flows. `waiting_messages` then has each change."""
        flags, any_port, all_tables = 0b11111, 0xFFFFFFFF, 0xFF
        empty_match = struct.pack("!HH4x", 1, 4)
        if self._version > _OPENFLOW_13:
            body = struct.pack("!H6x4xIIHBx", 16, any_port, any_port, flags, all_tables) + empty_match
        elif self._version == _OPENFLOW_13:
            body = struct.pack("!H6xII4xHHIB3x", 0xFFFF, _ONF, 1870, flags, 4, any_port, all_tables)
            body += empty_match
        else:
            layout = "!H2xII4x" if self._version == _OPENFLOW_10 else "!H6xII"
            body = struct.pack(f"{layout}4xHH2xB5x", 0xFFFF, _NICIRA, 2, flags, 0xFFFF, all_tables)
        statistics_request = 16 if self._version == _OPENFLOW_10 else 18
        self._send(statistics_request, body)
        return self._finish_requests("a flow monitor")

    def _finish_requests(self, subject: str) -> list[bytes]:
        """Returns what the switch has sent meanwhile. It works through a connection's messages in order."""
        self._send(_ECHO_REQUEST, _BARRIER)
        heard = []
        while (message := self._next())[1] != _ECHO_REPLY or not message.endswith(_BARRIER):
            if message[1] == _ERROR:
                raise OSError(f"the switch refused {subject} with OpenFlow error {message[8:12].hex()}")
            heard.append(message)
        return [*heard, *self._messages()]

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
        actions = _instructions(flow.actions, self._version)
        self._send_nicira(_NX_FLOW_MOD, fixed + _padded(flow.match) + actions)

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
