"""Moves frames: the eBPF programs, their tables, the devices and the slow path. Knows nothing of OVS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ovs_stt.engine.tables.drops import DROP_REASONS

if TYPE_CHECKING:
    from ovs_stt.engine.core import Engine, cleanup

__all__ = ["DROP_REASONS", "Engine", "cleanup"]


def __getattr__(name: str) -> object:
    # Commands that only talk to the daemon should not pay for importing pyroute2.
    if name not in __all__:
        raise AttributeError(name)
    from ovs_stt.engine import core

    return getattr(core, name)
