"""A release's kernel, cut down to what a guest can use."""

import re
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tools.guest.archive import Archive, unpack

# Later releases split the image and the modules into packages of their own.
_PACKAGE = re.compile(r"linux-(image|binary|modules|base)-\d")
_CONFIG = re.compile(r"/boot/config-|/modules/[^/]+/config$")
# A twentieth of all modules. Unpacking and indexing the rest would take most of the set-up time.
_MODULES = re.compile(
    r"kernel/(net/|lib/|crypto/|arch/\w+/(crypto|lib)/|fs/(9p|netfs|fscache|overlayfs|erofs)/|drivers/"
    r"(virtio/|block/virtio_blk|pps/pps_core|ptp/ptp\.|"
    r"net/([^/]+$|bonding/|ipvlan/|vmxnet3/|vxlan/|wireguard/|ethernet/intel/e1000)))"
)
# See "The Linux/x86 Boot Protocol" in the kernel's documentation.
_SETUP_SECTORS, _X86_HEADER, _PAYLOAD_FIELDS = 0x1F1, 0x202, 0x248
_X86_MAGIC = b"HdrS"
_XZ_MAGIC = b"\xfd7zXZ\x00"


@dataclass(frozen=True)
class Kernel:
    folder: Path

    @property
    def image(self) -> Path:
        return self.folder / "vmlinux"

    @property
    def boot(self) -> Path:
        """The guest's /boot, which holds only the configuration."""
        return self.folder / "boot"

    @property
    def modules(self) -> Path:
        return next(self.folder.glob("lib/modules/*"))

    @property
    def version(self) -> str:
        return self.modules.name

    def module_files(self, *names: str) -> list[Path]:
        """The files of these modules and of all they need, in loading order."""
        search = ["--dirname", str(self.folder), "--set-version", self.version, "--config", "/dev/null"]
        listing = run_command([find_tool("modprobe"), *search, "--show-depends", "--all", *names]).stdout
        return [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (.+\.ko)", listing, re.MULTILINE))]

    def fetch(self, archive: Archive, metapackage: str) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            everything, kept = Path(scratch, "everything"), Kernel(Path(scratch, "kept"))
            (everything / "usr/lib").mkdir(parents=True)
            (everything / "lib").symlink_to("usr/lib")
            for package in archive.download(*filter(_PACKAGE.match, archive.closure(metapackage))):
                unpack(package, everything)
            _keep_modules(Kernel(everything).modules, kept.folder / "lib/modules")
            run_command([find_tool("depmod"), "--basedir", str(kept.folder), kept.version])
            compressed = next(path for path in everything.rglob("vmlinuz*") if not path.is_symlink())
            kept.image.write_bytes(_decompress_image(compressed.read_bytes()))
            kept.boot.mkdir()
            config = next(path for path in everything.rglob("config*") if _CONFIG.search(str(path)))
            (kept.boot / f"config-{kept.version}").write_bytes(config.read_bytes())
            kept.folder.rename(self.folder)


def _keep_modules(source: Path, parent: Path) -> None:
    for path in [*source.glob("modules.*"), *source.rglob("*.ko*")]:
        name = str(path.relative_to(source))
        if name.startswith("modules.") or _MODULES.match(name):
            target = parent / source.name / name
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
    if compressed := [str(path) for path in parent.rglob("*.ko.xz")]:
        run_command([find_tool("xz"), "--decompress", *compressed])


def _decompress_image(image: bytes) -> bytes:
    """QEMU can start the plain ELF file, which saves decompressing it on an emulated CPU at every boot."""
    if not image.startswith(_X86_MAGIC, _X86_HEADER):
        return image
    offset, length = struct.unpack_from("<II", image, _PAYLOAD_FIELDS)
    start = (image[_SETUP_SECTORS] + 1) * 512 + offset
    payload = image[start : start + length - 4]  # The last four bytes give the plain size.
    tool = find_tool("xz" if payload.startswith(_XZ_MAGIC) else "zstd")
    return subprocess.run([tool, "--decompress"], input=payload, capture_output=True, check=True).stdout
