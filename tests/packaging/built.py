"""The package and the images of today's sources. They are kept in .cache, where a guest can read them."""

import json
import shutil
import subprocess
import tarfile

from tests.packaging.debian import CHECKOUT, digest_of_sources
from tests.support import IN_GUEST
from tools.guest.archive import open_archive, unpack

_CACHE = CHECKOUT / ".cache/built"


def _made_once(name, make):
    """`make` fills an empty folder."""
    folder = _CACHE / name
    if not IN_GUEST:
        stamp, digest = folder / "sources", digest_of_sources()
        if not stamp.exists() or stamp.read_text() != digest:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder)
            stamp.write_text(digest)
    return folder


def package():
    folder = _made_once("deb", lambda new: subprocess.run([CHECKOUT / "scripts/package", new], check=True))
    return next(folder.glob("ovs-stt_*.deb"))


def image(architecture):
    def make(folder):
        options = [f"--architecture={architecture}", f"--package={package()}", f"--output={folder}/image.tar"]
        subprocess.run([CHECKOUT / "scripts/image", *options], check=True)

    return _made_once(f"image-{architecture}", make) / "image.tar"


def image_files(architecture):
    """A folder with the image's files in root/, and its configuration in config.json."""

    def make(folder):
        (folder / "root").mkdir()
        with tarfile.open(image(architecture)) as archive:
            (manifest,) = json.load(archive.extractfile("manifest.json"))
            (folder / "config.json").write_bytes(archive.extractfile(manifest["Config"]).read())
            layer = archive.extractfile(*manifest["Layers"]).read()
        subprocess.run(["tar", "-xzC", folder / "root"], input=layer, check=True)

    return _made_once(f"files-{architecture}", make)


def debian_13_files(*names):
    """These packages, unpacked."""

    def make(folder):
        with open_archive("trixie", "amd64") as archive:
            for package in archive.download(*names):
                unpack(package, folder)

    return _made_once(names[0], make)
