"""The TCP ports on which the engine takes STT.

Each has a listening socket that accepts nothing. It keeps other programs off the port, keeps a stray
segment from drawing a reset, and hears the firewall's verdicts (bpf/receive/firewall.h).
"""

from __future__ import annotations

import contextlib
import ctypes
import socket
import struct
import threading
from collections import Counter
from typing import Final

from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.engine.tables.layout import FIRST
from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import SO_ATTACH_BPF, wildcard_socket

# By this the programs tell our sockets from another program's.
LISTENER_MARK: Final = 0x73747404
_SO_ATTACH_REUSEPORT_CBPF: Final = 51
# Classic BPF: "return 1".
_RETURN_ONE: Final = struct.pack("HBBI", 0x06, 0, 0, 1)


def _prefer_second_socket(listener: socket.socket) -> None:
    """While two sockets share this one's port by SO_REUSEPORT, the later one gets every packet."""
    program = ctypes.create_string_buffer(_RETURN_ONE)
    listener.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program))
    )


class Listeners:
    def __init__(self, datapath: BpfObject) -> None:
        self._table = datapath["stt_listening"]
        self._filter = datapath.programs["stt_listener"]
        self._users: Counter[int] = Counter()
        self._sockets: dict[int, socket.socket] = {}
        # Guards only `_sockets`, so that `duplicate_sockets` need not wait for the engine.
        self._lock = threading.Lock()
        self._published: set[int] | None = None
        # By port: why it is in use without a socket.
        self.faults: dict[int, str] = {}
        # Rises whenever a socket comes or goes.
        self.version = 0

    @property
    def numbers(self) -> set[int]:
        return set(self._users)

    def acquire(self, number: int, *, insist: bool = False) -> None:
        """With `insist`, a port that another program holds is a fault instead of an error."""
        if number not in self._sockets:
            try:
                self._listen(number)
            except SttError as error:
                if not insist:
                    raise
                self.faults[number] = str(error)
        self._users[number] += 1

    def release(self, number: int) -> None:
        self._users[number] -= 1
        if not self._users[number]:
            del self._users[number]
            self.faults.pop(number, None)
            with self._lock:
                if listener := self._sockets.pop(number, None):
                    listener.close()
                    self.version += 1

    def retry(self) -> None:
        for number in list(self.faults):
            with contextlib.suppress(SttError):
                self._listen(number)

    def publish(self) -> bool:
        """Says whether the set of ports has changed."""
        if self._published == self.numbers:
            return False
        bits = sum(1 << number for number in self._users)
        self._table.put(FIRST, bits.to_bytes(self._table.value_size, "little"))
        self._published = self.numbers
        return True

    def duplicate_sockets(self) -> list[socket.socket]:
        with self._lock:
            return [listener.dup() for listener in self._sockets.values()]

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.popitem()[1].close()

    def _listen(self, number: int) -> None:
        with contextlib.ExitStack() as undo:
            try:
                listener = undo.enter_context(wildcard_socket(socket.SOCK_STREAM))
                # A keeper may still hold an earlier socket, whose filter may serve tables that have gone.
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, LISTENER_MARK)
                listener.setsockopt(socket.SOL_SOCKET, SO_ATTACH_BPF, self._filter)
                listener.bind(("", number))
                listener.listen(0)
                _prefer_second_socket(listener)
            except OSError as error:
                raise SttError(
                    f"cannot take TCP port {number} ({error.strerror}): stop the program that "
                    f"`ss -tanp sport = {number}` shows, or choose another destination port"
                ) from None
            undo.pop_all()
        with self._lock:
            self._sockets[number] = listener
        self.faults.pop(number, None)
        self.version += 1
