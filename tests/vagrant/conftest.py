import os
import subprocess
from pathlib import Path

import pytest

from tests.vagrant.rig import VAGRANT_DIRECTORY, Rig


@pytest.fixture(scope="session")
def rig(tmp_path_factory):
    """The Vagrant lab, up and provisioned."""
    box = os.environ.get("OVS_STT_BOX_FILE")
    if not box:
        directory = tmp_path_factory.mktemp("box")
        subprocess.run([VAGRANT_DIRECTORY / "box/make", directory], check=True)
        box = directory / "lab.box"
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        rig.run("vagrant", "box", "add", "--name", rig.environment["OVS_STT_BOX"], Path(box).resolve())
        rig.run("vagrant", "up")
        rig.learn_addresses()
        yield rig
