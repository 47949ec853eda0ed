"""Version 0.1.0, built from the repository's history, to upgrade from."""

import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "9d7d5f1"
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
        subprocess.run([sys.executable, "-I", tree / "ovs_stt/engine/bpf/build.py"], check=True)
        tree.rename(FOLDER)
