"""`ovs-stt install`: runs the daemon or the controller under systemd, and points the switch at the relay."""

from __future__ import annotations

import argparse
import shlex
import sys
from pathlib import Path

from ovs_stt.daemon.setting import SETTING, parse_networks
from ovs_stt.errors import SttError
from ovs_stt.install import command, options, plan
from ovs_stt.install.change import ControllerChange, HostChange, Wishes
from ovs_stt.install.files import Tree, is_ours

_ACCELERATE = "--accelerate="


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The first install restarts Open vSwitch once, keeping its flows; with --no-relay it touches nothing "
        "of Open vSwitch. Run it again to change an option: those that you do not name stay as they are. "
        "`--accelerate off` ends the acceleration."
    )
    command.add_arguments(parser)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--reset", action="store_true", help="forget the options of earlier installs")
    mode.add_argument(
        "--upgrade",
        action="store_true",
        help="move the installed services to this copy of ovs-stt; starts none, and leaves the switch alone",
    )
    mode.add_argument(
        "--controller",
        type=Path,
        metavar="FILE",
        help="set up only the controller, with this file; leaves the daemon and the switch alone",
    )
    options.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    for_daemon = args.run_options
    if for_daemon and (args.controller or args.upgrade):
        raise SttError(
            f"{'--controller' if args.controller else '--upgrade'} takes no options for the daemon; "
            f"give those in a command of their own: ovs-stt install {shlex.join(for_daemon)}"
        )
    if args.upgrade:
        _upgrade(args)
    elif args.controller:
        _install_controller(args)
    else:
        _install_daemon(args)
    if Path(plan.program()[0]).stat().st_uid != 0:
        _warn("root will run a program that another user can change; install ovs-stt as root, as in /opt")
    return 0


def _install_daemon(args: argparse.Namespace) -> None:
    given = [word for word in args.run_options if not word.startswith(_ACCELERATE)]
    networks = _accelerated_networks(args.run_options)
    chosen: list[str] = []

    def wanted(root: Path) -> Tree:
        installed = [] if args.reset else plan.installed_options(root)
        # With the relay the networks are a setting in the database, and otherwise an option of the unit.
        if networks is not None and plan.NO_RELAY in (*installed, *given):
            installed = [word for word in installed if not word.startswith(_ACCELERATE)]
            installed += [f"{_ACCELERATE}{networks}"] * bool(networks)
        elif networks is not None and args.root:
            raise SttError(
                "--accelerate is a setting in Open vSwitch's database, and --root changes only files; "
                f"add {plan.NO_RELAY}, or once the host runs, set other_config:{SETTING}"
            )
        chosen.extend(options.merge(installed, given))
        return plan.installation(root, chosen)

    files = command.change_host(args, HostChange, wanted, Wishes(args.upgrade, networks))
    print(f"The daemon's command: {shlex.join([*plan.program(), 'run', *chosen])}")
    if files[plan.SCRIPT] and not files[plan.SWITCH_DROP_IN] and not args.upgrade:
        _warn(f"found no {plan.SWITCH}; if you add Open vSwitch later, run `ovs-stt install` again")


def _accelerated_networks(words: list[str]) -> str | None:
    """Empty for `off`, and None if the option is not among the words."""
    values = [word.removeprefix(_ACCELERATE) for word in words if word.startswith(_ACCELERATE)]
    if not values:
        return None
    text = ",".join(values)
    try:
        return "" if text.strip().lower() == "off" else ",".join(map(str, parse_networks(text)))
    except SttError as error:
        raise SttError(f"--accelerate: {error}") from None


def _install_controller(args: argparse.Namespace) -> None:
    from ovs_stt_controller.config import load_config

    file = args.controller.absolute()
    # Below another root, the path is one of that system's, and the file may come later.
    if not args.root:
        load_config(file)
    command.change_host(args, ControllerChange, lambda _: plan.controller_installation(file), Wishes())


def _upgrade(args: argparse.Namespace) -> None:
    def controller(root: Path) -> Tree:
        return plan.controller_installation(plan.installed_controller_file(root))

    root = command.find_root(args)
    has_daemon, has_controller = is_ours(root, plan.UNIT), is_ours(root, plan.CONTROLLER_UNIT)
    if not has_daemon and not has_controller:
        raise SttError("nothing is installed that could be upgraded; run `ovs-stt install` without --upgrade")
    if has_daemon:
        _install_daemon(args)
    if has_controller:
        command.change_host(args, ControllerChange, controller, Wishes(upgrade=True))


def _warn(message: str) -> None:
    print(f"ovs-stt: warning: {message}", file=sys.stderr)
