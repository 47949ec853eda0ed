"""`install --controller` and `install --upgrade`. tests/packaging runs both under a real systemd."""

import os
import subprocess
import sys

import pytest

from ovs_stt.cli.main import main
from ovs_stt.install import plan
from tests.install.test_files import daemon_options, install, uninstall
from tests.install.trees import CONTROLLER_UNIT, DROP_IN, UNIT, settings, snapshot
from tests.support import released

pytestmark = pytest.mark.unit


@pytest.mark.test_packages
def test_the_controller_comes_and_goes_without_the_daemon(root):
    install(root)
    before = snapshot(root)
    assert install(root, "--controller", "/etc/my 100%.yaml") == 0
    assert before.items() < snapshot(root).items()
    assert settings(root, CONTROLLER_UNIT, "ExecStart")[0].endswith('controller "/etc/my 100%%.yaml"')
    for words in (["verify"], ["security", "--offline=yes", "--threshold=25"]):
        result = subprocess.run(["systemd-analyze", *words, root / CONTROLLER_UNIT], capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
    assert uninstall(root, "--controller") == 0
    assert snapshot(root) == before


def test_a_relative_path_is_made_absolute(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    install(root, "--controller", "networks.yaml")
    assert settings(root, CONTROLLER_UNIT, "ExecStart")[0].endswith(f" {tmp_path}/networks.yaml")


def test_a_bad_file_is_refused_before_anything_changes(tmp_path, capsys):
    file = tmp_path / "networks.yaml"
    file.write_text("listen: nowhere\n")
    assert main(["install", "--dry-run", "--controller", str(file)]) == 1
    said = capsys.readouterr()
    assert (said.out, str(file) in said.err) == ("", True)


def test_an_upgrade_moves_both_services_to_this_program_and_enables_nothing(root, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(plan, "program", lambda: ["/usr/bin/env"])
        install(root, "--allow", "192.0.2.0/24")
        install(root, "--controller", "/etc/networks.yaml")
    (root / plan.ENABLED.relative_to("/")).unlink()
    names = snapshot(root).keys()
    assert install(root, "--upgrade") == 0
    assert snapshot(root).keys() == names
    assert daemon_options(root) == ["--allow=192.0.2.0/24"]
    assert settings(root, UNIT, "ExecStart")[0].startswith(plan.program()[0])
    assert settings(root, CONTROLLER_UNIT, "ExecStart") == [
        " ".join([*plan.program(), "controller", "/etc/networks.yaml"])
    ]
    assert (root / DROP_IN).exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--upgrade"], "nothing is installed"),
        (["--upgrade", "--allow", "192.0.2.1"], "ovs-stt install --allow=192.0.2.1"),
        (["--controller", "/etc/networks.yaml", "--metrics", "9471"], "ovs-stt install --metrics=9471"),
    ],
)
def test_a_refusal_names_the_remedy(root, capsys, words, message):
    before = snapshot(root)
    assert install(root, *words) == 1
    assert message in capsys.readouterr().err
    assert snapshot(root) == before


@pytest.mark.test_packages
def test_the_released_versions_units_are_upgraded_whole(root, released_version):
    released_install = [sys.executable, "-P", "-m", "ovs_stt", "install", "--root", root]
    for words in ["--allow", "192.0.2.0/24", "--metrics", "9471"], ["--controller", "/etc/networks.yaml"]:
        environment = os.environ | {"PYTHONPATH": str(released.FOLDER)}
        subprocess.run([*released_install, *words], env=environment, check=True, capture_output=True)
    before = snapshot(root)
    assert install(root, "--upgrade") == 0
    upgraded = snapshot(root)
    assert upgraded != before
    assert install(root, "--reset", "--allow", "192.0.2.0/24", "--metrics", "9471") == 0
    assert install(root, "--controller", "/etc/networks.yaml") == 0
    assert snapshot(root) == upgraded
