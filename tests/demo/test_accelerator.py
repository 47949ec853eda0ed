"""The demo's scene, as a newcomer runs it."""

import re
import subprocess

import pytest

from ovs_stt.lab import STT_COMMAND


@pytest.mark.guest
@pytest.mark.optin
@pytest.mark.timeout(900)
def test_the_scene_shows_the_speed_before_and_after():
    done = subprocess.run([*STT_COMMAND, "demo", "accelerator"], capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^ +\d+\.\d+ Gbit/s$", done.stdout, re.M)) == 2
    assert "ok: the stream went as STT" in done.stdout
