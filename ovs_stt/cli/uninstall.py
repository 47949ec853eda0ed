"""`ovs-stt uninstall`: undoes `install`."""

from __future__ import annotations

import argparse

from ovs_stt.install import command
from ovs_stt.install.change import ControllerChange, HostChange, Wishes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every STT tunnel stops, and Open vSwitch restarts once, keeping its flows."
    command.add_arguments(parser)
    parser.add_argument(
        "--controller",
        action="store_true",
        help="remove only the controller's service; tunnels, flows and its file stay",
    )


def run(args: argparse.Namespace) -> int:
    kind = ControllerChange if args.controller else HostChange
    command.change_host(args, kind, lambda root: dict.fromkeys(kind.PATHS), Wishes())
    return 0
