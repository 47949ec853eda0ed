"""A kernel is judged by what it has, whatever its version says."""

import gzip
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from ovs_stt.errors import SttError
from ovs_stt.lab.daemon import STT_COMMAND
from ovs_stt.linux import features

LOCK = "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK"


@pytest.fixture
def pose_as(tmp_path, monkeypatch):
    """Takes a release, and names to take from this kernel's BTF or add to it."""
    btf = Path("/sys/kernel/btf/vmlinux").read_bytes()
    monkeypatch.setattr(features, "_BTF", tmp_path / "vmlinux")
    monkeypatch.setattr(features, "_BOOT", tmp_path)
    monkeypatch.setattr(features, "_BUILT_IN_CONFIG", tmp_path / "config.gz")

    def pose(release, without="nothing_of_the_kind", adding=""):
        changed = btf.replace(f"\0{without}\0".encode(), f"\0{without}_other\0".encode())
        (tmp_path / "vmlinux").write_bytes(changed + f"\0{adding}\0".encode())
        monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release))

    return pose


@pytest.mark.parametrize(
    ("name", "words"),
    [("BPF_FUNC_loop", "bpf_loop"), ("local_ipv4", "local address"), ("BPF_F_TUNINFO_FLAGS", "flags of")],
)
def test_an_old_number_is_accepted_and_a_missing_feature_is_named(pose_as, name, words):
    pose_as("5.14.0-570.el9.x86_64")
    features.check_kernel()
    pose_as("7.0.0", without=name)
    with pytest.raises(SttError, match=f"7.0.0, lacks the [^,]*{words}[^,]*: boot"):
        features.check_kernel()


@pytest.mark.parametrize("place", ["boot", "proc"])
@pytest.mark.parametrize(
    ("release", "config", "safe"),
    [
        ("6.1.0-rt", "", True),
        ("5.14.0-rt", f"# {LOCK} is not set", False),
        ("6.18.0-rt", f"{LOCK}=y", True),
        ("6.18.0-rt", f"# {LOCK} is not set", False),
        ("8.0.0-rt", "", False),
    ],
)
def test_a_real_time_kernel_must_lock_its_softirqs(pose_as, tmp_path, place, release, config, safe):
    pose_as(release, adding="softirq_ctrl")
    with pytest.raises(SttError, match=f"provide .*config-{release}"):
        features.check_kernel()
    text = f"CONFIG_PREEMPT_RT=y\n{config}\n".encode()
    if place == "boot":
        (tmp_path / f"config-{release}").write_bytes(text)
    else:
        (tmp_path / "config.gz").write_bytes(gzip.compress(text))
    if safe:
        features.check_kernel()
    else:
        with pytest.raises(SttError, match=f"built with {LOCK}=y"):
            features.check_kernel()


def test_missing_capabilities_are_named(make_lab):
    (host,) = make_lab(hosts=1).hosts
    result = host.run(
        "setpriv", "--bounding-set=-sys_admin,-perfmon,-net_raw", *STT_COMMAND, "run", check=False
    )
    assert result.returncode == 1
    assert "lacks CAP_NET_RAW, CAP_PERFMON:" in result.stderr
