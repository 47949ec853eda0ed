"""The few libbpf calls that the engine needs, through ctypes."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

from ovs_stt.errors import SttError

_PER_CPU_KINDS: Final = (5, 6)
_LIBBPF_WARN: Final = 0
_MAX_MAPS_OF_PROGRAM: Final = 128
_MAX_TCX_PROGRAMS: Final = 64
TCX_INGRESS: Final = 46
TCX_EGRESS: Final = 47
_REPLACE: Final = 1 << 2
_ATTACH_FIRST: Final = 1 << 3
# A verifier's log is long, and ends with the cause.
_LOG_LINES: Final = 40
# From linux/bpf.h: struct bpf_map_info and struct bpf_prog_info, each up to its name.
_MAP_INFO: Final = struct.Struct("=I4xIII4x16s")
_PROGRAM_INFO: Final = struct.Struct("=4xI44xIQ16s")
# From bpf/bpf.h: struct bpf_test_run_opts with its size, the packet and its length, up to the result.
_TEST_RUN: Final = struct.Struct("NP8xI28xI4x")
# struct bpf_prog_attach_opts with its size, the flags and the program to replace.
_ATTACH_OPTIONS: Final = struct.Struct("NIi")

_POINTER, _INT, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
# Name: result type, then the argument types.
_PROTOTYPES: Final[dict[str, tuple[Any, ...]]] = {
    "bpf_object__open_file": (_POINTER, _TEXT, _POINTER),
    "bpf_object__load": (_INT, _POINTER),
    "bpf_object__close": (None, _POINTER),
    "bpf_object__next_map": (_POINTER, _POINTER, _POINTER),
    "bpf_object__next_program": (_POINTER, _POINTER, _POINTER),
    "bpf_program__name": (_TEXT, _POINTER),
    "bpf_program__fd": (_INT, _POINTER),
    "bpf_map__name": (_TEXT, _POINTER),
    "bpf_map__fd": (_INT, _POINTER),
    "bpf_map__max_entries": (ctypes.c_uint32, _POINTER),
    "bpf_map__set_max_entries": (_INT, _POINTER, ctypes.c_uint32),
    "bpf_map__reuse_fd": (_INT, _POINTER, _INT),
    "bpf_map_update_elem": (_INT, _INT, _TEXT, _TEXT, ctypes.c_uint64),
}


_warnings: collections.deque[str] = collections.deque(maxlen=_LOG_LINES)


class LoadError(OSError):
    """The kernel refused an object. `log` holds the last of what its verifier and libbpf said."""

    def __init__(self, code: int) -> None:
        super().__init__(code, os.strerror(code))
        self.log = "\n".join(_warnings)


@ctypes.CFUNCTYPE(_INT, _INT, _TEXT, _POINTER)  # type: ignore[untyped-decorator, unused-ignore]
def _log_message(level: int, template: bytes, arguments: int) -> int:
    if level == _LIBBPF_WARN:
        text = ctypes.create_string_buffer(1 << 24)
        ctypes.CDLL(None).vsnprintf(text, ctypes.c_size_t(len(text)), template, _POINTER(arguments))
        _warnings.extend(text.value.decode(errors="replace").splitlines())
    return 0


@functools.cache
def library() -> ctypes.CDLL:
    try:
        libbpf = ctypes.CDLL("libbpf.so.1", use_errno=True)
        for name, (result, *arguments) in _PROTOTYPES.items():
            function = getattr(libbpf, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise SttError(
            f"cannot load libbpf 1.0 or later ({error}): install it with `apt-get install libbpf1` "
            "or `dnf install libbpf`"
        ) from None
    libbpf.libbpf_set_print(_log_message)
    return libbpf


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


@functools.cache
def possible_cpus() -> int:
    return _checked(library().libbpf_num_possible_cpus())


def _object_info(fd: int, request: bytes) -> bytes:
    info = ctypes.create_string_buffer(request, len(request))
    _checked(library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(len(info)))))
    return info.raw


class Map:
    """A BPF map with bytes for keys and values. A per-CPU value is all CPUs' values in a row."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.on_change: Callable[[], None] = lambda: None
        info = _MAP_INFO.unpack(_object_info(fd, bytes(_MAP_INFO.size)))
        kind, self._key_size, value_size, self.capacity, name = info
        self.name: str = name.rstrip(b"\0").decode()
        self.value_size: int = value_size * (possible_cpus() if kind in _PER_CPU_KINDS else 1)

    def get(self, key: bytes) -> bytes | None:
        value = ctypes.create_string_buffer(self.value_size)
        result = library().bpf_map_lookup_elem(self.fd, self._fitting(key, self._key_size), value)
        if result == -errno.ENOENT:
            return None
        _checked(result)
        return value.raw

    def put(self, key: bytes, value: bytes) -> None:
        key, value = self._fitting(key, self._key_size), self._fitting(value, self.value_size)
        _checked(library().bpf_map_update_elem(self.fd, key, value, 0))
        self.on_change()

    def discard(self, key: bytes) -> None:
        result = library().bpf_map_delete_elem(self.fd, self._fitting(key, self._key_size))
        if result != -errno.ENOENT:
            _checked(result)
            self.on_change()

    def keys(self) -> list[bytes]:
        keys: list[bytes] = []
        key = ctypes.create_string_buffer(self._key_size)
        # The walk starts over when the kernel deletes the current key, so it needs a bound.
        while len(keys) < self.capacity:
            if library().bpf_map_get_next_key(self.fd, keys[-1] if keys else None, key):
                break
            keys.append(key.raw)
        return list(dict.fromkeys(keys))

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        keys = self.keys()
        return ((key, value) for key in keys if (value := self.get(key)) is not None)

    def replace_all(self, entries: Mapping[bytes, bytes]) -> None:
        """Adds before it removes, so that no wanted key is ever absent."""
        for key, value in entries.items():
            self.put(key, value)
        for key in set(self.keys()) - entries.keys():
            self.discard(key)

    def _fitting(self, data: bytes, size: int) -> bytes:
        if len(data) != size:
            raise SttError(f"the eBPF object does not match this program ({self.name}): reinstall ovs-stt")
        return data


