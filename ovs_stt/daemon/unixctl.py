"""The control socket, which speaks the JSON-RPC dialect of `ovs-appctl`.

The `ovs` library's server is not used: it bounds neither clients nor messages, and an argument that its
`set-options` command does not know ends the process.
"""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from ovs_stt.daemon.server import MAX_REQUEST_BYTES, Client
from ovs_stt.errors import SttError
from ovs_stt.ovs.jsonrpc import Framer, ProtocolError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    # Takes the arguments as strings, and returns the text to print.
    handler: Callable[..., str]
    usage: str = ""
    # Whether it may wait for the engine, and so must run off the event loop.
    blocks: bool = False
    # Awaited first, on the event loop. It may raise an SttError.
    prepare: Callable[[], Awaitable[None]] | None = None


async def handle_connection(commands: Mapping[str, Command], client: Client) -> None:
    framer = Framer(MAX_REQUEST_BYTES)
    while data := await client.receive():
        for message in framer.feed(data):
            request = message.body
            if not request.get("method") or request.get("id") is None:
                raise ProtocolError("a message is not a request")
            reply = {"id": request["id"], "result": None, "error": None}
            try:
                reply["result"] = await _execute(commands, request["method"], request.get("params", []))
            except SttError as error:
                reply["error"] = f"{error}\n"
            await client.send(json.dumps(reply).encode())


async def _execute(commands: Mapping[str, Command], name: str, arguments: list[object]) -> str:
    log.debug("command %s %s", name, arguments)
    command = commands.get(name)
    if command is None:
        raise SttError(f'"{name}" is not a valid command: "list-commands" lists them')
    if not all(isinstance(argument, str) for argument in arguments):
        raise SttError(f'the arguments of "{name}" must be strings')
    try:
        inspect.signature(command.handler).bind(*arguments)
    except TypeError:
        raise SttError(f"usage: {name} {command.usage}".rstrip()) from None
    try:
        if command.prepare:
            await command.prepare()
        if command.blocks:
            return await asyncio.to_thread(command.handler, *arguments)
        return command.handler(*arguments)
    except SttError:
        raise
    except Exception as error:
        # The switch depends on this process, so a fault in one command must not end it.
        log.exception("%s failed", name)
        raise SttError(f"{name} failed ({error!r}): the daemon's log has the details") from None
