"""`ovs-stt demo`: STT at work on hosts in network namespaces."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from typing import Final

from ovs_stt.errors import SttError

# Each is a module of ovs_stt.demo, with `play(stage)`.
SCENES: Final = {
    "accelerator": "a VXLAN tunnel before and after one command makes it use STT",
    "tunnel": "two switches joined by STT, and its throughput beside VXLAN's",
    "tenants": "three switches and two isolated tenants, on the controller",
}


def configure(parser: argparse.ArgumentParser) -> None:
    scenes = "; ".join(f"{name}: {summary}" for name, summary in SCENES.items())
    parser.add_argument("scene", nargs="?", choices=SCENES, help=f"play only this one. {scenes}")


def run(args: argparse.Namespace) -> int:
    # The lab is imported only now: shell completion loads this module too.
    from ovs_stt.demo.stage import Stage

    if os.geteuid():
        raise SttError("the demo makes network namespaces, which needs root; run it with sudo")
    stage = Stage(sys.stdout)
    for scene in [args.scene] if args.scene else SCENES:
        importlib.import_module(f"ovs_stt.demo.{scene}").play(stage)
    stage.say("Done. The demo's namespaces, processes and files are gone.")
    return 0
