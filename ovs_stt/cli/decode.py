"""`ovs-stt decode`: the STT in a capture file, reassembled."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import Any, BinaryIO

from ovs_stt.decode.decoder import Decoded, Decoder, Problem
from ovs_stt.decode.describe import as_line, frame_as_json, plural, problem_as_json
from ovs_stt.decode.pcap import CaptureError, Packet, PcapWriter, read_packets
from ovs_stt.errors import SttError
from ovs_stt.protocol import DEFAULT_PORT, DropReason

_JSON_FORMAT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a pcap or pcapng file, plain or gzip; - for standard input"
    )
    parser.add_argument(
        "--port",
        type=_ports,
        action="extend",
        metavar="PORT[,PORT...]",
        help=f"the TCP ports that are STT (default: {DEFAULT_PORT})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument(
        "-w", "--write", metavar="FILE", help="write the inner Ethernet frames as a pcap file"
    )
    parser.add_argument(
        "--ignore-checksums", action="store_true", help="also decode segments whose TCP checksum is wrong"
    )


def run(args: argparse.Namespace) -> int:
    ports = sorted(set(args.port or [DEFAULT_PORT]))
    decoder = Decoder(ports, verify=not args.ignore_checksums)
    try:
        with ExitStack() as files:
            source = files.enter_context(_open_input(args.file))
            packets = read_packets(source)
            writer = PcapWriter(files.enter_context(_open_output(args.write, source))) if args.write else None
            _decode(packets, decoder, _Report(args.json, writer, ports))
    except CaptureError as error:
        raise SttError(f"{'standard input' if args.file == '-' else args.file} {error}") from None
    return 0


def _decode(packets: Iterator[Packet], decoder: Decoder, report: "_Report") -> None:
    damage = None
    try:
        for packet in packets:
            if not decoder.packets:
                report.start_ns = packet.time_ns
            for event in decoder.feed(packet):
                report.add(event)
    except CaptureError as error:
        # What came before the damage is still worth a report.
        damage = error
    if decoder.packets and decoder.unknown_links.total() == decoder.packets:
        raise CaptureError(
            f"has link type {min(decoder.unknown_links)}; capture on an Ethernet or IP device, or on `any`"
        )
    for problem in decoder.leftovers():
        report.add(problem)
    report.finish(decoder)
    if damage is not None:
        raise damage


class _Report:
    """Text goes out as it comes, so that a live capture can be piped in."""

    def __init__(self, as_json: bool, writer: PcapWriter | None, ports: list[int]) -> None:
        self.start_ns = 0
        self._as_json = as_json
        self._writer = writer
        self._ports = ports
        self._listed: dict[str, list[dict[str, Any]]] = {"frames": [], "problems": []}
        self._frames = 0
        self._written = 0
        self._problems: Counter[str] = Counter()

    def add(self, event: Decoded | Problem) -> None:
        if isinstance(event, Problem):
            self._problems[event.reason] += 1
        else:
            self._add_frame(event)
        if not self._as_json:
            print(as_line(event, self.start_ns))
        elif isinstance(event, Problem):
            self._listed["problems"].append(problem_as_json(event))
        else:
            self._listed["frames"].append(frame_as_json(event))

    def finish(self, decoder: Decoder) -> None:
        if decoder.unknown_links:
            self._problems["unknown_link_type"] = decoder.unknown_links.total()
        if self._as_json:
            summary = {
                "packets": decoder.packets,
                "segments": decoder.segments,
                "copies": decoder.copies,
                "frames": self._frames,
                "written": self._written,
                "problems": dict(sorted(self._problems.items())),
            }
            print(json.dumps({"format": _JSON_FORMAT, **self._listed, "summary": summary}, indent=2))
            return
        counts = [plural(decoder.packets, "packet"), plural(decoder.segments, "STT segment")]
        counts.append(plural(self._frames, "frame"))
        if self._writer is not None:
            counts.append(f"{plural(self._written, 'inner frame')} written")
        print(", ".join(counts + [f"{count} {reason}" for reason, count in sorted(self._problems.items())]))
        if decoder.copies:
            print(
                f"Left out {plural(decoder.copies, 'packet')} that the capture saw again on another device."
            )
        if not decoder.segments:
            print(f"Nothing goes to TCP port {' or '.join(map(str, self._ports))}. Name another with --port.")
        if self._problems["truncated"]:
            print("The capture cut packets short. Capture with `tcpdump -s 0` to keep them whole.")
        if self._problems[DropReason.BAD_CHECKSUM]:
            print("To look into segments with a wrong TCP checksum, add --ignore-checksums.")

    def _add_frame(self, decoded: Decoded) -> None:
        self._frames += 1
        if decoded.drop is not None:
            self._problems[decoded.drop.reason] += 1
        records = [(data, len(data)) for data in decoded.delivered]
        if decoded.truncated:
            self._problems["truncated"] += 1
            records = [(decoded.frame.data[: decoded.captured], len(decoded.frame.data))]
        if self._writer is not None:
            for data, length in records:
                self._writer.write(decoded.time_ns, data, length)
            self._written += len(records)


def _ports(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.isascii() and word.isdigit() and 1 <= int(word) <= 65535 for word in words):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ports from 1 to 65535")
    return [int(word) for word in words]


def _open_input(path: str) -> BufferedReader:
    try:
        return open(sys.stdin.fileno(), "rb", closefd=False) if path == "-" else open(path, "rb")
    except OSError as error:
        raise SttError(f"cannot read {path}: {error.strerror}; name a pcap or pcapng file") from None


def _open_output(path: str, source: BinaryIO) -> BinaryIO:
    if path == "-":
        raise SttError("--write needs a file: standard output carries the report")
    if os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(source.fileno())):
        raise SttError(f"{path} is the capture itself; give --write another file")
    try:
        return open(path, "wb")
    except OSError as error:
        raise SttError(f"cannot write {path}: {error.strerror}; give --write another file") from None
