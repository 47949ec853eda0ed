"""A Python environment with Ryu 4.34, made by the commands that the manual prints and then kept."""

import re
import shutil
import sys
import sysconfig
import zlib
from pathlib import Path

from ovs_stt.lab.process import run_command

CHECKOUT = Path(__file__).resolve().parents[2]
_PACKAGES = {"ovs_stt": "ovs_stt", "ovs_stt_controller": "controller"}


def printed(language, part):
    """The one block of docs/ryu.md that holds `part`."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (CHECKOUT / "docs/ryu.md").read_text(), re.M | re.S)
    (block,) = [block for block in blocks if part in block]
    return block


def find_ryu_manager(cache):
    """Builds the environment in the folder `cache` unless it is there already."""
    recipe = printed("sh", "prepare_ryu")
    # An environment cannot move, nor change its Python.
    identity = (cache, sys.version, recipe, (CHECKOUT / "setup.cfg").read_text())
    folder = cache / f"{zlib.crc32(repr(identity).encode()):08x}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        # A copy, since pip builds in the folder that it installs from.
        left_out = shutil.ignore_patterns(".*", "build", "dist", "ryu", "tests", "*.egg-info")
        shutil.copytree(CHECKOUT, folder, ignore=left_out)
        run_command(["env", "-C", str(folder), "sh", "-ec", recipe], timeout=800)
        (folder / "complete").touch()
    else:
        # What was installed then may be out of date.
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder / "ryu")}))
        for package, source in _PACKAGES.items():
            shutil.rmtree(packages / package)
            shutil.copytree(CHECKOUT / source, packages / package)
    return folder / "ryu/bin/ryu-manager"
