"""What the demo's scenes print with."""

from __future__ import annotations

import os
import shlex
import subprocess
import textwrap
from typing import TextIO

from ovs_stt.errors import SttError
from ovs_stt.lab import STT_COMMAND, Namespace
from ovs_stt.lab.namespace import Argument

_BOLD, _GREEN, _CYAN = "1", "32", "36"
_WIDTH = 100


class Stage:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self._colours = stream.isatty() and not os.environ.get("NO_COLOR")

    def heading(self, text: str) -> None:
        self._print(f"\n== {text} ==", _BOLD)

    def say(self, text: str) -> None:
        self._print(f"\n{textwrap.fill(text, _WIDTH)}")

    def show(self, text: str) -> None:
        """An indented block, such as a file or a command's output."""
        if text.strip():
            self._print(textwrap.indent(text.strip("\n"), "    "))

    def command(self, host_name: str, *argv: Argument) -> None:
        """Print a command that the scene starts by other means."""
        self._print(f"{host_name}# {shlex.join(map(str, argv))}", _CYAN)

    def run(
        self, host: Namespace, *argv: Argument, check: bool = True, quiet: bool = False
    ) -> subprocess.CompletedProcess[str]:
        """Print a command, run it on a host or tenant, and print its output unless `quiet`."""
        self.command(host.name, *argv)
        program = STT_COMMAND if argv[0] == "ovs-stt" else argv[:1]
        done = host.run(*program, *argv[1:], check=check)
        if not quiet:
            self.show(done.stdout + done.stderr)
        return done

    def confirm(self, condition: object, claim: str) -> None:
        """State a claim that was just checked. A false one ends the demo."""
        if not condition:
            raise SttError(f"the demo stopped, because this does not hold: {claim}")
        self._print(f"ok: {claim}", _GREEN)

    def _print(self, text: str, style: str = "") -> None:
        print(
            f"\x1b[{style}m{text}\x1b[0m" if style and self._colours else text, file=self.stream, flush=True
        )
