"""The progress display: a bar on a terminal, a line for each row elsewhere."""

from __future__ import annotations

import shutil
import time
from typing import TextIO

BAR_WIDTH = 20


class Progress:
    def __init__(self, rows: int, stream: TextIO) -> None:
        self._rows = rows
        self._stream = stream
        self._live = stream.isatty()
        self._started = time.monotonic()
        self._index = 0
        self._row = ""

    def begin_row(self, name: str) -> None:
        self._index += 1
        self._row = name
        if not self._live:
            self.note(f"[{self._index}/{self._rows}] {name}")
        self.step("setting up")

    def step(self, doing: str, done: float = 0.0) -> None:
        """Show what runs now. `done` is the finished share of the current row."""
        if not self._live:
            return
        filled = round(BAR_WIDTH * (self._index - 1 + done) / self._rows)
        minutes, seconds = divmod(int(time.monotonic() - self._started), 60)
        line = f"[{'#' * filled:.<{BAR_WIDTH}}] {minutes}:{seconds:02} {self._row}: {doing}"
        self.clear()
        self._stream.write(line[: shutil.get_terminal_size().columns - 1])
        self._stream.flush()

    def note(self, text: str) -> None:
        """Print a line that stays."""
        self.clear()
        print(text, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._live:
            self._stream.write("\r\x1b[K")
            self._stream.flush()
