"""Version 0.1.0, to upgrade from. setup.py runs this too, so it uses only the standard library."""

import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "9d7d5f1"
_CHECKOUT = Path(__file__).parents[2]
# For $PYTHONPATH.
FOLDER = _CHECKOUT / ".cache" / f"released-{COMMIT}"
_INSTALLABLE = ("ovs_stt", "controller", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.*")


def archive():
    """The path of its sources. An sdist brings the file, and a clone makes it from its history."""
    path = Path(__file__).with_name(f"released-{COMMIT}.tar.gz")
    if not path.exists():
        # The tests run as root, in a checkout that may be a user's.
        git = ["git", "-c", f"safe.directory={_CHECKOUT}", "-C", _CHECKOUT]
        result = subprocess.run(
            [*git, "archive", "--format=tar.gz", COMMIT, *_INSTALLABLE], capture_output=True
        )
        if result.returncode:
            raise OSError(f"this clone lacks commit {COMMIT}, the last release: run `git fetch --unshallow`")
        path.write_bytes(result.stdout)
    return path


def build():
    if not FOLDER.exists():
        _unpack()
    # The name under which it is installed.
    if not (controller := FOLDER / "ovs_stt_controller").is_symlink():
        controller.symlink_to("controller")


def _unpack():
    FOLDER.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER.parent) as scratch:
        tree = Path(scratch, "tree")
        tree.mkdir()
        subprocess.run(["tar", "-xC", tree, "-f", archive()], check=True)
        subprocess.run([sys.executable, "-I", tree / "ovs_stt/engine/bpf/build.py"], check=True)
        tree.rename(FOLDER)
