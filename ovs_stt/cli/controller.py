"""`ovs-stt controller`: runs the OpenFlow controller, checks its file, or asks one that runs."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import urlencode

from ovs_stt.daemon.systemd import notify
from ovs_stt.errors import SttError

if TYPE_CHECKING:
    from ovs_stt_controller.config import Config

_Report = dict[str, Any]
_TIMEOUT: Final = 30.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, nargs="?", metavar="FILE", help="the hosts and networks; SIGHUP reloads it"
    )
    task = parser.add_mutually_exclusive_group()
    task.add_argument("--check", action="store_true", help="only check the file, and show how it is read")
    task.add_argument(
        "--status", action="store_true", help="show the running controller's hosts and problems"
    )
    task.add_argument("--preview", action="store_true", help="show what a reload of the file would change")
    task.add_argument(
        "--trace", nargs=2, type=_port, metavar="HOST/PORT", help="say whether two ports can talk, or why not"
    )
    parser.add_argument(
        "--at", metavar="ADDRESS", help="the status address to ask (default: the file's, or 127.0.0.1:9653)"
    )
    parser.add_argument("--json", action="store_true", help="print the result of one of those four as JSON")


def _port(text: str) -> str:
    if not all(text.partition("/")):
        raise argparse.ArgumentTypeError(f"a port is written HOST/PORT, as in a/red0, not {text!r}")
    return text


def run(args: argparse.Namespace) -> int:
    if args.at and not (args.status or args.preview or args.trace):
        raise SttError("--at goes with --status, --preview or --trace")
    if args.status:
        return _status(args)
    if args.trace:
        return _trace(args)
    if args.file is None:
        raise SttError("name the file of hosts and networks: ovs-stt controller FILE")
    if args.preview:
        return _preview(args)
    if args.check:
        return _check(args)
    if args.json:
        raise SttError("--json goes with --check, --status, --preview or --trace")
    from ovs_stt_controller.runtime.launcher import run_controller

    run_controller(args.file, on_ready=lambda: notify("READY=1"))


def _load(path: Path) -> Config:
    from ovs_stt_controller.config import load_config
    from ovs_stt_controller.runtime.tls import make_context

    config = load_config(path)
    if config.tls:
        make_context(config.tls)
    return config


def _print(args: argparse.Namespace, report: _Report, describe: Callable[[_Report], Iterator[str]]) -> None:
    print(json.dumps(report, indent=2) if args.json else "\n".join(describe(report)))


def _check(args: argparse.Namespace) -> int:
    from ovs_stt_controller.policy.report import describe_config
    from ovs_stt_controller.text import config_lines

    _print(args, describe_config(_load(args.file)), config_lines)
    return 0


def _status(args: argparse.Namespace) -> int:
    from ovs_stt_controller.text import is_healthy, status_lines

    report = _ask("/status", args)
    _print(args, report, status_lines)
    return 0 if is_healthy(report) else 1


def _trace(args: argparse.Namespace) -> int:
    from ovs_stt_controller.text import trace_lines

    report = _ask("/trace?" + urlencode({"port": args.trace}, doseq=True), args)
    _print(args, report, trace_lines)
    return 0 if report["can_talk"] else 1


def _ask(page: str, args: argparse.Namespace) -> _Report:
    from ovs_stt_controller.config import load_config

    return _fetch(page, args.at, load_config(args.file) if args.file and not args.at else None)


def _preview(args: argparse.Namespace) -> int:
    from ovs_stt_controller.policy.preview import preview_reload
    from ovs_stt_controller.text import preview_lines

    config = _load(args.file)
    report = preview_reload(_fetch("/inventory", args.at, config), config)
    _print(args, report, preview_lines)
    return 1 if report["refusal"] else 0


def _fetch(page: str, at: str | None, config: Config | None) -> _Report:
    from ovs_stt_controller.config.parser import parse_status_address

    endpoint = config.status if config and not at else parse_status_address(at or "localhost")
    if endpoint is None:
        raise SttError("the file has `status: off`; remove that line and restart the controller")
    connection = HTTPConnection(str(endpoint.address), endpoint.port, timeout=_TIMEOUT)
    try:
        connection.request("GET", page)
        report = json.load(connection.getresponse())
    except OSError as error:
        raise SttError(
            f"no controller answers at {endpoint} ({error.strerror or error}); "
            "start it, or name its file, or give its `status` address with --at"
        ) from None
    except (HTTPException, ValueError):
        report = None
    finally:
        connection.close()
    if not isinstance(report, dict) or "file_digest" not in report:
        raise SttError(f"{endpoint} is not the `status` address of a controller of this version")
    return report
