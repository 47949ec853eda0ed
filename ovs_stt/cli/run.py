"""`ovs-stt run`: the daemon, in the foreground."""

from __future__ import annotations

import argparse
import signal
import sys

from ovs_stt.daemon.options import add_options
from ovs_stt.daemon.pidfile import own_rundir
from ovs_stt.ovs.rundir import find_rundir


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The daemon finds Open vSwitch through OVS_RUNDIR, and keeps its own sockets there. "
        "Ports go on forwarding when it stops; `ovs-stt cleanup` removes them."
    )
    add_options(parser)


def run(args: argparse.Namespace) -> int:
    rundir = find_rundir()
    # Until the daemon sets its own handler, this takes the pidfile away with us.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with own_rundir(rundir):
        # Imported with the pidfile in place, so that clients already know to wait for us.
        import asyncio

        from ovs_stt.daemon.service import Daemon

        asyncio.run(
            Daemon(rundir, args.accelerate, args.allow, args.underlay, args.no_relay).run(args.metrics)
        )
    return 0
