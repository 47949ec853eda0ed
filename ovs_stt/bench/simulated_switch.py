"""A switch that speaks just enough OpenFlow 1.3 to be programmed, and whose probes are all answered."""

from __future__ import annotations

import re
import struct
from collections import defaultdict
from collections.abc import Sequence
from ipaddress import IPv4Address
from typing import Final

_VERSION: Final = 4
_HELLO, _ECHO, _EXPERIMENTER, _FEATURES, _PACKET_OUT, _FLOW_MOD, _MULTIPART, _BARRIER = (
    0,
    2,
    4,
    5,
    13,
    14,
    18,
    20,
)
_FLOW_STATS, _AGGREGATE_STATS, _PORT_DESCRIPTIONS = 1, 2, 13
_TLV_MOD, _TLV_REQUEST, _TLV_REPLY = 24, 25, 26
_HEADER: Final = struct.Struct("!BBHI")
_FLOW_MOD_HEAD: Final = struct.Struct("!Q8xBB22x")
_ENTRIES_PER_REPLY: Final = 100
# From the controller's layout.
_ALL_TABLES, _SEND_PROBES, _ANSWERS, _CONTROLLERS = 255, 216, 217, 219
_INSTALLED, _ANSWER_COOKIE = 0x5354, 0x5357 << 48
_TUN_SRC, _TUN_DST = bytes.fromhex("00013e04"), bytes.fromhex("00014004")


def _message(kind: int, xid: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_VERSION, kind, _HEADER.size + len(body), xid) + body


class SimulatedSwitch:
    """Bytes in, bytes out. Its flows outlast a connection, as a real switch's do."""

    def __init__(self, dpid: int, ports: Sequence[str], address: str = "0.0.0.0") -> None:
        self.dpid = dpid
        self.dead_peers: set[bytes] = set()
        self.flows: dict[int, bytes] = {}  # the body of each flow's message, by cookie
        # Whether a barrier has followed the controller's last changes or its reading of the flows.
        self.is_settled = False
        self._address = IPv4Address(address).packed
        self._tables: dict[int, dict[int | bytes, bytes]] = defaultdict(dict)
        self._last_probes: object = None
        self._ports = ports
        self._mappings = b""
        self._unread = b""
        self._has_shown_flows = False

    def connect(self) -> bytes:
        self.is_settled, self._has_shown_flows, self._unread = False, False, b""
        return _message(_HELLO, 0)

    def receive(self, data: bytes) -> bytes:
        data = self._unread + data
        replies, offset = [], 0
        while len(data) - offset >= _HEADER.size:
            _, kind, length, xid = _HEADER.unpack_from(data, offset)
            if len(data) - offset < length:
                break
            body = data[offset + _HEADER.size : offset + length]
            offset += length
            if kind == _FLOW_MOD:
                self._change_flow(body)
            elif kind == _PACKET_OUT:
                self._answer_probes()
            else:
                replies.append(self._answer(kind, xid, body))
        self._unread = data[offset:]
        return b"".join(replies)

    def _change_flow(self, body: bytes) -> None:
        cookie, table, command = _FLOW_MOD_HEAD.unpack_from(body)
        if table == _CONTROLLERS:
            match_length = int.from_bytes(body[42:44])
            self._tables[table][body[44 : 40 + match_length]] = body
        elif command == 0:
            self.is_settled = False
            self.flows[cookie] = self._tables[table][cookie] = body
        elif removed := self.flows.pop(cookie, None):
            self.is_settled = False
            del self._tables[_FLOW_MOD_HEAD.unpack_from(removed)[1]][cookie]

    def _answer_probes(self) -> None:
        probes = (list(self._tables[_SEND_PROBES].values()), set(self.dead_peers))
        if probes != self._last_probes:
            self._last_probes = probes
            peers = re.findall(re.escape(_TUN_DST) + b"(....)", b"".join(probes[0]), re.DOTALL)
            head = _FLOW_MOD_HEAD.pack(_ANSWER_COOKIE, _ANSWERS, 0) + struct.pack("!HH", 1, 20)
            self._tables[_ANSWERS] = {
                peer: head + _TUN_SRC + peer + _TUN_DST + self._address + bytes(4)
                for peer in peers
                if peer not in self.dead_peers
            }

    def _answer(self, kind: int, xid: int, body: bytes) -> bytes:
        """A reply's type is one more than its request's."""
        if kind == _ECHO:
            return _message(kind + 1, xid, body)
        if kind == _FEATURES:
            return _message(kind + 1, xid, struct.pack("!QIB11x", self.dpid, 0, 254))
        if kind == _BARRIER:
            self.is_settled = self._has_shown_flows and bool(self.flows)
            return _message(kind + 1, xid)
        if kind == _MULTIPART:
            return self._answer_multipart(xid, body)
        if kind == _EXPERIMENTER:
            vendor, subtype = struct.unpack_from("!II", body)
            if subtype == _TLV_MOD:
                self._mappings += body[16:]
            elif subtype == _TLV_REQUEST:
                return _message(
                    kind, xid, struct.pack("!IIIH10x", vendor, _TLV_REPLY, 256, 64) + self._mappings
                )
        return b""

    def _answer_multipart(self, xid: int, request: bytes) -> bytes:
        kind = int.from_bytes(request[:2])
        entries = []
        if kind == _PORT_DESCRIPTIONS:
            entries = [struct.pack("!I12x16s32x", n, name.encode()) for n, name in enumerate(self._ports, 1)]
        elif kind in (_FLOW_STATS, _AGGREGATE_STATS):
            table, owner = struct.unpack_from("!B15xH", request, 8)
            is_all = table == _ALL_TABLES and owner == _INSTALLED
            flows = self.flows.values() if is_all else self._tables[table].values()
            if kind == _AGGREGATE_STATS:
                entries = [struct.pack("!16xI4x", len(flows))]
            else:
                entries, self._has_shown_flows = (
                    list(map(_flow_entry, flows)),
                    self._has_shown_flows or is_all,
                )
        replies = []
        for start in range(0, len(entries) or 1, _ENTRIES_PER_REPLY):
            end = start + _ENTRIES_PER_REPLY
            head = struct.pack("!HH4x", kind, end < len(entries))
            replies.append(_message(_MULTIPART + 1, xid, head + b"".join(entries[start:end])))
        return b"".join(replies)


def _flow_entry(flow_mod: bytes) -> bytes:
    cookie, table, _ = _FLOW_MOD_HEAD.unpack_from(flow_mod)
    match_and_instructions = flow_mod[_FLOW_MOD_HEAD.size :]
    return struct.pack("!HB21xQ16x", 48 + len(match_and_instructions), table, cookie) + match_and_instructions
