"""Each way of installing gives an `ovs-stt` that carries traffic, away from the checkout."""

import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from ovs_stt import __version__
from ovs_stt.lab.process import run_command
from tests.packaging.licences import missing_licences
from tests.support import exchange_tcp, ping, released

pytestmark = pytest.mark.timeout(600)  # pip downloads the dependencies.

CHECKOUT = Path(__file__).parents[2]
OBJECTS = {"ovs_stt/engine/bpf/engine.o", "ovs_stt/engine/bpf/accelerator.o"}
IMPORT_EVERY_COMMAND = """
import importlib, pkgutil, sys, ovs_stt
assert ovs_stt.__file__.startswith(sys.prefix), ovs_stt.__file__
for module in pkgutil.walk_packages(ovs_stt.__path__, "ovs_stt."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def run(*argv):
    return run_command([str(word) for word in argv], timeout=500).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a git repository of its own, without anything that was built in it."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "--quiet", folder)
    git = ["git", f"--git-dir={folder}/.git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    run(*git, f"--work-tree={CHECKOUT}", "add", "--all")
    run(*git, f"--work-tree={CHECKOUT}", "commit", "--quiet", "--no-gpg-sign", "--message=Snapshot")
    run("git", "-C", folder, "checkout", "--", ".")
    return folder


@pytest.fixture(scope="module")
def distributions(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    shutil.copy(released.archive(), repository / "tests/support")
    run(sys.executable, "-m", "build", "--outdir", folder, repository)
    return {"wheel": next(folder.glob("*.whl")), "sdist": next(folder.glob("*.tar.gz"))}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


def pip(venv, *arguments):
    return [sys.executable, "-m", "pip", "--python", str(venv / "bin/python"), *map(str, arguments)]


@pytest.fixture(scope="module")
def without_compiler(tmp_path_factory):
    """An environment whose $PATH has every system program but clang."""
    folder = tmp_path_factory.mktemp("bin")
    for program in [*Path("/usr/bin").iterdir(), *Path("/usr/sbin").iterdir()]:
        if not program.name.startswith("clang") and not (folder / program.name).is_symlink():
            (folder / program.name).symlink_to(program)
    assert not shutil.which("clang", path=folder)
    return {**os.environ, "PATH": str(folder)}


def test_wheel_holds_every_source_file_and_the_compiled_programs(repository, distributions):
    sources = run("git", "-C", repository, "ls-files", "ovs_stt", "controller").splitlines()
    expected = {f"ovs_stt_{name}" if name.startswith("controller/") else name for name in sources}
    with zipfile.ZipFile(distributions["wheel"]) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected | OBJECTS
        assert all(wheel.read(name).startswith(b"\x7fELF") for name in OBJECTS)


def test_sdist_holds_no_binary(distributions):
    with tarfile.open(distributions["sdist"]) as sdist:
        assert [name for name in sdist.getnames() if name.endswith((".o", ".pyc"))] == []


def test_both_have_the_version_and_the_three_licences(distributions, tmp_path):
    for kind, path in distributions.items():
        assert path.name.startswith(f"ovs_stt-{__version__}")
        shutil.unpack_archive(path, tmp_path / kind, "zip" if kind == "wheel" else "gztar")
        assert missing_licences(tmp_path / kind) == []


def test_the_sdist_has_what_the_tests_need_without_history(distributions, tmp_path):
    shutil.unpack_archive(distributions["sdist"], tmp_path)
    (tree,) = tmp_path.iterdir()
    archive = runpy.run_path(tree / "tests/support/released.py")["archive"]()
    with tarfile.open(archive) as sources:
        assert b'"0.1.0"' in sources.extractfile("ovs_stt/__init__.py").read()
    assert (tree / ".ci/run").exists()
    assert sorted(path.name for path in tree.glob("*.md")) == sorted(
        path.name for path in CHECKOUT.glob("*.md")
    )


# The wheel is built from the sdist, so every run covers that too.
@pytest.mark.parametrize(
    "origin", ["wheel", *(pytest.param(each, marks=pytest.mark.optin) for each in ("sdist", "git"))]
)
def test_installed_command_carries_traffic(
    origin, repository, distributions, venv, without_compiler, make_lab, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    command = venv / "bin/ovs-stt"
    run(*pip(venv, "uninstall", "--yes", "ovs-stt"))
    assert not command.exists()
    install = pip(venv, "install", "--no-compile", distributions.get(origin, f"git+file://{repository}"))
    run_command(install, timeout=500, env=without_compiler if origin == "wheel" else None)
    run(venv / "bin/python", "-c", IMPORT_EVERY_COMMAND)

    a, b = make_lab().hosts
    for host, peer in ((a, b), (b, a)):
        daemon = host.spawn(command, "run", env=without_compiler)
        daemon.wait_for(lambda host=host: host.run(command, "show", check=False).returncode == 0, "the start")
        host.run(command, "link", "add", "stt1", "remote", peer.address, "key", 1)
        host.add_addresses("stt1", f"198.51.100.{host.number}/24")
    ping(a, "198.51.100.2")
    exchange_tcp(a, b, "198.51.100.2")

    networks = tmp_path / "networks.yaml"
    networks.write_text(
        "hosts: {a: {dpid: 1, address: 192.0.2.1}}\nnetworks: {red: {key: 1, ports: [a/red0]}}\n"
    )
    run(command, "controller", "--check", networks)


def test_source_build_without_clang_names_the_package(distributions, venv, without_compiler, tmp_path):
    build = pip(venv, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", tmp_path, distributions["sdist"])
    result = subprocess.run(build, env=without_compiler, capture_output=True, text=True, check=False)
    output = result.stdout + result.stderr
    assert result.returncode != 0
    assert any("apt" in line and "clang" in line for line in output.splitlines()), output
    assert "Traceback" not in output
