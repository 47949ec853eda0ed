"""The TCP ports on which the engine takes STT."""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct
from collections import Counter
from typing import Final

from ovs_stt.engine.tables.layout import FIRST
from ovs_stt.errors import SttError
from ovs_stt.linux.libbpf import Map
from ovs_stt.linux.sockets import SO_ATTACH_FILTER

# Classic BPF: "return 0".
_DROP_ALL: Final = struct.pack("HBBI", 0x06, 0, 0, 0)


def _reserve(number: int) -> socket.socket:
    """A deaf listener keeps other programs off the port, and a stray segment from drawing a reset."""
    dual = socket.has_dualstack_ipv6()
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(socket.socket(socket.AF_INET6 if dual else socket.AF_INET))
        if dual:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        program = ctypes.create_string_buffer(_DROP_ALL)
        listener.setsockopt(
            socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program))
        )
        listener.bind(("", number))
        listener.listen(0)
        undo.pop_all()
    return listener


class Listeners:
    def __init__(self, table: Map) -> None:
        self._table = table
        self._users: Counter[int] = Counter()
        self._sockets: dict[int, socket.socket] = {}
        self._published: set[int] | None = None

    @property
    def numbers(self) -> set[int]:
        return set(self._users)

    def acquire(self, number: int, *, insist: bool = False) -> None:
        """With `insist`, takes the port's traffic even if another program holds it: ports in use do."""
        if number not in self._sockets:
            try:
                self._sockets[number] = _reserve(number)
            except OSError as error:
                if not insist:
                    raise SttError(
                        f"cannot take TCP port {number} ({error.strerror}): stop the program that "
                        f"`ss -tanp sport = {number}` shows, or choose another destination port"
                    ) from None
        self._users[number] += 1

    def release(self, number: int) -> None:
        self._users[number] -= 1
        if not self._users[number]:
            del self._users[number]
            if listener := self._sockets.pop(number, None):
                listener.close()

    def publish(self) -> bool:
        """Says whether the set of ports has changed."""
        if self._published == self.numbers:
            return False
        bits = sum(1 << number for number in self._users)
        self._table.put(FIRST, bits.to_bytes(self._table.value_size, "little"))
        self._published = self.numbers
        return True

    def close(self) -> None:
        for listener in self._sockets.values():
            listener.close()
