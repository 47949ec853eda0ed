"""Counts a bridge's flows by cookie, through its management socket."""

from __future__ import annotations

import struct
from pathlib import Path
from typing import Final

from ovs_stt.ovs.rundir import connect

# A cookie and its mask.
Cookies = tuple[int, int]
ANY_FLOW: Final = (0, 0)
# The flows that our controller installs. docs/controller.md names the cookie.
CONTROLLER_FLOW: Final = (0x5354 << 48, 0xFFFF << 48)

_OPENFLOW_13: Final = 4
_HELLO, _MULTIPART_REQUEST, _MULTIPART_REPLY = 0, 18, 19
_HEADER: Final = struct.Struct("!BBH4x")
# OFPMP_AGGREGATE for table 0, any output port and group, and an empty match.
_AGGREGATE: Final = struct.Struct("!H6x4xii4xQQHH4x")
_FLOW_COUNT: Final = struct.Struct("!24xI")


def count_flows(rundir: Path, bridge: str, *cookies: Cookies, timeout: float = 10.0) -> list[int]:
    """Returns how many flows of table 0 match each cookie. Every packet starts there.

    Raises an OSError if ovs-vswitchd is down, or the bridge lacks OpenFlow 1.3.
    """
    with connect(rundir / f"{bridge}.mgmt", timeout) as connection, connection.makefile("rb") as stream:
        connection.sendall(_message(_HELLO))
        for cookie, mask in cookies:
            connection.sendall(_message(_MULTIPART_REQUEST, _AGGREGATE.pack(2, -1, -1, cookie, mask, 1, 4)))
        counts: list[int] = []
        try:
            while len(counts) < len(cookies):
                _, kind, length = _HEADER.unpack(stream.read(_HEADER.size))
                body = stream.read(length - _HEADER.size)
                if kind == _MULTIPART_REPLY:
                    counts += _FLOW_COUNT.unpack_from(body)
                elif kind != _HELLO:
                    raise ConnectionError("the bridge refused the request")
        except struct.error:
            raise ConnectionResetError("the bridge hung up") from None
        return counts


def _message(kind: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_OPENFLOW_13, kind, _HEADER.size + len(body)) + body
