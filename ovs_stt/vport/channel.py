"""JSON-RPC messages over a non-blocking socket.

The `ovs` package parses JSON in Python, a character at a time, which takes seconds for a large
database. So the stream is cut into messages here and parsed by the standard library's C code. Each
message keeps its text, so that one that needs no change goes on without being encoded again.
"""

from __future__ import annotations

import json
import socket
from collections import deque
from dataclasses import dataclass
from typing import Any, Final

import ovs.json
import ovs.jsonrpc

MAX_MESSAGE_BYTES: Final = 64 << 20

Json = Any

_READ_BYTES: Final = 1 << 18
_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"{}'))
_WHITESPACE: Final = " \t\r\n"
_DECODER: Final = json.JSONDecoder()


class ProtocolError(Exception):
    """The other end sent something that is not OVSDB. Its connection is closed."""


@dataclass(frozen=True)
class Message:
    body: dict[str, Json]
    text: str


class Framer:
    """Finds the ends of messages by counting the braces that stand outside strings."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._depth = 0
        self._in_string = False
        self._after_backslash = False

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        count = self._count_ends(data)
        messages = self._take(count) if count else []
        if len(self._buffer) > self._limit:
            raise self._too_long()
        if self._depth == 0:
            if self._buffer.strip():
                raise ProtocolError("a message is not a JSON object")
            self._buffer.clear()
        return messages

    def _too_long(self) -> ProtocolError:
        return ProtocolError(f"a message is longer than the limit of {self._limit} bytes")

    def _count_ends(self, data: bytes) -> int:
        if self._after_backslash:
            data = b"\\" + data
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._after_backslash = data.endswith(b"\\")
        # Two quotes in a row hide no brace, whichever of them opens a string.
        stretches = data.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
        braces = b"".join(stretches[self._in_string :: 2])
        self._in_string ^= len(stretches) % 2 == 0
        ends = 0
        for brace in braces:
            self._depth += 1 if brace == 0x7B else -1
            if self._depth < 0:
                raise ProtocolError("a message has a stray closing brace")
            ends += self._depth == 0
        return ends

    def _take(self, count: int) -> list[Message]:
        # The buffer may end inside a character; surrogates carry such bytes through unharmed.
        text = self._buffer.decode(errors="surrogateescape")
        messages = []
        end = 0
        for _ in range(count):
            start = end
            while start < len(text) and text[start] in _WHITESPACE:
                start += 1
            try:
                body, end = _DECODER.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise ProtocolError(f"a message is not valid JSON ({error})") from None
            if end - start > self._limit:
                raise self._too_long()
            # In place of a message, the library returns what is wrong with it.
            if isinstance(fault := ovs.jsonrpc.Message.from_json(body), str):
                raise ProtocolError(f"a message is not JSON-RPC ({fault[:200]})")
            messages.append(Message(body, text[start:end]))
        self._buffer = bytearray(text[end:].encode(errors="surrogateescape"))
        return messages


class Channel:
    """One end of a relayed connection. What is sent before there is a socket waits for it."""

    def __init__(self, sock: socket.socket | None = None) -> None:
        self.socket = sock
        self.backlog = 0
        # While this is set, what is sent only gathers.
        self.corked = False
        self._framer = Framer()
        self._output: deque[memoryview] = deque()

    def receive(self) -> list[Message]:
        """Raises EOFError once the other end has closed."""
        assert self.socket
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        if not data:
            raise EOFError
        return self._framer.feed(data)

    def forward(self, message: Message) -> None:
        self._queue(message.text)

    def send(self, body: dict[str, Json]) -> None:
        self._queue(ovs.json.to_string(body, sort_keys=False))

    def _queue(self, text: str) -> None:
        data = text.encode(errors="surrogateescape")
        self._output.append(memoryview(data))
        self.backlog += len(data)

    def flush(self) -> None:
        while self._output and self.socket and not self.corked:
            try:
                sent = self.socket.send(self._output[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            self.backlog -= sent
            if rest := self._output.popleft()[sent:]:
                self._output.appendleft(rest)

    def close(self) -> None:
        if self.socket:
            self.socket.close()
