"""The first release, built from the repository's history, to upgrade from."""

import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.guest.root import Root

COMMIT = "fd23a72"
_CHECKOUT = Path(__file__).parents[2]
# For $PYTHONPATH.
FOLDER = _CHECKOUT / ".cache" / f"released-{COMMIT}"


def build():
    if FOLDER.exists():
        return
    FOLDER.parent.mkdir(exist_ok=True)
    # The tests run as root, in a checkout that may be a user's.
    git = ["git", "-c", f"safe.directory={_CHECKOUT}", "-C", _CHECKOUT]
    source = subprocess.check_output([*git, "archive", COMMIT, "ovs_stt"])
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        subprocess.run(["tar", "-xC", tree], input=source, check=True)
        command = [sys.executable, "-I", str(tree / "ovs_stt/engine/bpf/build.py")]
        # That release was for Debian 12. Linux 6.1 refuses its engine as Debian 13's clang builds it.
        if platform.freedesktop_os_release().get("VERSION_CODENAME") != "bookworm":
            command = Root("12", "clang", "libbpf-dev", "linux-libc-dev").command(command)
        subprocess.run(command, check=True)
        tree.rename(FOLDER)
