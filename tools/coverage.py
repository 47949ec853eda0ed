"""Counts the product's statements that a command and all its children run.

    python -m tools.coverage FLOOR COMMAND...

A tracer would slow every process down, and would lose what a daemon did before a test killed it. So the
product is compiled with a probe before each statement, into a bytecode cache of this run's own. A probe sets
one byte of a file that all processes share.
"""

import ast
import importlib.util
import marshal
import os
import struct
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

_PACKAGES: Final = ("ovs_stt", "ovs_stt_controller")
_MISSED_LINES: Final = Path(__file__).parents[1] / ".cache/coverage.txt"
# One mapping serves all modules of a process, since each holds a descriptor.
_OPEN_HITS: Final = """
if not hasattr(__import__("sys"), "_statements_hit"):
    with open({path!r}, "r+b") as __hits__:
        __import__("sys")._statements_hit = __import__("mmap").mmap(__hits__.fileno(), 0)
__hits__ = __import__("sys")._statements_hit
"""


@dataclass(frozen=True)
class Statement:
    path: Path
    line: int


class Recording:
    """The processes that are started with `environment` count."""

    def __init__(self, sources: Iterable[Path], folder: Path) -> None:
        self.statements: list[Statement] = []
        self._hits = folder / "hits"
        self._cache = folder / "bytecode"
        self.environment = {**os.environ, "PYTHONPYCACHEPREFIX": str(self._cache)}
        for source in sources:
            self._compile(source)
        self._hits.write_bytes(bytes(len(self.statements)))
        # Some tests run commands as another user.
        folder.chmod(0o755)
        self._hits.chmod(0o666)

    def missed(self) -> list[Statement]:
        return [each for each, hit in zip(self.statements, self._hits.read_bytes(), strict=True) if not hit]

    def _compile(self, source: Path) -> None:
        module = ast.parse(source.read_bytes())
        for node in list(ast.walk(module)):
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    block[:] = [part for each in block for part in (*self._probe(source, each), each)]
        start = next((index for index, each in enumerate(module.body) if _runs(each)), None)
        if start is None:
            return
        module.body[start:start] = ast.parse(_OPEN_HITS.format(path=str(self._hits))).body
        # The header of PEP 552. Python takes the file for current while the source has this time and size.
        status = source.stat()
        header = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(status.st_mtime), status.st_size)
        target = self._cache / source.relative_to("/").with_suffix(f".{sys.implementation.cache_tag}.pyc")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(header + marshal.dumps(compile(module, source, "exec", dont_inherit=True)))

    def _probe(self, source: Path, statement: ast.stmt) -> list[ast.stmt]:
        if not _runs(statement):
            return []
        probe = ast.parse(f"__hits__[{len(self.statements)}] = 1")
        self.statements.append(Statement(source, statement.lineno))
        return ast.increment_lineno(probe, statement.lineno - 1).body


def _runs(statement: ast.stmt) -> bool:
    """A docstring and a __future__ import must also stay first."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module != "__future__"
    return not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant))


def _report(recording: Recording, folders: Sequence[Path]) -> float:
    """Prints each package's share and its subfolders', and returns the whole one, in percent."""
    missed = recording.missed()

    def share(folder: Path) -> float:
        def count(statements: list[Statement]) -> int:
            return sum(each.path.is_relative_to(folder) for each in statements)

        return 100 - 100 * count(missed) / max(count(recording.statements), 1)

    for top in folders:
        for folder in (top, *sorted(path.parent for path in top.glob("*/__init__.py"))):
            print(f"{share(folder):5.1f}%  {folder.relative_to(top.parent)}")
    lines = defaultdict(list)
    for each in missed:
        lines[each.path].append(each.line)
    _MISSED_LINES.parent.mkdir(exist_ok=True)
    _MISSED_LINES.write_text("".join(f"{path}: {sorted(numbers)}\n" for path, numbers in lines.items()))
    return share(Path("/"))


def main(floor: str, *command: str) -> int:
    folders = [Path(importlib.import_module(name).__path__[0]) for name in _PACKAGES]
    with tempfile.TemporaryDirectory(prefix="stt-coverage-") as scratch:
        recording = Recording(sorted(path for top in folders for path in top.rglob("*.py")), Path(scratch))
        status = subprocess.call(command, env=recording.environment)
        total = _report(recording, folders)
    print(f"{total:5.1f}%  of all statements ran, and the floor is {floor}%. {_MISSED_LINES} has the others.")
    return status or int(total < float(floor))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
