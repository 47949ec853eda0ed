"""What can be wrong with a host. The kinds are public: they label a metric."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Final, NamedTuple

_MAX_NAMED: Final = 5


class Kind(StrEnum):
    NOT_CONNECTED = auto()
    UNLISTED = auto()
    DUPLICATE_DPID = auto()
    CONTROLLERS_DISAGREE = auto()
    FLOWS_REFUSED = auto()
    DATABASE_UNREACHABLE = auto()
    BRIDGE_SETTINGS = auto()
    STT_PORT = auto()
    TUNNEL_DOWN = auto()
    WRONG_ADDRESS = auto()
    PORT_MISSING = auto()
    PORT_REFUSED = auto()
    MAC_UNKNOWN = auto()
    VIOLATION = auto()
    LIMIT_REACHED = auto()
    SWITCH_REFUSED = auto()
    KEY_HELD = auto()
    FLOWS_SHADOWED = auto()


class Problem(NamedTuple):
    kind: Kind
    # The same for as long as the problem lasts, because each new text is logged.
    text: str
    port: str | None = None


def name_some(names: Sequence[str]) -> str:
    rest = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {rest} more" if rest > 0 else "")
