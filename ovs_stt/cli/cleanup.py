"""`ovs-stt cleanup`: removes what a stopped daemon left in place."""

from __future__ import annotations

import argparse
import contextlib

from ovs_stt.daemon.pidfile import own_rundir
from ovs_stt.ovs.rundir import find_rundir


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every tunnel stops. Rows of type stt stay in the database, for the next daemon."


def run(args: argparse.Namespace) -> int:
    from ovs_stt import engine, vport

    rundir = find_rundir()
    with contextlib.ExitStack() as stack:
        # The lock keeps a daemon from starting while we remove its state.
        stale_sockets = stack.enter_context(own_rundir(rundir)) if rundir.exists() else []
        # The engine goes first: it refuses if a daemon with another run directory uses it.
        removed = [*engine.cleanup(), *vport.cleanup(rundir), *map(str, stale_sockets)]
    print("\n".join(f"removed {item}" for item in removed) or "nothing to remove")
    return 0
