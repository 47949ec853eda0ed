"""Reads the commands of docs/tutorial.md and the output that it promises, and holds hosts to them."""

import functools
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.packaging.debian import CHECKOUT

_STEP = re.compile(
    r"""^(?P<prompt>host1|host2|both)\#\ (?P<command>
            [^\n]*<<'END'\n.*?^END | for\ .*?^done | [^\n]*
        )\n(?P<output>.*?)(?=^(?:host1|host2|both)\#\ |\Z)""",
    re.MULTILINE | re.DOTALL | re.VERBOSE,
)
# A reader takes seconds from one command to the next, and the hosts may need them. These change nothing.
_MAY_BE_REPEATED = re.compile(r"ping -c 3 |ovs-stt doctor|--status|--trace")


@dataclass(frozen=True)
class Step:
    hosts: tuple[int, ...]
    command: str
    output: str

    def is_met_by(self, status, output):
        lines = [
            r"(?:.*\n)*?" if line == "…" else ".*".join(map(re.escape, line.split("…"))) + r"\n"
            for line in self.output.splitlines()
        ]
        # On a slow machine Open vSwitch's tools warn about their own timing.
        said = "".join(f"{line}\n" for line in output.splitlines() if "|timeval|" not in line)
        shows_output = self.output.strip() not in ("", "…")
        return (shows_output or status == 0) and re.fullmatch("".join(lines), said) is not None


def steps():
    text = (CHECKOUT / "docs/tutorial.md").read_text()
    found = [
        Step({"host1": (0,), "host2": (1,), "both": (0, 1)}[step["prompt"]], step["command"], step["output"])
        for block in re.findall(r"^```console\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        for step in _STEP.finditer(block)
    ]
    assert len(found) == len(re.findall(r"^\w+# ", text, re.MULTILINE)) > 0
    return found


def follow(attempts, datapath, patience):
    """`attempts` has a function for each host, which runs a command and gives its status and output."""

    def take(step, host):
        command = step.command
        if datapath != "system":
            command = command.replace("add-br br0", f"add-br br0 -- set bridge br0 datapath_type={datapath}")
            command = command.replace("--bridge br0", f"--bridge br0 --datapath {datapath}")
        deadline = time.monotonic() + (patience if _MAY_BE_REPEATED.search(command) else 0)
        while not step.is_met_by(*(result := attempts[host](command))):
            assert time.monotonic() < deadline, (
                f"host{host + 1}# {command}\nended with {result[0]} and printed:\n{result[1]}\n"
                f"The tutorial says:\n{step.output}"
            )

    with ThreadPoolExecutor() as pool:
        for step in steps():
            list(pool.map(functools.partial(take, step), step.hosts))
