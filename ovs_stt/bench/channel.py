"""The control connection between two benchmarking hosts: JSON lines, each signed with a shared secret."""

from __future__ import annotations

import hmac
import json
import secrets
import socket
from typing import Any

from ovs_stt.errors import SttError

LONGEST_LINE = 16384
_PROTOCOL = b"ovs-stt-bench-1"


class ChannelError(SttError):
    """The connection is lost, or the other side cannot be trusted. Nothing more can be sent."""


class Channel:
    """Both sides open with a random number. A signature covers both numbers, the signer's role and the
    message's place in the conversation, so no message can be replayed, mirrored or slipped in.
    """

    def __init__(self, connection: socket.socket, secret: str, *, serving: bool) -> None:
        self._connection = connection
        self._reader = connection.makefile("rb")
        self._serving = serving
        self._counts = {True: 0, False: 0}
        ours = b"%s %s" % (_PROTOCOL, secrets.token_hex(16).encode())
        self._write(ours)
        theirs = self._read()
        if not theirs.startswith(_PROTOCOL + b" "):
            raise ChannelError("the other side is not this version of `ovs-stt bench`")
        greetings = (ours, theirs) if serving else (theirs, ours)
        self._key = hmac.digest(secret.encode(errors="surrogateescape"), b"\n".join(greetings), "sha256")

    def send(self, message: object) -> None:
        body = json.dumps(message).encode()
        self._write(b"%s %s" % (self._sign(body, by_server=self._serving), body))

    def receive(self) -> Any:
        signature, _, body = self._read().partition(b" ")
        if not hmac.compare_digest(signature, self._sign(body, by_server=not self._serving)):
            raise ChannelError("the other side has another secret")
        return json.loads(body)

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def _sign(self, body: bytes, *, by_server: bool) -> bytes:
        self._counts[by_server] += 1
        signed = b"%d %d %s" % (by_server, self._counts[by_server], body)
        return hmac.digest(self._key, signed, "sha256").hex().encode()

    def _write(self, line: bytes) -> None:
        try:
            self._connection.sendall(line + b"\n")
        except OSError as error:
            raise ChannelError(f"the control connection failed: {error}") from None

    def _read(self) -> bytes:
        try:
            line = self._reader.readline(LONGEST_LINE)
        except OSError as error:
            raise ChannelError(f"the control connection failed: {error}") from None
        if not line.endswith(b"\n"):
            raise ChannelError("the other side sent too long a line" if line else "the other side hung up")
        return line[:-1]
