"""Counts and marks the flows of a bridge's table 0, through its management socket."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Final

from ovs_stt.ovs.client import TIMEOUT
from ovs_stt.ovs.rundir import connect

# A cookie and its mask.
Cookies = tuple[int, int]
ANY_FLOW: Final = (0, 0)
# The flows that our controller installs. docs/ryu.md names the cookie.
CONTROLLER_FLOW: Final = (0x5354 << 48, 0xFFFF << 48)

_OPENFLOW_13: Final = 4
_HELLO, _FLOW_MOD, _MULTIPART_REQUEST, _MULTIPART_REPLY, _BARRIER, _BARRIER_REPLY = 0, 14, 18, 19, 20, 21
_ADD, _DELETE = 0, 3
_HEADER: Final = struct.Struct("!BBH4x")
# OFPMP_AGGREGATE for table 0, any output port and group, and an empty match.
_AGGREGATE: Final = struct.Struct("!H6x4xii4xQQHH4x")
_FLOW_COUNT: Final = struct.Struct("!24xI")
# For table 0 and priority 0, with a match on `metadata`, which is 0 in an arriving frame.
_MARKER: Final = struct.Struct("!QqxB6xiii4xHHIq")


def count_flows(rundir: Path, bridge: str, *cookies: Cookies, timeout: float = TIMEOUT) -> list[int]:
    """Returns how many flows of table 0 match each cookie. Every packet starts there.

    Raises an OSError if ovs-vswitchd is down, or the bridge lacks OpenFlow 1.3.
    """
    requests = (_message(_MULTIPART_REQUEST, _AGGREGATE.pack(2, -1, -1, *each, 1, 4)) for each in cookies)
    replies = _exchange(rundir / f"{bridge}.mgmt", b"".join(requests), timeout)
    return [_FLOW_COUNT.unpack_from(reply)[0] for reply in replies]


def set_marker(rundir: Path, bridge: str, cookie: int, is_present: bool) -> None:
    """Adds or deletes a flow that no frame matches."""
    change = _MARKER.pack(cookie, -1, _ADD if is_present else _DELETE, -1, -1, -1, 1, 16, 0x80000408, -1)
    _exchange(rundir / f"{bridge}.mgmt", _message(_FLOW_MOD, change), TIMEOUT)


def _exchange(path: Path, requests: bytes, timeout: float) -> list[bytes]:
    """Returns the bodies of the multipart replies."""
    with connect(path, timeout) as connection, connection.makefile("rb") as stream:
        connection.sendall(_message(_HELLO) + requests + _message(_BARRIER))
        replies: list[bytes] = []
        while len(header := stream.read(_HEADER.size)) == _HEADER.size:
            _, kind, length = _HEADER.unpack(header)
            body = stream.read(length - _HEADER.size)
            if kind == _BARRIER_REPLY:
                return replies
            if kind == _MULTIPART_REPLY:
                replies.append(body)
            elif kind != _HELLO:
                raise ConnectionError("the bridge refused the request")
        raise ConnectionResetError("the bridge hung up")


def _message(kind: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_OPENFLOW_13, kind, _HEADER.size + len(body)) + body
