"""A fresh Debian root with systemd, and the package that scripts/package builds in it."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support import released

CHECKOUT = Path(__file__).parents[2]
_SUITES = {"12": "bookworm", "13": "trixie"}

_CACHE = CHECKOUT / ".cache/systemd"
_MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
# No compiler, no pip and no Python library: the package must ask for all that it needs.
_PACKAGES = (
    "systemd-sysv,udev,dbus,linux-image-cloud-amd64,ca-certificates,"
    "openvswitch-switch,iproute2,iputils-ping,tcpdump,ethtool"
)
_SOURCES = ("ovs_stt", "controller", "docs", "packaging", "scripts", "tools", "LICENSES")


def _run(*command, **settings):
    subprocess.run(command, check=True, **settings)


def _source_files():
    paths = [*CHECKOUT.iterdir(), *(path for name in _SOURCES for path in (CHECKOUT / name).rglob("*"))]
    return sorted(path for path in paths if path.is_file() and path.suffix not in (".o", ".pyc"))


def digest_of_sources():
    return hashlib.sha256(b"".join(path.read_bytes() for path in _source_files())).hexdigest()[:16]


class Debian:
    """Roots are kept in .cache/systemd. Hosts get copies of `root`; what they install is in its /root."""

    def __init__(self, release):
        self._folder = _CACHE / f"{release}-{hashlib.sha256(_PACKAGES.encode()).hexdigest()[:8]}"
        self.root = self._folder / "root"
        self._builder = self._folder / "builder"
        self._make_once(self.root, lambda draft: _bootstrap(_SUITES[release], draft))
        self._make_once(self._builder, lambda draft: _run("cp", "-a", self.root, draft))
        self._make_once(self._folder / f"built-{digest_of_sources()}", self._build_package)
        self._make_once(self.root / "root/released.tar", self._build_released)

    def _make_once(self, path, make):
        if not path.exists():
            draft = path.with_name(f"{path.name}.new")
            _run("rm", "-rf", "--one-file-system", draft)
            draft.parent.mkdir(parents=True, exist_ok=True)
            make(draft)
            draft.rename(path)

    def _fresh_source_folder(self):
        folder = self._builder / "usr/src/ovs-stt"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def _build_package(self, stamp):
        for earlier in self._folder.glob("built-*"):
            earlier.unlink()
        names = b"\0".join(bytes(path.relative_to(CHECKOUT)) for path in _source_files())
        archive = subprocess.check_output(["tar", "-C", CHECKOUT, "--null", "-cT-"], input=names)
        _run("tar", "-xC", self._fresh_source_folder(), input=archive)
        _inside(self._builder, "cd /usr/src/ovs-stt; scripts/package")
        (package,) = self._builder.glob("usr/src/ovs-stt/dist/ovs-stt_*.deb")
        for earlier in self.root.glob("root/ovs-stt_*.deb"):
            earlier.unlink()
        shutil.copy(package, self.root / "root")
        # The hosts reach no mirror. They find in apt's cache what the package depends on.
        _inside(self.root, "apt-get -qq install --download-only /root/ovs-stt_*.deb")
        stamp.touch()

    def _build_released(self, archive):
        """/opt/ovs-stt as the manual of version 0.1.0 makes it."""
        _run("tar", "-xC", self._fresh_source_folder(), "-f", released.archive())
        _inside(
            self._builder, "python3 -m venv /opt/ovs-stt; /opt/ovs-stt/bin/pip install -q /usr/src/ovs-stt"
        )
        _run("tar", "-C", self._builder, "-cf", archive, "opt/ovs-stt")


def _bootstrap(suite, root):
    _run(
        *("mmdebstrap", "--variant=apt", "--skip=cleanup/apt/lists", f"--include={_PACKAGES}"),
        *("--dpkgopt=force-unsafe-io", '--aptopt=Acquire::Check-Valid-Until "false"'),
        '--essential-hook=mkdir -p "$1/etc/initramfs-tools/conf.d"',
        '--essential-hook=echo MODULES=list >"$1/etc/initramfs-tools/conf.d/test"',
        r'--essential-hook=printf "virtio_pci\nvirtio_blk\next4\n" >"$1/etc/initramfs-tools/modules"',
        "--dpkgopt=force-confold",
        *(suite, root, f"deb {_MIRROR} {suite} main"),
    )


def _inside(root, script):
    # A package index behind a private certificate authority must verify here as it does outside.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "tmp/authorities.crt")
    environment = {
        "PATH": "/usr/sbin:/usr/bin:/sbin:/bin",
        "PIP_CERT": "/tmp/authorities.crt",
        **{name: value for name, value in os.environ.items() if name.endswith("_proxy")},
    }
    # The mount lives in a namespace that ends with the command, so a failure leaves none behind.
    isolated = ("unshare", "--mount", "--pid", "--fork", f"--mount-proc={root}/proc")
    _run(*isolated, "chroot", root, "bash", "-ec", script, env=environment)
