"""Download one Debian release's packages, without touching this machine's own package lists."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool

_MIRROR = "http://deb.debian.org/debian"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_TIMEOUT = 1800


class Archive:
    """An apt that believes that nothing is installed."""

    def __init__(self, suite: str, architecture: str, folder: Path, *, security: bool = False) -> None:
        self._folder = folder
        (folder / "lists/partial").mkdir(parents=True)
        sources = [f"{_MIRROR} {suite}", *([f"{_MIRROR}-security {suite}-security"] if security else [])]
        lines = [f"deb [signed-by={_KEYRING}] {source} main\n" for source in sources]
        (folder / "sources.list").write_text("".join(lines))
        (folder / "status").touch()
        settings = {
            "Dir::State": folder,
            "Dir::State::status": folder / "status",
            "Dir::Cache": folder,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::Etc::sourcelist": folder / "sources.list",
            "Dir::Etc::sourceparts": "/dev/null",
            "Dir::Etc::preferencesparts": "/dev/null",
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",
            "Acquire::GzipIndexes": "false",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
        }
        self._options = [f"--option={name}={value}" for name, value in settings.items()]
        self._run("apt-get", "update", "--error-on=any")

    def closure(self, *packages: str) -> list[str]:
        """These packages and all that they depend on."""
        plan = self._run("apt-get", "install", "--simulate", *packages)
        return [line.split()[1] for line in plan.splitlines() if line.startswith("Inst ")]

    def download(self, *packages: str) -> list[Path]:
        before = set(self._folder.glob("*.deb"))
        if packages:
            self._run("apt-get", "download", *packages)
        return sorted(set(self._folder.glob("*.deb")) - before)

    def _run(self, tool: str, *arguments: str) -> str:
        command = ["env", "--chdir", str(self._folder), find_tool(tool), *self._options, *arguments]
        return run_command(command, label=f"`{tool} {arguments[0]}`", timeout=_TIMEOUT).stdout


@contextmanager
def open_archive(suite: str, architecture: str, *, security: bool = False) -> Iterator[Archive]:
    """The lists are fetched anew each time, since stale ones name files that the mirror has dropped."""
    folder = Path(tempfile.mkdtemp(prefix="stt-apt-"))
    try:
        yield Archive(suite, architecture, folder, security=security)
    finally:
        shutil.rmtree(folder)


def unpack(package: Path, target: Path, *tar_arguments: str) -> None:
    """Runs none of the package's scripts, which would take several times as long."""
    script = 'dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --directory "${@:2}"'
    command = ["bash", "-o", "pipefail", "-c", script, "unpack", str(package), str(target), *tar_arguments]
    run_command(command, label=f"unpacking {package.name}", timeout=_TIMEOUT)
