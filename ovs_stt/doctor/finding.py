"""What a check has to say."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# What `ovs-stt show --json` prints, and one of its ports.
Report = Mapping[str, Any]
Port = Mapping[str, Any]


class Level(enum.StrEnum):
    OK = "ok"
    # Worth knowing, but nothing is wrong.
    NOTE = "note"
    # Traffic is slow, exposed or in doubt.
    WARNING = "warning"
    # Traffic is lost.
    ERROR = "error"


@dataclass(frozen=True)
class Finding:
    level: Level
    # A stable name for scripts.
    id: str
    message: str
    # A shell command. Capitals in it stand for what only the operator knows.
    fix: str | None = None
    # Of a finding about the path to one peer.
    peer: str | None = None


def passed(message: str) -> Finding:
    return Finding(Level.OK, "ok", message)
