"""Reads systemd units from disk, so that a dry run and another root need no running systemd."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Final

# In systemd's order of precedence.
_DIRECTORIES: Final = (
    "etc/systemd/system",
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
)


def find_unit(root: Path, name: str) -> Path | None:
    return next((path for folder in _DIRECTORIES if (path := root / folder / name).exists()), None)


def find_drop_ins(root: Path, name: str) -> list[Path]:
    """In the order in which systemd applies them."""
    by_name = {
        path.name: path
        for folder in reversed(_DIRECTORIES)
        for path in (root / folder / f"{name}.d").glob("*.conf")
    }
    return [path for _, path in sorted(by_name.items())]


def assignments(path: Path, key: str) -> Iterator[str]:
    lines = (line.strip() for line in path.read_text(errors="replace").splitlines())
    # A comment may stand in the middle of a continued line.
    text = "".join(f"{line}\n" for line in lines if not line.startswith(("#", ";")))
    for line in re.sub(r" *\\\n", " ", text).splitlines():
        name, _, value = line.partition("=")
        if name.strip() == key:
            yield value.strip()


def effective_values(paths: Iterable[Path], key: str) -> list[str]:
    """For a setting that is a list: each assignment adds to it, and an empty one clears it."""
    values: list[str] = []
    for path in paths:
        for value in assignments(path, key):
            values = [*values, value] if value else []
    return values


def command_line(words: Iterable[str]) -> str:
    """Writes words so that systemd neither splits nor expands them."""
    return " ".join(_quote(word.replace("%", "%%").replace("$", "$$")) for word in words)


def _quote(word: str) -> str:
    if re.fullmatch(r"[\w%$@+=:,./-]+", word):
        return word
    return '"' + re.sub(r'[\x00-\x1f\\"]', lambda match: f"\\x{ord(match[0]):02x}", word) + '"'
