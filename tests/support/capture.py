"""Capture packets, and read them as bytes or through tshark."""

import ctypes
import errno
import itertools
import socket
import struct

from ovs_stt.lab.process import run_command
from ovs_stt.lab.tools import find_tool
from ovs_stt.linux.sockets import ETH_P_ALL, SO_ATTACH_FILTER, SO_RCVBUFFORCE

# From asm-generic/socket.h, linux/if_packet.h and linux/if_arp.h.
_SO_TIMESTAMP = 29
_SOL_PACKET, _PACKET_STATISTICS, _PACKET_AUXDATA = 263, 6, 8
_TP_STATUS_VLAN_VALID = 0x10
_ARPHRD_NONE = 0xFFFE

_LINKTYPE_ETHERNET, _LINKTYPE_RAW = 1, 101
_LONGEST_PACKET = 1 << 18
_QUEUE_BYTES = 1 << 28
_TSHARK_OPTIONS = (
    *("--enable-heuristic", "stt_ip"),
    *("-o", "ip.try_heuristic_first:TRUE"),
    *("-o", "stt.check_checksum:TRUE"),
    *("-o", "ip.check_checksum:TRUE"),
    *("-o", "tcp.check_checksum:TRUE"),
    *("-o", "udp.check_checksum:TRUE"),
)
_file_numbers = itertools.count(1)


def read_fields(path, *fields, where="", options=()):
    """One tuple of strings for each packet that matches the display filter `where`.

    A field that occurs twice, as "ip.src" does in a tunnel, reads "outer,inner". STT is decoded
    and checksums are checked: "stt.checksum.status" and its like are "1" when good.
    """
    columns = [word for field in fields for word in ("-e", field)]
    command = [find_tool("tshark"), "-n", "-r", str(path), *_TSHARK_OPTIONS, *options, "-Y", where]
    output = run_command([*command, "-T", "fields", *columns]).stdout
    return [tuple(line.split("\t")) for line in output.splitlines()]


def is_firewall_syn(frame):
    """The engine shows these to its own host's firewall. They are never on the wire."""
    # With or without an Ethernet header. Behind the SYN may be the rest of the segment that it was made of.
    tcp_headers = (frame[start:][:20] for start in (20, 34, 40, 54))
    return any(tcp[:2] == b"\xbf\xff" and tcp[12:16] == b"\x50\x02\xff\xff" for tcp in tcp_headers)


class Capture:
    """Records a device's packets while the `with` block lasts.

    `expression` is a tcpdump filter and `direction` "in", "out" or "inout". The packets queue in a socket
    of this process: unlike tcpdump, that starts at once, loses no burst and cuts off no tail.
    """

    def __init__(self, namespace, device, expression="", direction="inout"):
        assert direction in ("in", "out", "inout")
        self.path = namespace.directory / f"{device}-{next(_file_numbers)}.pcap"
        self.missed = 0  # Packets that overflowed the queue; known once the capture ends.
        self._namespace = namespace
        self._device = device
        self._expression = expression
        self._direction = direction
        self._frames = []

    def __enter__(self):
        self._socket = self._namespace.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _QUEUE_BYTES)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        if self._expression:
            self._attach_filter()
        self._socket.bind((self._device, ETH_P_ALL))
        link_type = _LINKTYPE_RAW if self._socket.getsockname()[3] == _ARPHRD_NONE else _LINKTYPE_ETHERNET
        self.path.write_bytes(struct.pack("=IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, _LONGEST_PACKET, link_type))
        return self

    def __exit__(self, *_):
        with self._socket:
            self._collect()
            self.missed = struct.unpack("II", self._socket.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]

    def frames(self):
        """The packets so far, as bytes. Works during the capture too."""
        self._collect()
        return list(self._frames)

    def fields(self, *fields, where="", options=()):
        """See `read_fields`. tshark takes many seconds to start in the guest; prefer `frames` there."""
        self._collect()
        return read_fields(self.path, *fields, where=where, options=options)

    def _attach_filter(self):
        listing = self._namespace.run("tcpdump", "-p", "-ddd", "-i", self._device, self._expression).stdout
        lines = listing.splitlines()[1:]
        code = ctypes.create_string_buffer(
            b"".join(struct.pack("HBBI", *map(int, line.split())) for line in lines)
        )
        program = struct.pack("HP", len(lines), ctypes.addressof(code))
        self._socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)

    def _collect(self):
        with self.path.open("ab") as file:
            for frame, ancillary in self._queued_packets():
                status, *_, tag, tag_type = struct.unpack("IIIHHHH", ancillary[_SOL_PACKET, _PACKET_AUXDATA])
                if status & _TP_STATUS_VLAN_VALID:  # The kernel keeps the outer tag beside the packet.
                    frame = frame[:12] + struct.pack("!HH", tag_type, tag) + frame[12:]
                time = struct.unpack("ll", ancillary[socket.SOL_SOCKET, _SO_TIMESTAMP])
                file.write(struct.pack("=IIII", *time, len(frame), len(frame)) + frame)
                self._frames.append(frame)

    def _queued_packets(self):
        while self._socket.fileno() >= 0:
            try:
                frame, ancillary, _, (_, _, packet_type, *_) = self._socket.recvmsg(_LONGEST_PACKET, 256)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno == errno.ENETDOWN:  # Reported once; the packets before it still wait.
                    continue
                raise
            if is_firewall_syn(frame):
                continue
            if self._direction in ("inout", "out" if packet_type == socket.PACKET_OUTGOING else "in"):
                yield frame, {(level, kind): data for level, kind, data in ancillary}