class Programs:
    """A loaded object file. Arrays declared with no size get one entry for each CPU."""

    def __init__(self, path: Path, reuse: Mapping[str, Map]) -> None:
        libbpf = library()
        self._object = libbpf.bpf_object__open_file(os.fsencode(path), None)
        if not self._object:
            cause = os.strerror(ctypes.get_errno())
            raise SttError(f"cannot open the eBPF object {path} ({cause}): reinstall ovs-stt")
        try:
            maps = {libbpf.bpf_map__name(m).decode(): m for m in self._each(libbpf.bpf_object__next_map)}
            for name, handle in maps.items():
                if name in reuse:
                    _checked(libbpf.bpf_map__reuse_fd(handle, reuse[name].fd))
                elif not libbpf.bpf_map__max_entries(handle):
                    _checked(libbpf.bpf_map__set_max_entries(handle, possible_cpus()))
            _warnings.clear()
            if code := -libbpf.bpf_object__load(self._object):
                raise LoadError(code)
            self.maps = {name: Map(libbpf.bpf_map__fd(handle)) for name, handle in maps.items()}
        except OSError:
            self.close()
            raise
        self.fds: dict[str, int] = {
            libbpf.bpf_program__name(handle).decode(): libbpf.bpf_program__fd(handle)
            for handle in self._each(libbpf.bpf_object__next_program)
        }

    def bind_all_maps(self) -> None:
        """Makes every map live as long as any of the programs, and findable through it."""
        for program in self.fds.values():
            for each in self.maps.values():
                _checked(library().bpf_prog_bind_map(program, each.fd, None))

    def run(self, program: str) -> int:
        """Runs a program once, on an empty frame, and returns its result."""
        frame = ctypes.create_string_buffer(64)
        request = _TEST_RUN.pack(_TEST_RUN.size, ctypes.addressof(frame), len(frame), 0)
        options = ctypes.create_string_buffer(request)
        _checked(library().bpf_prog_test_run_opts(self.fds[program], options))
        return int(_TEST_RUN.unpack_from(options)[-1])

    def close(self) -> None:
        library().bpf_object__close(self._object)
        self._object = None

    def _each(self, next_handle: Any) -> Iterator[int]:
        handle = None
        while handle := next_handle(self._object, handle):
            yield handle


class ProgramInfo(NamedTuple):
    id: int
    # The kernel keeps the first 15 characters.
    name: str
    map_ids: list[int]


def program_info(fd: int) -> ProgramInfo:
    ids = (ctypes.c_uint32 * _MAX_MAPS_OF_PROGRAM)()
    info = _object_info(fd, _PROGRAM_INFO.pack(0, len(ids), ctypes.addressof(ids), b""))
    program_id, count, _, name = _PROGRAM_INFO.unpack(info)
    return ProgramInfo(program_id, name.rstrip(b"\0").decode(), ids[:count])


@contextlib.contextmanager
def opened_program(program_id: int) -> Iterator[int]:
    fd = _checked(library().bpf_prog_get_fd_by_id(program_id))
    try:
        yield fd
    finally:
        os.close(fd)


def maps_of_program(program_id: int) -> dict[str, Map]:
    """The caller closes the maps' descriptors."""
    with opened_program(program_id) as fd:
        maps = [Map(_checked(library().bpf_map_get_fd_by_id(each))) for each in program_info(fd).map_ids]
    return {each.name: each for each in maps}


def tcx_programs(ifindex: int, side: int) -> list[int] | None:
    """The IDs of the programs at a device's tcx ingress or egress, in their order. None before Linux 6.6."""
    ids, count = (ctypes.c_uint32 * _MAX_TCX_PROGRAMS)(), ctypes.c_uint32(_MAX_TCX_PROGRAMS)
    result = library().bpf_prog_query(ifindex, side, 0, None, ids, ctypes.byref(count))
    if result == -errno.EINVAL:
        return None
    _checked(result)
    return ids[: count.value]


def tcx_attach_first(ifindex: int, side: int, program_fd: int) -> None:
    """Unlike a BPF link, this attachment outlives the process."""
    _checked(library().bpf_prog_attach(program_fd, ifindex, side, _ATTACH_FIRST))


def tcx_replace(ifindex: int, side: int, old_fd: int, new_fd: int) -> None:
    """Each packet meets the one or the other."""
    options = ctypes.create_string_buffer(_ATTACH_OPTIONS.pack(_ATTACH_OPTIONS.size, _REPLACE, old_fd))
    _checked(library().bpf_prog_attach_opts(new_fd, ifindex, side, options))


def tcx_detach(ifindex: int, side: int, program_fd: int) -> None:
    _checked(library().bpf_prog_detach2(program_fd, ifindex, side))
