"""JSON-RPC 1.0 on a stream, as the database and the control sockets of Open vSwitch speak it.

The `ovs` package parses JSON in Python, a character at a time, which takes seconds for a large database,
and bounds no message. So the stream is cut into messages here and parsed by the standard library's C code.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Final

MAX_MESSAGE_BYTES: Final = 64 << 20

Json = Any

_NOT_STRUCTURE: Final = bytes(set(range(256)) - set(b'"{}'))
_WHITESPACE: Final = " \t\r\n"
_DECODER: Final = json.JSONDecoder()


class ProtocolError(Exception):
    """The other end sent something that it must not. Its connection is closed."""


@dataclass(frozen=True)
class Message:
    body: dict[str, Json]
    # As it arrived, so that a message that needs no change goes on without being encoded again.
    text: str


class Framer:
    """Finds the ends of messages by counting the braces that stand outside strings."""

    def __init__(self, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._depth = 0
        self._in_string = False
        self._after_backslash = False

    @property
    def inside_message(self) -> bool:
        return self._depth > 0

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
            match body:
                case {"method": str(), "params": list()} | {"id": _, "result": _} | {"id": _, "error": _}:
                    messages.append(Message(body, text[start:end]))
                case _:
                    raise ProtocolError("a message is not JSON-RPC")
        self._buffer = bytearray(text[end:].encode(errors="surrogateescape"))
        return messages
