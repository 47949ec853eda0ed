"""Writes a folder as an image of one layer, in the OCI layout that `ctr`, Podman and Docker load."""

import gzip
import hashlib
import io
import json
import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

_MEDIA_TYPE: Final = "application/vnd.oci.image."


def write_image(root: Path, name: str, architecture: str, config: Mapping[str, Any], output: Path) -> None:
    """`name` has a tag. `config` says how to run it, as the specification's object of that name does."""
    files: dict[str, bytes] = {}

    def add_blob(kind: str, content: bytes) -> dict[str, Any]:
        descriptor = {"mediaType": _MEDIA_TYPE + kind, "digest": _digest(content), "size": len(content)}
        files[_path(descriptor)] = content
        return descriptor

    pack = ["tar", "--create", "--sort=name", "--numeric-owner", "--owner=0", "--group=0", "."]
    content = subprocess.run(pack, cwd=root, stdout=subprocess.PIPE, check=True).stdout
    layer = add_blob("layer.v1.tar+gzip", gzip.compress(content, compresslevel=4, mtime=0))
    rootfs = {"type": "layers", "diff_ids": [_digest(content)]}
    description = add_blob(
        "config.v1+json",
        _json({"architecture": architecture, "os": "linux", "config": config, "rootfs": rootfs}),
    )
    parts = {"config": description, "layers": [layer]}
    manifest = add_blob(
        "manifest.v1+json",
        _json({"schemaVersion": 2, "mediaType": f"{_MEDIA_TYPE}manifest.v1+json", **parts}),
    )
    manifest["platform"] = {"architecture": architecture, "os": "linux"}
    manifest["annotations"] = {"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name}
    files["oci-layout"] = _json({"imageLayoutVersion": "1.0.0"})
    files["index.json"] = _json({"schemaVersion": 2, "manifests": [manifest]})
    # Docker's classic image store reads this one instead.
    files["manifest.json"] = _json(
        [{"Config": _path(description), "RepoTags": [name], "Layers": [_path(layer)]}]
    )

    with tarfile.open(output, "w") as archive:
        for path, data in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def _digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _path(descriptor: Mapping[str, Any]) -> str:
    return f"blobs/{descriptor['digest'].replace(':', '/')}"


def _json(value: object) -> bytes:
    return json.dumps(value).encode()
