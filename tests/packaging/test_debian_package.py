"""The Debian package, unpacked but not installed. test_under_systemd.py installs it."""

import gzip
import os
import re
import subprocess

import pytest

from ovs_stt.cli.main import COMMANDS
from tests.packaging import built
from tests.packaging.debian import CHECKOUT
from tests.packaging.licences import missing_licences
from tests.packaging.test_install import IMPORT_EVERY_COMMAND
from tests.support import exchange_tcp

pytestmark = pytest.mark.timeout(900)  # pip downloads the dependencies.

EM_BPF = 247


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder, package = tmp_path_factory.mktemp("deb"), built.package()
    subprocess.run(["dpkg-deb", "--raw-extract", package, folder / "tree"], check=True)
    (folder / "tree/usr/bin/python3").symlink_to("/usr/bin/python3")
    return folder / "tree"


def test_its_program_carries_traffic_with_debians_libraries_and_its_own(tree, make_lab):
    python = (tree / "usr/lib/ovs-stt/bin/python", "-I")
    command = (*python, tree / "usr/bin/ovs-stt")
    subprocess.run([*python, "-c", f"{IMPORT_EVERY_COMMAND}import ovs_stt_controller.app"], check=True)
    a, b = make_lab().hosts
    for host, peer in ((a, b), (b, a)):
        daemon = host.spawn(*command, "run")
        daemon.wait_for(
            lambda host=host: host.run(*command, "show", check=False).returncode == 0, "the start"
        )
        host.run(*command, "link", "add", "stt1", "remote", peer.address, "key", 1)
        host.add_addresses("stt1", f"198.51.100.{host.number}/24")
    exchange_tcp(a, b, "198.51.100.2")


def test_it_needs_no_compiler_and_brings_no_service(tree):
    (depends,) = re.findall(r"^Depends: (.*)", (tree / "DEBIAN/control").read_text(), re.MULTILINE)
    assert "libbpf1" in depends
    assert not re.search("clang|gcc|pip|venv|-dev", depends)
    assert sorted(os.listdir(tree)) == ["DEBIAN", "usr"]
    assert not list(tree.rglob("*.service"))


def test_one_package_serves_every_cpu(tree):
    assert "\nArchitecture: all\n" in (tree / "DEBIAN/control").read_text()
    files = [path for path in tree.rglob("*") if path.is_file() and not path.is_symlink()]
    headers = [header for path in files if (header := path.read_bytes()[:20]).startswith(b"\x7fELF")]
    assert {int.from_bytes(header[18:], "little") for header in headers} == {EM_BPF}


def test_it_has_the_licences_the_changelog_and_the_news(tree):
    documents = tree / "usr/share/doc/ovs-stt"
    assert missing_licences(documents) == []
    for path in CHECKOUT.glob("*.md"):
        assert (documents / path.name).read_text() == path.read_text()
    news = gzip.decompress((documents / "NEWS.Debian.gz").read_bytes()).decode()
    assert re.fullmatch(
        r"ovs-stt \(0\.2\.0\) .*tcp dport 7471 accept.*\n -- .* <.*>  \w+, .*", news, re.DOTALL
    )


def test_the_manual_page_and_the_completions_know_every_command(tree):
    page = (
        gzip.decompress((tree / "usr/share/man/man8/ovs-stt.8.gz").read_bytes()).decode().replace("\\-", "-")
    )
    bash = (tree / "usr/share/bash-completion/completions/ovs-stt").read_text()
    zsh = (tree / "usr/share/zsh/vendor-completions/_ovs-stt").read_text()
    for name in COMMANDS:
        assert f"ovs-stt {name}" in page
        assert f"_ovs_stt_{name}_" in bash
        assert f"_ovs_stt_{name}_" in zsh
