"""Reading pcap and pcapng, and writing pcap.

dpkt would not do: it reads all of a pcapng file as if it came from the first interface, and it does not
say how long a packet was before the capture cut it.
"""

import gzip
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase, BufferedReader
from typing import BinaryIO

from ovs_stt.errors import SttError

ETHERNET = 1
NANOSECONDS = 10**9

# The magic number gives the byte order and the ticks in a second.
_PCAP_MAGICS = {
    b"\xa1\xb2\xc3\xd4": (">", 10**6),
    b"\xd4\xc3\xb2\xa1": ("<", 10**6),
    b"\xa1\xb2\x3c\x4d": (">", 10**9),
    b"\x4d\x3c\xb2\xa1": ("<", 10**9),
}
_SECTION = b"\x0a\x0d\x0d\x0a"
_SECTION_ORDERS = {b"\x1a\x2b\x3c\x4d": ">", b"\x4d\x3c\x2b\x1a": "<"}
_INTERFACE, _SIMPLE_PACKET, _ENHANCED_PACKET = 1, 3, 6
_TIME_RESOLUTION, _TIME_OFFSET = 9, 14
_GZIP_MAGIC = b"\x1f\x8b"
# Each format's name, and the command that unpacks it.
_OTHER_COMPRESSIONS = {
    b"BZh": ("bzip2", "bzcat"),
    b"\xfd7zX": ("xz", "xzcat"),
    b"\x28\xb5\x2f\xfd": ("zstd", "zstdcat"),
    b"\x04\x22\x4d\x18": ("lz4", "lz4cat"),
    b"PK\x03\x04": ("zip", "unzip -p"),
}
_ENDS_EARLY = "ends in the middle of a record; stop the capture before you copy its file"
# Far above any packet. A larger length is damage, and must not be allocated.
_MAX_RECORD = 16 << 20
_SNAP_LENGTH = 262144


class CaptureError(SttError):
    """The file is no capture, or cannot be read any further. The text follows the file's name."""


@dataclass(frozen=True, slots=True)
class Packet:
    time_ns: int
    link_type: int
    data: bytes
    # More than `len(data)` if the capture's snap length cut the packet.
    length: int
    # Of a pcapng file's several interfaces.
    interface: int = 0


@dataclass(frozen=True)
class _Interface:
    link_type: int
    snap_length: int
    ticks: int
    offset: int


def read_packets(source: BufferedReader) -> Iterator[Packet]:
    """Refuses at once what is no capture. Damage further on is raised after the packets before it."""
    file = gzip.GzipFile(fileobj=source) if source.peek(2).startswith(_GZIP_MAGIC) else source
    magic = _read_up_to(file, 4)
    if magic in _PCAP_MAGICS:
        return _read_pcap(file, *_PCAP_MAGICS[magic])
    if magic == _SECTION:
        return _read_pcapng(file)
    for start, (name, command) in _OTHER_COMPRESSIONS.items():
        if magic.startswith(start):
            raise CaptureError(f"is compressed with {name}; use `{command} FILE | ovs-stt decode -`")
    fault = "is not a pcap or pcapng file" if magic else "is empty"
    raise CaptureError(f"{fault}; make a capture with `tcpdump -i DEVICE -w FILE tcp port 7471`")


def _read_up_to(file: BufferedIOBase, length: int) -> bytes:
    try:
        return file.read(length)
    except EOFError:
        raise CaptureError(_ENDS_EARLY) from None
    except (gzip.BadGzipFile, zlib.error):
        raise _damaged("invalid gzip data") from None


def _read(file: BufferedIOBase, length: int) -> bytes:
    if not 0 <= length <= _MAX_RECORD:
        raise _damaged("a record of impossible length")
    data = _read_up_to(file, length)
    if len(data) < length:
        raise CaptureError(_ENDS_EARLY)
    return data


def _damaged(what: str) -> CaptureError:
    return CaptureError(f"is damaged: it has {what}; copy it again, in binary mode")


def _read_pcap(file: BufferedIOBase, order: str, ticks: int) -> Iterator[Packet]:
    # The field's upper half describes a frame check sequence, which lies past the IP length anyway.
    link_type = struct.unpack(order + "16xI", _read(file, 20))[0] & 0xFFFF
    while start := _read_up_to(file, 1):
        seconds, fraction, captured, length = struct.unpack(order + "4I", start + _read(file, 15))
        time_ns = seconds * NANOSECONDS + fraction * NANOSECONDS // ticks
        yield Packet(time_ns, link_type, _read(file, captured), max(length, captured))


def _read_pcapng(file: BufferedIOBase) -> Iterator[Packet]:
    interfaces: list[_Interface] = []
    time_ns = 0
    try:
        for order, kind, body in _read_blocks(file):
            if kind == int.from_bytes(_SECTION):
                interfaces = []
            elif kind == _INTERFACE:
                interfaces.append(_parse_interface(order, body))
            elif kind == _ENHANCED_PACKET:
                index, high, low, captured, length = struct.unpack_from(order + "5I", body)
                interface = interfaces[index]
                time_ns = (high << 32 | low) * NANOSECONDS // interface.ticks + interface.offset * NANOSECONDS
                data = body[20 : 20 + captured]
                yield Packet(time_ns, interface.link_type, data, max(length, captured), index)
            elif kind == _SIMPLE_PACKET:
                # This kind has no time of its own.
                (length,) = struct.unpack_from(order + "I", body)
                captured = min(length, interfaces[0].snap_length or length)
                yield Packet(time_ns, interfaces[0].link_type, body[4 : 4 + captured], length)
    except struct.error:
        raise _damaged("a block too short for its kind") from None
    except IndexError:
        raise _damaged("a packet of an unknown interface") from None


def _read_blocks(file: BufferedIOBase) -> Iterator[tuple[str, int, bytes]]:
    """The byte order, kind and body of each block. The first block's kind has been read already."""
    start, order = _SECTION, "<"
    while start:
        # The smallest block: its kind, and its length twice.
        head = start + _read(file, 12 - len(start))
        if head.startswith(_SECTION):
            if head[8:] not in _SECTION_ORDERS:
                raise _damaged("a section of unknown byte order")
            order = _SECTION_ORDERS[head[8:]]
        kind, length = struct.unpack_from(order + "II", head)
        block = head + _read(file, length - 12)
        if block[-4:] != block[4:8]:
            raise _damaged("a block whose two lengths differ")
        yield order, kind, block[8:-4]
        start = _read_up_to(file, 1)


def _parse_interface(order: str, body: bytes) -> _Interface:
    link_type, snap_length = struct.unpack_from(order + "H2xI", body)
    ticks, offset, at = 10**6, 0, 8
    while at < len(body):
        code, length = struct.unpack_from(order + "HH", body, at)
        if code == _TIME_RESOLUTION:
            (exponent,) = struct.unpack_from("B", body, at + 4)
            ticks = (2 if exponent & 0x80 else 10) ** (exponent & 0x7F)
        elif code == _TIME_OFFSET:
            (offset,) = struct.unpack_from(order + "q", body, at + 4)
        at += 4 + (length + 3) // 4 * 4
    return _Interface(link_type, snap_length, ticks, offset)


class PcapWriter:
    """Ethernet frames as classic pcap, which every tool reads."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        file.write(struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, _SNAP_LENGTH, ETHERNET))

    def write(self, time_ns: int, data: bytes, length: int) -> None:
        seconds, microseconds = divmod(time_ns // 1000, 10**6)
        self._file.write(struct.pack("<4I", seconds & 0xFFFFFFFF, microseconds, len(data), length) + data)
