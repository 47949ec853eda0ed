"""scripts/guest: run one command on a Debian release."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from ovs_stt.errors import SttError
from tools.guest.machine import JOB_FOLDER_IN_GUEST, Machine
from tools.guest.root import GUESTS, Root


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/guest", description="Run a command on a Debian release.")
    add = parser.add_argument
    add("--release", choices=GUESTS, default="12")
    add("--package", action="append", default=[], help="a further Debian package to unpack")
    add("--chroot", action="store_true", help="boot nothing: use the release's files on this kernel")
    add("--cpus", type=int, default=1)
    add("--count", action="store_true", help="let each instruction take one nanosecond of the guest's time")
    add("--folder", type=Path, action="append", default=[], help="a further folder to see, read-only")
    add("--job", type=Path, help=f"a folder that the guest may write to, as {JOB_FOLDER_IN_GUEST}")
    add("command", nargs="+", help="put -- before it")
    return parser.parse_args()


def _follow(machine: Machine) -> int:
    for line in machine.follow(machine.output):
        print(line, flush=True)
    if machine.status is None:
        raise SttError(f"the guest ended before the command did\n{machine.last_words()}")
    return machine.status


def main() -> int:
    options = _parse_arguments()
    root = Root(options.release, *options.package)
    if options.chroot:
        return subprocess.call(root.command(options.command))
    root.compile_bytecode()
    with tempfile.TemporaryDirectory(prefix="stt-guest-") as scratch:
        job = (options.job or Path(scratch)).resolve()
        job.mkdir(parents=True, exist_ok=True)
        folders = [folder.absolute() for folder in options.folder]
        machine = Machine(
            root, job, options.command, cpus=options.cpus, folders=folders, count_instructions=options.count
        )
        try:
            return _follow(machine)
        finally:
            machine.stop()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SttError as error:
        sys.exit(f"scripts/guest: {error}")
