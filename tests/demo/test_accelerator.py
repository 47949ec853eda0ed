"""The demo's first scene, as a newcomer runs it."""

import re

from ovs_stt.cli.demo import SCENES
from tests.bench.support import ovs_stt


def test_the_first_scene_shows_the_speed_before_and_after():
    done = ovs_stt("demo", next(iter(SCENES)))
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^ +\d+\.\d+ Gbit/s$", done.stdout, re.M)) == 2
    assert "a,b# ovs-stt run --accelerate 192.0.2.0/24" in done.stdout
    assert "ok: the stream went as STT" in done.stdout
