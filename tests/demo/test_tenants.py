import subprocess

from ovs_stt.lab import STT_COMMAND


def test_the_tenants_scene_confirms_its_claims():
    done = subprocess.run([*STT_COMMAND, "demo", "tenants"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line for line in done.stdout.splitlines() if line.startswith("ok: ")] == [
        "ok: b-red0 answered, and b-blue0 saw nothing",
        "ok: b-blue0 answered, and b-red0 saw nothing",
        "ok: none of it reached c",
        "ok: that needed no controller",
    ]
