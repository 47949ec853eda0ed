"""A Debian release's files, unpacked into a folder of the checkout's cache."""

import fcntl
import platform
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ovs_stt.errors import SttError
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tools.guest.archive import open_archive, unpack
from tools.guest.kernel import Kernel

CHECKOUT = Path(__file__).parents[2]
_PACKAGE_LIST = CHECKOUT / "scripts/packages/guest.txt"


@dataclass(frozen=True)
class Release:
    suite: str
    further_packages: tuple[str, ...] = ()
    architecture: str = "amd64"
    # Of the kernel's package.
    flavour: str = ""


# OVN dropped STT after Debian 13's version.
RELEASES = {
    "12": Release("bookworm", ("ovn-central", "ovn-host")),
    "13": Release("trixie", ("ovn-central", "ovn-host")),
    "testing": Release("testing"),
}
# A release on another kernel or CPU, or with more programs. Only the tests that name one use it.
VARIANTS = {
    **{f"{name}-rt": replace(release, flavour="-rt") for name, release in RELEASES.items()},
    "12-containers": Release("bookworm", ("containerd",)),
    "13-arm64": Release("trixie", ("busybox-static", "containerd"), "arm64"),
}
GUESTS = RELEASES | VARIANTS

_UNWANTED_FOLDERS = ("doc", "info", "locale", "man")
# What update-alternatives would link.
_ALTERNATIVES = {
    "usr/bin/awk": "mawk",
    "usr/sbin/ip6tables": "ip6tables-nft",
    "usr/sbin/iptables": "iptables-nft",
    "usr/sbin/ovs-vswitchd": "../lib/openvswitch-switch/ovs-vswitchd",
}
_ENTER = """
root=$1 directory=$2; shift 2
# `ip netns` needs / to be a mount point.
mount --bind "$root" "$root" || exit
while [ "$1" != -- ]; do mkdir -p "$root$1" && mount --bind "$1" "$root$1" || exit; shift; done; shift
mount -t proc proc "$root/proc" && mount --rbind /dev "$root/dev" &&
exec chroot "$root" /usr/bin/env --ignore-environment --chdir "$directory" "$@"
"""
# A guest cannot keep bytecode, and compiles some twenty times slower than this machine.
_COMPILE_BYTECODE = """
import contextlib, importlib, pkgutil, ovs_stt, ovs_stt_controller, tools
for package in ovs_stt, ovs_stt_controller, tools:
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            with contextlib.suppress(Exception):
                importlib.import_module(module.name)
"""


class Root:
    """Making one fetches what the cache lacks. `packages` are wanted beyond scripts/packages/guest.txt."""

    def __init__(self, release: str, *packages: str) -> None:
        if release not in GUESTS:
            raise SttError(f"there is no guest for Debian {release!r}; choose one of {', '.join(GUESTS)}")
        if not _PACKAGE_LIST.exists() or platform.machine() != "x86_64":
            raise SttError("a guest needs a checkout of ovs-stt, on Debian for x86-64")
        self.release = release
        self._cache = (CHECKOUT / ".cache/guest").resolve()
        self._kind = GUESTS[release]
        self.architecture = self._kind.architecture
        self._is_foreign = self.architecture != "amd64"
        self._base = release.partition("-")[0]
        self._home = self._cache / f"debian-{release if self._is_foreign else self._base}"
        self.folder = self._home / "root"
        self.kernel = Kernel(self._home / f"kernel{self._kind.flavour}")
        listed = [line.split()[0] for line in _PACKAGE_LIST.read_text().splitlines() if line[:1].isalpha()]
        self._home.mkdir(parents=True, exist_ok=True)
        with (self._home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._fetch({*listed, *self._kind.further_packages, *packages})
            self._lend_python_packages()

    @property
    def busybox(self) -> Path:
        return self.folder / "usr/bin/busybox" if self._is_foreign else Path(find_tool("busybox"))

    @property
    def shared_folders(self) -> list[Path]:
        """The folders of this machine that a guest sees under the same names. None lies within another."""
        folders = {CHECKOUT, Path(sys.prefix), self._cache}
        return sorted(folder for folder in folders if not folders & set(folder.parents))

    @property
    def environment(self) -> dict[str, str]:
        path = f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin"
        return {"HOME": "/root", "LANG": "C.UTF-8", "PATH": path}

    def command(self, argv: Sequence[str], environment: Mapping[str, str] | None = None) -> list[str]:
        """A command line that runs `argv` among these files, at full speed on this machine's kernel.

        It starts in the checkout, may write there, and has a network namespace of its own.
        This machine cannot run another CPU's files, so the same release's for x86-64 stand in for those.
        """
        if self._is_foreign:
            return Root(self._base).command(argv, environment)
        variables = [f"{name}={value}" for name, value in {**self.environment, **(environment or {})}.items()]
        enter = ["sh", "-c", _ENTER, "enter", *map(str, (self.folder, CHECKOUT, *self.shared_folders)), "--"]
        return [find_tool("unshare"), "--mount", "--net", *enter, *variables, *argv]

    def compile_bytecode(self) -> None:
        run_command(self.command([sys.executable, "-c", _COMPILE_BYTECODE]), label="compiling for a guest")
        if self._is_foreign:
            library = self.folder / "usr/lib" / (self.folder / "usr/bin/python3").readlink().name
            command = self.command([sys.executable, "-m", "compileall", "-q", str(library)])
            run_command(command, label="compiling for a guest", timeout=600)

    def _fetch(self, wanted: set[str]) -> None:
        record = self._home / "packages.txt"
        present = set(record.read_text().split()) if record.exists() else set()
        if wanted <= present and self.kernel.folder.exists():
            return
        with open_archive(self._kind.suite, self.architecture) as archive:
            if not self.kernel.folder.exists():
                self.kernel.fetch(archive, f"linux-image{self._kind.flavour}-{self.architecture}")
            missing = set(archive.closure(*wanted)) - present
            self._unpack(archive.download(*missing))
        record.write_text("\n".join(sorted(present | missing | wanted)) + "\n")

    def _unpack(self, packages: Sequence[Path]) -> None:
        for name in ("bin", "lib", "lib64", "sbin"):
            (self.folder / "usr" / name).mkdir(parents=True, exist_ok=True)
            _link(self.folder / name, f"usr/{name}")
        for package in packages:
            unpack(package, self.folder, *(f"--exclude=./usr/share/{name}/*" for name in _UNWANTED_FOLDERS))
        # The rest stands in for the packages' scripts.
        for name, target in _ALTERNATIVES.items():
            _link(self.folder / name, target)
        _link(self.folder / "var/run", "../run")
        for name in ("passwd", "group"):
            shutil.copy(self.folder / f"usr/share/base-passwd/{name}.master", self.folder / "etc" / name)
        (self.folder / "etc/hosts").write_text("127.0.0.1 localhost guest\n::1 localhost\n")
        if not self._is_foreign:
            run_command([find_tool("chroot"), str(self.folder), "/usr/sbin/ldconfig"])

    def _lend_python_packages(self) -> None:
        """Let the release's Python use the virtual environment as it is. Its C extensions are optional."""
        if sys.prefix == sys.base_prefix:
            raise SttError("a guest needs ovs-stt in a virtual environment; scripts/test makes one")
        ours = Path(sysconfig.get_path("purelib")).parent
        _link(ours.with_name((self.folder / "usr/bin/python3").readlink().name), ours.name)


def _link(path: Path, target: str) -> None:
    if not path.is_symlink() and not path.exists():
        path.symlink_to(target)
