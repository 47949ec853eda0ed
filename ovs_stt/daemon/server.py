"""Serves the control socket or the metrics socket in a way that no client can hold up.

A client gets one reply at a time. Where there are too many, the one that has been quiet longest makes room.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Final

from ovs_stt.ovs.jsonrpc import ProtocolError
from ovs_stt.relay.listener import accept

MAX_CLIENTS: Final = 64
MAX_REQUEST_BYTES: Final = 65536

log = logging.getLogger(__name__)


class Client:
    def __init__(
        self, connection: socket.socket, handle_connection: Callable[[Client], Awaitable[None]]
    ) -> None:
        self.last_heard = time.monotonic()
        self._connection = connection
        self.task = asyncio.create_task(self._serve(handle_connection))
        self.task.add_done_callback(lambda _: connection.close())

    async def _serve(self, handle_connection: Callable[[Client], Awaitable[None]]) -> None:
        try:
            with contextlib.suppress(OSError):
                await handle_connection(self)
        except ProtocolError as error:
            log.warning("hanging up on a client: %s", error)
        except Exception:
            log.exception("cannot answer a client")

    async def receive(self) -> bytes:
        """Empty once the client has closed its side."""
        # Neither socket call lets other tasks run unless it has to wait.
        await asyncio.sleep(0)
        data = await asyncio.get_running_loop().sock_recv(self._connection, 4096)
        self.last_heard = time.monotonic()
        return data

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._connection, data)


async def serve(listener: socket.socket, handle_connection: Callable[[Client], Awaitable[None]]) -> None:
    clients: list[Client] = []
    try:
        while True:
            connection = await accept(listener)
            clients = [client for client in clients if not (client.task.done() or client.task.cancelling())]
            if len(clients) >= MAX_CLIENTS:
                log.warning("more than %d clients: hanging up on the one quiet for longest", MAX_CLIENTS)
                min(clients, key=lambda client: client.last_heard).task.cancel()
            clients.append(Client(connection, handle_connection))
    finally:
        for client in clients:
            client.task.cancel()
