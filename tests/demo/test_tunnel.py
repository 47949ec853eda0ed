"""The demo's second scene, as a newcomer runs it."""

import io
import re
from pathlib import Path

import pytest

from ovs_stt.demo.stage import Stage
from ovs_stt.errors import SttError
from tests.bench.support import ovs_stt


def test_the_tunnel_scene_shows_all_it_promises_and_cleans_up():
    done = ovs_stt("demo", "tunnel")
    assert done.returncode == 0, done.stdout + done.stderr
    shown = done.stdout
    port = "ovs-vsctl add-port br0 stt0 -- set interface stt0 type=stt options:remote_ip=192.0.2.2"
    assert f"a# {port} options:key=0x1122334455667788" in shown
    assert "3 received" in shown
    sent, received = re.findall(r"\b[0-9a-f]{64}\b", shown)
    assert sent == received
    assert "ok: the segment carries all 64 bits of the key" in shown
    for profile in ("tso", "wire", "split"):
        _bare, vxlan, stt, ratio = map(float, re.search(rf"^ +{profile} +(\d.*)$", shown, re.M)[1].split())
        assert ratio == pytest.approx(stt / vxlan, rel=0.1, abs=0.01)
    lab = re.search(r"stt-lab-\w+", shown)[0]
    assert not Path("/tmp", lab).exists() and not list(Path("/run/netns").glob(f"{lab}-*"))


def test_a_false_claim_stops_the_demo():
    stream = io.StringIO()
    with pytest.raises(SttError, match="the hashes are equal"):
        Stage(stream).confirm(False, "the hashes are equal")
    assert stream.getvalue() == ""
