"""`ovs-stt doctor`: finds out why a tunnel is silent or slow, and says how to fix it."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress
import json
import textwrap
from dataclasses import asdict
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from ovs_stt.doctor.finding import Finding, Level
from ovs_stt.ovs.rundir import find_rundir

_FORMAT: Final = 1
_LONGEST_WATCH: Final = 3600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Changes nothing. Exits with 1 if it finds an error or a warning."
    parser.add_argument(
        "peer",
        nargs="?",
        type=_peer,
        metavar="PEER",
        help="probe the path to this address (default: to the peers in use)",
    )
    parser.add_argument(
        "--watch",
        type=_seconds,
        default=2.0,
        metavar="SECONDS",
        help="watch the drop counters for at least this long (default: 2)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    from ovs_stt.doctor.examine import examine

    results = examine(find_rundir(), args.peer, args.watch)
    results.sort(key=lambda result: list(Level).index(result.level))
    problems = sum(result.level in (Level.WARNING, Level.ERROR) for result in results)
    if args.json:
        findings = [asdict(result) for result in results if result.level != Level.OK]
        print(json.dumps({"format": _FORMAT, "healthy": not problems, "findings": findings}, indent=2))
    else:
        for result in results:
            print(_render(result))
        print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def _render(finding: Finding) -> str:
    label = f"{finding.level}:".ljust(9)
    text = textwrap.fill(
        label + finding.message,
        100,
        subsequent_indent=" " * 9,
        break_on_hyphens=False,
        break_long_words=False,
    )
    # Never wrapped, so that it can be pasted.
    return f"{text}\n    fix: {finding.fix}" if finding.fix else text


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= _LONGEST_WATCH:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to {_LONGEST_WATCH}")


def _peer(text: str) -> IPv4Address | IPv6Address:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IPv4 or IPv6 address") from None
    if address.is_multicast or address.is_unspecified or "%" in text:
        raise argparse.ArgumentTypeError(f"{text} cannot be a peer: give one host's address, with no zone")
    return getattr(address, "ipv4_mapped", None) or address
