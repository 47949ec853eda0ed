"""The daemon's log: Open vSwitch's line format and level names, with a rate limit."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, TextIO

from ovs_stt.errors import SttError

BURST_LINES: Final = 20
SECONDS_PER_LINE: Final = 5

_PACKAGE: Final = "ovs_stt"
# The modules of `vlog/set`, whose names are public, and the packages that log under each.
_MODULES: Final = {
    "cli": ("cli", "daemon"),
    "engine": ("engine", "linux"),
    "vport": ("vport", "wide_keys", "relay", "ovs"),
}
_LEVELS: Final = {
    "off": logging.CRITICAL + 1,
    "emer": logging.CRITICAL,
    "err": logging.ERROR,
    "warn": logging.WARNING,
    "info": logging.INFO,
    "dbg": logging.DEBUG,
}


@dataclass
class _Allowance:
    lines: float
    updated: float
    dropped: int = 0


class RateLimitedHandler(logging.Handler):
    """Limits each logging call in the source apart, so that a flood of one message hides no other."""

    def __init__(self, stream: TextIO, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__()
        self._stream = stream
        self._clock = clock
        self._sequence = itertools.count(1)
        self._allowances: dict[tuple[str, int], _Allowance] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = self._clock()
        allowance = self._allowances.setdefault(
            (record.pathname, record.lineno), _Allowance(BURST_LINES, now)
        )
        allowance.lines = min(BURST_LINES, allowance.lines + (now - allowance.updated) / SECONDS_PER_LINE)
        allowance.updated = now
        # Whoever asks for debugging wants every step.
        if record.levelno > logging.DEBUG:
            if allowance.lines < 1:
                allowance.dropped += 1
                return
            allowance.lines -= 1
        try:
            if allowance.dropped:
                self._write(record, f"dropped {allowance.dropped} messages like the next one")
                allowance.dropped = 0
            self._write(record, self.format(record))
        except Exception:
            self.handleError(record)

    def _write(self, record: logging.LogRecord, text: str) -> None:
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z"
        package = record.name.removeprefix(f"{_PACKAGE}.").partition(".")[0]
        module = next((name for name, packages in _MODULES.items() if package in packages), package)
        self._stream.write(
            f"{stamp}|{next(self._sequence):05}|{module}|{_level_name(record.levelno)}|{text}\n"
        )
        self._stream.flush()


def start_logging(stream: TextIO) -> None:
    logging.getLogger().addHandler(RateLimitedHandler(stream))
    logging.captureWarnings(True)
    set_levels("info")


def list_levels() -> str:
    """`vlog/list`."""
    rows = [f"{'':17}console", f"{'':17}-------"]
    rows += [f"{module:17}{_level_name(_loggers(module)[0].level):>7}" for module in _MODULES]
    return "\n".join(rows) + "\n"


def set_levels(*specs: str) -> str:
    """`vlog/set`. Each spec is a module, a destination and a level, in any order and each optional."""
    changes: dict[str, int] = {}
    for spec in specs or ("any",):
        words = spec.lower().replace(":", " ").replace(",", " ").split()
        for word in words:
            if word not in (*_MODULES, *_LEVELS, "any", "console"):
                raise SttError(
                    f'no module, destination or level "{word}": the modules are {", ".join(_MODULES)}, '
                    f"the destination is console, and the levels are {', '.join(_LEVELS)}"
                )
        levels = [_LEVELS[word] for word in words if word in _LEVELS] or [logging.DEBUG]
        if len(levels) > 1:
            raise SttError(f'"{spec}" names more than one level')
        modules = [word for word in words if word in _MODULES] or list(_MODULES)
        changes |= dict.fromkeys(modules, levels[0])
    for module, level in changes.items():
        for logger in _loggers(module):
            logger.setLevel(level)
    return ""


def _loggers(module: str) -> list[logging.Logger]:
    return [logging.getLogger(f"{_PACKAGE}.{package}") for package in _MODULES[module]]


def _level_name(level: int) -> str:
    return next((name for name, floor in _LEVELS.items() if level >= floor), "dbg").upper()
