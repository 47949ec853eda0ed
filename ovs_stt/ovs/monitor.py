"""Keeps a copy of some columns of the switch's database, as an ordinary client of it."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final

from ovs_stt.ovs.jsonrpc import Framer, Json, ProtocolError
from ovs_stt.ovs.rundir import DATABASE_SOCKET, connect

DATABASE: Final = "Open_vSwitch"
_RECONNECT_SECONDS: Final = 1.0


class Monitor:
    def __init__(self, rundir: Path, columns: Mapping[str, Sequence[str]]) -> None:
        self._socket_path = rundir / DATABASE_SOCKET
        self._columns = columns
        # Rows by table and UUID. They stay while the database is away.
        self.tables: dict[str, dict[str, Json]] = {table: {} for table in columns}
        # Set after each change. The reader clears it.
        self.changed = asyncio.Event()

    async def run(self) -> None:
        """Waits for a database that is not there, for as long as it takes."""
        while True:
            with contextlib.suppress(OSError, ProtocolError):
                await self._follow()
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _follow(self) -> None:
        """Returns when the connection or its monitor ends."""
        wanted = {table: {"columns": columns} for table, columns in self._columns.items()}
        framer = Framer()
        reader, writer = await asyncio.open_unix_connection(sock=connect(self._socket_path))
        with contextlib.closing(writer):
            writer.write(
                json.dumps({"id": 0, "method": "monitor", "params": [DATABASE, None, wanted]}).encode()
            )
            while data := await reader.read(1 << 16):
                for message in framer.feed(data):
                    match message.body:
                        case {"result": dict(changes)}:
                            self.tables = {table: {} for table in self._columns}
                            self._apply(changes)
                        case {"method": "update", "params": [_, changes]}:
                            self._apply(changes)
                        case _:
                            return

    def _apply(self, changes: Json) -> None:
        for table, rows in changes.items():
            for uuid, change in rows.items():
                if "new" in change:
                    self.tables[table][uuid] = change["new"]
                else:
                    self.tables[table].pop(uuid, None)
        self.changed.set()
