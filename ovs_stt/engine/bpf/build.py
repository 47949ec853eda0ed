"""Compiles the eBPF engine. Uses the standard library only, since the package build runs it."""

from __future__ import annotations

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCES = Path(__file__).parent

# What to install when the compiler cannot find a header.
_PACKAGE_OF_HEADER = {"bpf/": "libbpf-dev", "linux/": "linux-libc-dev", "asm/": "linux-libc-dev"}


class BuildError(Exception):
    """The engine could not be compiled; the text says what to install."""


def compile_objects(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source in sorted(SOURCES.glob("*.c")):
        _compile(source, folder / f"{source.stem}.o")


def _compile(source: Path, output: Path) -> None:
    clang = shutil.which("clang")
    if clang is None:
        raise BuildError("building the eBPF engine needs clang: apt-get install clang")
    # Debian keeps asm/types.h under the machine's triplet, where a BPF target does not look.
    machine_headers = Path("/usr/include", sysconfig.get_config_var("MULTIARCH") or "")
    command = [clang, "-target", "bpf", "-mcpu=v3", "-O2", "-g", "-Wall", "-ffreestanding"]
    command += [f"-fdebug-prefix-map={SOURCES}=.", "-I.", "-idirafter", str(machine_headers)]
    command += ["-c", source.name, "-o", str(output.resolve())]
    result = subprocess.run(command, cwd=SOURCES, capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(_explain(result.stderr))
    sys.stderr.write(result.stderr)


def _explain(compiler_output: str) -> str:
    for prefix, package in _PACKAGE_OF_HEADER.items():
        if f"fatal error: '{prefix}" in compiler_output:
            return f"building the eBPF engine needs the {prefix} headers: apt-get install {package}"
    return f"clang could not compile the eBPF engine (it needs clang 14 or later):\n{compiler_output}"


if __name__ == "__main__":
    try:
        compile_objects(SOURCES)
    except BuildError as error:
        sys.exit(str(error))
