"""What reaches the operator as one message, without a traceback: errors, and the daemon's lasting faults."""

from __future__ import annotations

import enum
from typing import NamedTuple


class SttError(Exception):
    """A failure whose text names the cause and the remedy."""


class FaultCode(enum.StrEnum):
    """What a fault concerns. Programs read this, and never the message."""

    NEEDS_RESTART = "needs_restart"
    ENGINE = "engine"
    FIREWALL = "firewall"
    ACCELERATOR = "accelerator"
    PORTS = "ports"
    RELAY = "relay"
    KEEPER = "keeper"
    WIDE_KEYS = "wide_keys"
    WIDE_TUN_ID = "wide_tun_id"


class Fault(NamedTuple):
    code: FaultCode
    message: str
