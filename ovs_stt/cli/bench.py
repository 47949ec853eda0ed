"""`ovs-stt bench`: STT against the bare link and VXLAN, in the lab or between two hosts."""

from __future__ import annotations

import argparse
import ipaddress
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Final, TypeVar

from ovs_stt.errors import SttError

# The lab is imported where it is used: shell completion loads this module too.
if TYPE_CHECKING:
    from ovs_stt.bench.report import Report
    from ovs_stt.bench.settings import Settings

Number = TypeVar("Number", int, float)

_EXAMPLES: Final = """\
examples:
  ovs-stt bench                        bulk TCP on every link profile
  ovs-stt bench accelerator            VXLAN with the accelerator off and on
  ovs-stt bench rr1 udp64 tcp1-wire    some rows
  ovs-stt bench count                  instructions on the kernel datapath, from a checkout
  ovs-stt bench --all --output result.json --chart result.svg
  ovs-stt bench --load result.json --markdown

what the accelerator gains between two hosts that run `ovs-stt run`, with one secret
in OVS_STT_BENCH_TOKEN:
  b# ovs-stt bench --serve 192.0.2.2
  a# ovs-stt bench --peer 192.0.2.2

A missed target is reported, and is no error. The status is 1 if a row could not be measured."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLES
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("rows", nargs="*", metavar="ROW", help="what to measure (default: tcp1 tcp5)")
    parser.add_argument("--all", action="store_true", help="measure every timed row")
    parser.add_argument("--alone", action="store_true", help="do not add wire and split to a tso row")

    method = parser.add_argument_group("method").add_argument
    method(
        "--seconds", type=_within(float, 0.05, 600), help="length of a round (default: 0.2; 2 with --peer)"
    )
    method(
        "--rounds", type=_within(int, 1, 1000), help="rounds for each contender (default: 15; 3 with --peer)"
    )
    method("--congestion", metavar="NAME", help="TCP's congestion control (default: cubic)")
    method("--ports", type=_within(int, 1, 4000), help="size of the rows crowded and ports (default: 1000)")

    counted = parser.add_argument_group("counted rows, which need a checkout").add_argument
    counted(
        "--only", type=_names, metavar="NAME,...", help="measure these contenders, such as bare,geneve,flow"
    )
    counted(
        "--profile",
        type=Path,
        dest="profile_folder",
        metavar="DIR",
        help="write perf's report of each figure",
    )
    counted(
        "--daemon-from", type=Path, metavar="CHECKOUT", help="measure another checkout's daemon and engine"
    )

    output = parser.add_argument_group("output")
    style = output.add_mutually_exclusive_group().add_argument
    style("--json", action="store_true", help="print JSON instead of the table")
    style("--markdown", action="store_true", help="print the table as Markdown")
    output.add_argument("--output", type=Path, metavar="FILE", help="also write the JSON to a file")
    output.add_argument("--chart", type=Path, metavar="FILE", help="draw tcp1 and count-tcp as an SVG file")

    mode = (
        parser.add_argument_group("instead of measuring in the lab")
        .add_mutually_exclusive_group()
        .add_argument
    )
    mode("--list", action="store_true", help="name the rows")
    mode("--load", type=Path, metavar="FILE", help="show a result that --output wrote")
    mode("--serve", type=_address, metavar="ADDRESS", help="be the receiver of one run, on this own address")
    mode("--peer", type=_address, metavar="ADDRESS", help="measure from here to a host that serves")


def run(args: argparse.Namespace) -> int:
    from ovs_stt.bench import chart, remote, rows, table
    from ovs_stt.bench.report import Report
    from ovs_stt.bench.run import check_machine

    if args.rows and (args.all or args.list or args.load or args.serve):
        raise SttError("row names do not go with --all, --list, --load or --serve; leave one of them out")
    if args.list:
        width = max(len(row.name) for row in rows.ALL_ROWS)
        print("\n".join(f"{row.name:{width}}  {row.title}" for row in rows.ALL_ROWS))
        return 0
    if args.serve:
        check_machine(_settings(args))
        remote.serve(args.serve, sys.stderr)
        return 0

    for path in (args.output, args.chart):
        _check_writable(path)
    report = Report.load(args.load) if args.load else _measure(args)
    # The file comes first: a closed pipe must not cost the figures.
    if args.output:
        args.output.write_text(f"{report.to_json()}\n", encoding="utf-8")
    print(report.to_json() if args.json else (table.as_markdown if args.markdown else table.as_text)(report))
    if args.chart:
        args.chart.write_text(chart.as_svg(report), encoding="utf-8")
    return 1 if any(row.error for row in report.rows) else 0


def _measure(args: argparse.Namespace) -> Report:
    from ovs_stt.bench import remote, rows
    from ovs_stt.bench.counted import load_counter
    from ovs_stt.bench.run import check_machine, run_benchmark

    settings = _settings(args)
    choices = {
        name: value for name in ("only", "profile_folder", "daemon_from") if (value := getattr(args, name))
    }
    is_counted = any(name.startswith("count") for name in args.rows)
    if choices and not is_counted:
        raise SttError(
            "--only, --profile and --daemon-from are for counted rows; name one, such as count-tcp"
        )
    counter = load_counter(**choices) if is_counted else None
    if args.peer:
        workloads = remote.select(remote.PORTABLE if args.all else args.rows or rows.HEADLINE)
        _check_chart(args, [workload.name for workload in workloads])
        check_machine(settings)
        with remote.connect(args.peer) as pair:
            paired = [rows.TrafficRow(workload, contenders=pair.contenders) for workload in workloads]
            return run_benchmark(paired, settings, sys.stderr, pair.machines)
    chosen = rows.TIMED_ROWS if args.all else rows.select(args.rows or rows.HEADLINE, args.alone)
    _check_chart(args, [row.name for row in chosen])
    check_machine(settings)
    return run_benchmark(chosen, settings, sys.stderr, counter=counter)


def _settings(args: argparse.Namespace) -> Settings:
    from ovs_stt.bench.settings import Settings

    # On a real link TCP needs longer to reach its speed.
    defaults = Settings(seconds=2, rounds=3) if args.peer else Settings()
    given = {name: getattr(args, name) for name in ("seconds", "rounds", "congestion", "ports")}
    return replace(defaults, **{name: value for name, value in given.items() if value is not None})


def _check_chart(args: argparse.Namespace, row_names: Sequence[str]) -> None:
    from ovs_stt.bench import chart

    if args.chart and not any(map(chart.is_charted, row_names)):
        raise SttError(f"--chart draws {chart.TIMED} and {chart.COUNTED}; add {chart.TIMED} to the rows")


def _check_writable(path: Path | None) -> None:
    """Say so now, not after minutes of measuring."""
    if path is None:
        return
    if (
        path.is_dir()
        or not path.parent.is_dir()
        or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
        raise SttError(f"cannot write {path}; name a file in a folder that exists and is writable")


def _within(kind: type[Number], lowest: Number, highest: Number) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if lowest <= (value := kind(text)) <= highest:
                return value
        except ValueError:
            pass
        what = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"{text!r} is not {what} from {lowest} to {highest}")

    return parse


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _address(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IPv4 address") from None
