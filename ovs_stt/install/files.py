"""Reads, compares and replaces a set of files."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Final, TypeAlias

from ovs_stt.errors import SttError

_FORMAT: Final = 1
STAMP: Final = f"Written by `ovs-stt install`, format {_FORMAT}."
_ANY_STAMP: Final = re.compile(r"^# Written by `ovs-stt install`, format (\d+)\.$", re.MULTILINE)


@dataclass(frozen=True)
class File:
    text: str
    mode: int = 0o644


@dataclass(frozen=True)
class Symlink:
    target: str


# Paths as the installed host sees them. None stands for no file.
Tree: TypeAlias = dict[Path, File | Symlink | None]


def is_ours(root: Path, path: Path) -> bool:
    place = root / path.relative_to("/")
    return place.is_file() and _ANY_STAMP.search(place.read_text(errors="replace")) is not None


def read_tree(root: Path, paths: Iterable[Path]) -> Tree:
    """Refuses files that we did not write, since the caller is about to replace them."""
    return {path: _read(root / path.relative_to("/")) for path in paths}


def _read(path: Path) -> File | Symlink | None:
    if path.is_symlink():
        target = os.readlink(path)
        if target == os.devnull:
            raise SttError(f"{path} is masked; remove that link, or run: systemctl unmask {path.stem}")
        if path.parent.suffix == ".wants":
            return Symlink(target)
    elif not path.exists():
        return None
    elif stamp := _ANY_STAMP.search(text := path.read_text(errors="replace")):
        if int(stamp[1]) > _FORMAT:
            raise SttError(f"{path} was written by a newer ovs-stt; run `ovs-stt uninstall` with that one")
        return File(text, stat.S_IMODE(path.stat().st_mode))
    raise SttError(f"{path} was not written by `ovs-stt install`; move it away first")


def write_tree(root: Path, tree: Tree) -> None:
    """Each file changes atomically. Removals go backwards, so that nothing refers to a missing file."""
    for path, content in reversed(tree.items()):
        if content is None:
            _remove(root / path.relative_to("/"))
    for path, content in tree.items():
        place = root / path.relative_to("/")
        if content is not None and content != _read(place):
            _replace(place, content)


def _remove(path: Path) -> None:
    if os.path.lexists(path):
        path.unlink()
    # Only the folder named after the unit or after us, and only if nothing else is in it.
    if path.parent.suffix == ".d" or path.parent.name == "ovs-stt":
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def _replace(path: Path, content: File | Symlink) -> None:
    path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")
    draft.unlink(missing_ok=True)
    try:
        if isinstance(content, Symlink):
            draft.symlink_to(content.target)
        else:
            with draft.open("x") as file:
                file.write(content.text)
                file.flush()
                os.fchmod(file.fileno(), content.mode)
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def describe_changes(old: Tree, new: Tree, *, with_text: bool) -> Iterator[str]:
    for path, after in new.items():
        before = old[path]
        if before == after:
            continue
        if after is None:
            yield f"remove {path}"
        elif isinstance(after, Symlink):
            yield f"link {path} -> {after.target}"
        else:
            yield f"write {path}"
            if with_text:
                lines = before.text.splitlines() if isinstance(before, File) else []
                difference = list(difflib.unified_diff(lines, after.text.splitlines(), lineterm=""))
                yield from (f"    {line}" for line in difference[2:])
