"""The entry point: finds the subcommand, and turns failures into one message."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Collection, Sequence
from typing import Final

from ovs_stt import __version__
from ovs_stt.errors import SttError

PROGRAM: Final = "ovs-stt"

# Each is a module of this package, with `configure(parser)` and `run(args)`.
COMMANDS: Final = {
    "run": "run the daemon in the foreground",
    "link": "add or delete an STT device, without Open vSwitch",
    "show": "show ports, peers, keys, counters and drops",
    "doctor": "find out why a tunnel is silent or slow",
    "cleanup": "remove everything that a stopped daemon left in place",
    "decode": "decode the STT in a pcap or pcapng file",
    "demo": "build hosts in network namespaces and show STT at work",
    "bench": "measure STT against the bare link and VXLAN",
    "controller": "run the OpenFlow controller for tenant networks",
    "join": "hand a bridge of this host to the controller",
    "install": "run the daemon or the controller as a systemd service",
    "uninstall": "undo `install`",
    "completion": "print a completion script for a shell",
}


def build_parser(load: Collection[str]) -> argparse.ArgumentParser:
    """Lists every command, but imports only those in `load`: some take long to import."""
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="STT tunnels for a stock Open vSwitch on a stock Linux kernel.",
        epilog=f"`{PROGRAM} COMMAND --help` describes one command.",
    )
    parser.add_argument("-V", "--version", action="version", version=f"{PROGRAM} {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in load:
            module = importlib.import_module(f"ovs_stt.cli.{name}")
            module.configure(command)
            command.set_defaults(run_command=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = build_parser(load=words[:1]).parse_args(words or ["--help"])
        status: int = args.run_command(args)
        # A closed pipe must show here, not while the interpreter shuts down.
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (SttError, OSError) as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        return 1
    return status
