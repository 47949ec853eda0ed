"""Attaches and detaches tcx programs without opening any by its ID, which would need CAP_SYS_ADMIN."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from typing import Final

# Debian 12's libbpf is older than tcx, and passes neither a relative ID nor a revision.
_SYSCALLS: Final = {"x86_64": 321, "ppc64le": 361, "s390x": 351}
_GENERIC_SYSCALL: Final = 280
# From linux/bpf.h: commands, flags, and the parts of union bpf_attr that each command reads.
_PROG_DETACH, _PROG_QUERY, _LINK_CREATE = 9, 16, 28
_BEFORE, _AFTER, _BY_ID = 1 << 3, 1 << 4, 1 << 5
_DETACH: Final = struct.Struct("=I4xII4xIQ")
_QUERY: Final = struct.Struct("=II8xQI28xQ")
_LINK: Final = struct.Struct("=IIII16x")
_MAX_PROGRAMS: Final = 64


def _bpf(command: int, attributes: ctypes.Array[ctypes.c_char]) -> int:
    number = _SYSCALLS.get(platform.machine(), _GENERIC_SYSCALL)
    result = ctypes.CDLL(None, use_errno=True).syscall(number, command, attributes, len(attributes) - 1)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)


def link(ifindex: int, side: int, program_fd: int, *, first: bool) -> int:
    """Attaches the program first or last, for as long as the returned descriptor is open."""
    request = _LINK.pack(program_fd, ifindex, side, _BEFORE if first else _AFTER)
    return _bpf(_LINK_CREATE, ctypes.create_string_buffer(request))


def detach_by_id(ifindex: int, side: int, program_id: int) -> bool:
    """Says whether the program was there. Fails with ESTALE if the chain changes meanwhile."""
    found = (ctypes.c_uint32 * _MAX_PROGRAMS)()
    query = ctypes.create_string_buffer(_QUERY.pack(ifindex, side, ctypes.addressof(found), len(found), 0))
    _bpf(_PROG_QUERY, query)
    *_, count, revision = _QUERY.unpack_from(query)
    ids = found[:count]
    if program_id not in ids:
        return False
    # The kernel takes a place in the chain for a program: the first, or the one after another.
    place = ids.index(program_id)
    flags, neighbour = (_AFTER | _BY_ID, ids[place - 1]) if place else (_BEFORE, 0)
    _bpf(_PROG_DETACH, ctypes.create_string_buffer(_DETACH.pack(ifindex, side, flags, neighbour, revision)))
    return True
