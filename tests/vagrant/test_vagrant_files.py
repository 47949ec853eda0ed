"""What can be checked of the Vagrant lab without starting it."""

import os
import subprocess

import pytest

from tests.vagrant.rig import VAGRANT_DIRECTORY

CHECKOUT = VAGRANT_DIRECTORY.parent


def vagrant(tmp_path, *words, **settings):
    environment = {
        "PATH": os.defpath,
        "HOME": str(tmp_path),
        "VAGRANT_DOTFILE_PATH": str(tmp_path / "machines"),
        "VAGRANT_CHECKPOINT_DISABLE": "1",
        **settings,
    }
    # Private namespaces keep Vagrant from a libvirtd or a network that this machine may have.
    command = [
        "unshare",
        "--net",
        "--mount",
        "sh",
        "-ec",
        'mount -t tmpfs tmpfs /run; exec vagrant "$@"',
        "-",
    ]
    return subprocess.run(
        [*command, *words], cwd=VAGRANT_DIRECTORY, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ([], {"VAGRANT_DEFAULT_PROVIDER": "libvirt", "OVS_STT_HOSTS": "3", "OVS_STT_BOX": "local"}),
        (["--ignore-provider"], {}),
    ],
    ids=["libvirt", "any-provider"],
)
def test_the_vagrantfile_is_valid(tmp_path, words, settings):
    result = vagrant(tmp_path, "validate", *words, **settings)
    assert result.returncode == 0, result.stderr
    assert "validated successfully" in result.stdout


def test_a_lab_of_one_host_is_refused(tmp_path):
    result = vagrant(tmp_path, "validate", "--ignore-provider", OVS_STT_HOSTS="1")
    assert result.returncode != 0
    assert "OVS_STT_HOSTS must be a whole number from 2 to 50" in result.stderr


def test_the_scripts_pass_shellcheck():
    scripts = [
        path
        for folder in ("vagrant", "packaging", "ovs_stt/install", "tests/install")
        for path in (CHECKOUT / folder).rglob("*")
        if path.is_file() and (path.suffix == ".sh" or path.read_bytes().startswith(b"#!/bin/"))
    ]
    assert VAGRANT_DIRECTORY / "check" in scripts
    result = subprocess.run(["shellcheck", "-x", *scripts], cwd=CHECKOUT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
