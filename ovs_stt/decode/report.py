"""Prints frames and problems as they come, so that a capture may be live, or larger than memory."""

import json
import shutil
import sys
import textwrap
from collections import Counter
from typing import IO, Any

from ovs_stt.decode.decoder import Decoded, Decoder, Problem
from ovs_stt.decode.describe import as_line, frame_as_json, plural, problem_as_json
from ovs_stt.decode.pcap import PcapWriter
from ovs_stt.protocol import DropReason

_JSON_FORMAT = 1


class _JsonList:
    """A member of the document, written one item at a time. `opening` waits for the first of them."""

    def __init__(self, file: IO[str], opening: str) -> None:
        self._file = file
        self._opening = opening
        self._empty = True

    def add(self, item: dict[str, Any]) -> None:
        self._file.write(f"{self._opening}\n" if self._empty else ",\n")
        self._file.write(textwrap.indent(json.dumps(item, indent=2), " " * 4))
        self._empty = False

    def close(self) -> None:
        self._file.write(f"{self._opening}],\n" if self._empty else "\n  ],\n")


class JsonDocument:
    """The problems follow the frames in the document, so they wait in the file `spool`."""

    def __init__(self, spool: IO[str]) -> None:
        self._spool = spool
        self._frames = _JsonList(sys.stdout, f'{{\n  "format": {_JSON_FORMAT},\n  "frames": [')
        self._problems = _JsonList(spool, '  "problems": [')

    def add(self, event: Decoded | Problem) -> None:
        if isinstance(event, Problem):
            self._problems.add(problem_as_json(event))
        else:
            self._frames.add(frame_as_json(event))

    def finish(self, summary: dict[str, Any]) -> None:
        self._frames.close()
        self._problems.close()
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, sys.stdout)
        print(json.dumps({"summary": summary}, indent=2).removeprefix("{\n"))


class Report:
    """In text, unless there is a `document`."""

    def __init__(self, document: JsonDocument | None, writer: PcapWriter | None, ports: list[int]) -> None:
        self.start_ns = 0
        self._document = document
        self._writer = writer
        self._ports = ports
        self._frames = 0
        self._written = 0
        self._problems: Counter[str] = Counter()

    def add(self, event: Decoded | Problem) -> None:
        if isinstance(event, Problem):
            self._problems[event.reason] += 1
        else:
            self._add_frame(event)
        if self._document:
            self._document.add(event)
        else:
            print(as_line(event, self.start_ns))

    def finish(self, decoder: Decoder) -> None:
        if decoder.unknown_links:
            self._problems["unknown_link_type"] = decoder.unknown_links.total()
        if self._document:
            summary = {
                "packets": decoder.packets,
                "segments": decoder.segments,
                "copies": decoder.copies,
                "frames": self._frames,
                "written": self._written,
                "problems": dict(sorted(self._problems.items())),
            }
            self._document.finish(summary)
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
