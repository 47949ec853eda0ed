"""`ovs-stt show`: ports, peers, keys, counters and drops."""

from __future__ import annotations

import argparse
import json

from ovs_stt.daemon.client import call, fetch_report
from ovs_stt.ovs.rundir import find_rundir


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("port", nargs="?", metavar="NAME", help="show only this port")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--brief", action="store_true", help="print one line for each port")
    form.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.json:
        print(json.dumps(fetch_report(find_rundir(), args.port), indent=2))
    else:
        command = "stt/show-brief" if args.brief else "stt/show"
        print(call(find_rundir(), command, *([] if args.port is None else [args.port])), end="")
    return 0
