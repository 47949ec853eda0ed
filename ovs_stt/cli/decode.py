"""`ovs-stt decode`: the STT in a capture file, reassembled."""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from typing import BinaryIO

from ovs_stt.decode.decoder import Decoder
from ovs_stt.decode.pcap import CaptureError, Packet, PcapWriter, read_packets
from ovs_stt.decode.report import JsonDocument, Report
from ovs_stt.errors import SttError
from ovs_stt.protocol import DEFAULT_PORT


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
            document = JsonDocument(files.enter_context(tempfile.TemporaryFile("w+"))) if args.json else None
            _decode(packets, decoder, Report(document, writer, ports))
    except CaptureError as error:
        raise SttError(f"{'standard input' if args.file == '-' else args.file} {error}") from None
    return 0


def _decode(packets: Iterator[Packet], decoder: Decoder, report: Report) -> None:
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
