"""Makes the image from a Debian package of ovs-stt. It needs root, to run the image's Python once."""

import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Final

from ovs_stt import __version__
from ovs_stt.errors import SttError
from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from tools.guest.archive import open_archive, unpack
from tools.image.oci import write_image

NAME: Final = f"localhost/ovs-stt:{__version__}"
# Debian 13, because a libbpf older than 1.3 needs CAP_SYS_ADMIN on some kernels.
_SUITE: Final = "trixie"
_EMULATORS: Final = {"amd64": "qemu-x86_64-static", "arm64": "qemu-aarch64-static"}
_CONFIG: Final = {
    "Entrypoint": ["ovs-stt"],
    "Cmd": ["--help"],
    "Env": ["PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8", "OVS_RUNDIR=/run/ovs-stt"],
    "Labels": {
        "org.opencontainers.image.title": "ovs-stt",
        "org.opencontainers.image.version": __version__,
    },
}
_UNWANTED_FOLDERS: Final = ("info", "locale", "man")
# The root is read-only in a pod, so Python could not keep its bytecode there.
_COMPILE_BYTECODE: Final = """
import importlib, pkgutil, ovs_stt
for module in pkgutil.walk_packages(ovs_stt.__path__, "ovs_stt."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""


def add_packages(root: Path, ours: Path, architecture: str) -> None:
    """Runs none of their scripts. Scanners for vulnerabilities read dpkg's list, so that is written."""
    records = []
    with open_archive(_SUITE, architecture, security=True) as archive:
        names = set(archive.closure(str(ours), "base-files")) - {"ovs-stt"}
        for package in (*archive.download(*names), ours):
            unpack(package, root, *(f"--exclude=./usr/share/{name}/*" for name in _UNWANTED_FOLDERS))
            fields = run_command(["dpkg-deb", "--field", str(package)]).stdout
            records.append(f"{fields}Status: install ok installed\n")
    (root / "var/lib/dpkg/status").write_text("\n".join(records))
    (root / "etc/passwd").write_text("root:x:0:0:root:/root:/usr/sbin/nologin\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "run/ovs-stt").mkdir()


def compile_bytecode(root: Path, architecture: str) -> None:
    command = ["/usr/lib/ovs-stt/bin/python", "-I", "-c", _COMPILE_BYTECODE]
    emulator = root / "emulator"
    if architecture != run_command(["dpkg", "--print-architecture"]).stdout.strip():
        shutil.copy(find_tool(_EMULATORS[architecture]), emulator)
        command.insert(0, "/emulator")
    run_command([find_tool("chroot"), str(root), *command], label="the image's Python", timeout=1800, env={})
    emulator.unlink(missing_ok=True)


def main(package: str, architecture: str, output: str) -> None:
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="stt-image-") as scratch:
        root = Path(scratch, "root")
        root.mkdir()
        add_packages(root, Path(package).absolute(), architecture)
        compile_bytecode(root, architecture)
        write_image(root, NAME, architecture, _CONFIG, Path(output))
    print(f"{output}: {NAME} for {architecture}, {Path(output).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except SttError as error:
        sys.exit(f"scripts/image: {error}")
