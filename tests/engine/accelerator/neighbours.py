"""Stand-ins for other software's tc filters and tcx programs."""

import ctypes
import os
import struct
from contextlib import contextmanager

from ovs_stt.linux import libbpf

PASS, DROP, NEXT = 0, 2, -1
_SCHED_CLS = 3
_RETURN = 6


@contextmanager
def dropping_filter(host, side, expression, priority=1):
    """A tc filter on eth0 that drops what matches a tcpdump expression, and leaves the rest to others."""
    count, *lines = host.run("tcpdump", "-ddd", "-y", "EN10MB", "-i", "lo", expression).stdout.splitlines()
    instructions = [line.split() for line in lines]
    for instruction in instructions:
        if int(instruction[0]) == _RETURN:
            instruction[3] = str(DROP if int(instruction[3]) else NEXT & 0xFFFFFFFF)
    code = ",".join([count, *map(" ".join, instructions)])
    place = "dev", "eth0", side, "pref", priority, "handle", 1, "bpf"
    host.run("tc", "qdisc", "add", "dev", "eth0", "clsact", check=False)
    host.run("tc", "filter", "add", *place, "da", "bytecode", code)
    try:
        yield
    finally:
        host.run("tc", "filter", "delete", *place, check=False)


@contextmanager
def tcx_program(host, name, side, verdict, first=False):
    """One on eth0 that gives every packet the same verdict."""
    code = struct.pack("=BBhi", 0xB7, 0, 0, verdict) + struct.pack("=BBhi", 0x95, 0, 0, 0)
    library = libbpf.library()
    fd = library.bpf_prog_load(_SCHED_CLS, name.encode(), b"GPL", code, ctypes.c_size_t(2), None)
    assert fd >= 0
    ifindex = host.ip_json("link show dev eth0")[0]["ifindex"]
    side = libbpf.TCX_INGRESS if side == "ingress" else libbpf.TCX_EGRESS
    with host.entered():
        assert library.bpf_prog_attach(fd, ifindex, side, 8 if first else 0) == 0
    try:
        yield
    finally:
        with host.entered():
            libbpf.tcx_detach(ifindex, side, fd)
        os.close(fd)
