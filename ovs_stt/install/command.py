"""What `install` and `uninstall` have in common."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

from ovs_stt.errors import SttError
from ovs_stt.install import plan, systemd
from ovs_stt.install.change import FileChange, ServiceChange, Wishes
from ovs_stt.install.files import Tree, read_tree


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="show the changes, and make none")
    parser.add_argument(
        "--root",
        type=Path,
        metavar="DIR",
        help="change only files, below DIR, and no service; with /, they take effect at the next boot",
    )


def find_root(args: argparse.Namespace) -> Path:
    root: Path = args.root or Path("/")
    if not root.is_dir():
        raise SttError(f"{root} is not a directory; --root takes the top of a system's file tree")
    return root


def change_host(
    args: argparse.Namespace,
    kind: type[ServiceChange],
    wanted: Callable[[Path], Tree],
    wishes: Wishes,
) -> Tree:
    """`wanted` gets the root directory and gives the files that should be there, which are also returned."""
    root = find_root(args)
    if not args.root and not args.dry_run:
        _check_host()
    with _exclusive(root):
        old, new = read_tree(root, kind.PATHS), wanted(root)
        if wishes.upgrade:
            # A unit that was disabled stays so, and a switch that was added since is left alone.
            new = {path: content if old[path] else None for path, content in new.items()}
        change = FileChange(root, old, new) if args.root else kind(root, old, new, systemd.Systemd(), wishes)
        lines = change.describe(with_text=args.dry_run)
        if not args.dry_run:
            with _uninterrupted():
                change.apply()
    print("\n".join(lines) or "nothing to change")
    if args.dry_run:
        print("This was a dry run: nothing was changed.")
    return new


def _check_host() -> None:
    if os.geteuid() != 0:
        raise SttError("this changes system services: run it as root, or look first with --dry-run")
    if not systemd.is_running():
        raise SttError(
            "systemd is not running on this host: have your init system start `ovs-stt run` and then "
            f"`ovs-vswitchd unix:{plan.RUNDIR}/stt.sock`, or use --root to change only files"
        )


@contextlib.contextmanager
def _exclusive(root: Path) -> Iterator[None]:
    units = root / plan.UNIT.parent.relative_to("/")
    descriptor = os.open(units if units.is_dir() else root, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SttError(
                "another `ovs-stt install` or `uninstall` is at work; wait for it to end"
            ) from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Restarting the switch may cut the very SSH session that asked for it.

    The commands that we start inherit the mask, and each has a time limit.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
