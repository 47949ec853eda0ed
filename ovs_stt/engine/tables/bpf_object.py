"""Loads the eBPF programs, with new tables or with those of the engine that is already running."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from ovs_stt.engine.tables import layout
from ovs_stt.errors import SttError
from ovs_stt.linux import features
from ovs_stt.linux.libbpf import LoadError, Map, Programs, library, possible_cpus

_OBJECT: Final = Path(__file__).parents[1] / "bpf" / "engine.o"
# Each daemon makes these anew, so their layout and size may change from one release to the next.
_NOT_HANDED_OVER: Final = {
    "stt_scratch",
    "stt_slow_frames",
    "stt_slow_ends",
    "stt_options",
    "stt_addresses",
    "stt_devices",
    "stt_underlays",
}
_CACHED_BY_PROGRAMS: Final = ("stt_entrances", "stt_matches", "stt_paths", "stt_senders", "stt_underlays")


@contextlib.contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns the kernel's refusal into an error for the operator."""
    try:
        yield
    except PermissionError as error:
        raise SttError(
            f"cannot {action} ({error.strerror}): run as root outside any user namespace, with "
            "CAP_NET_ADMIN, CAP_NET_RAW, CAP_BPF, CAP_PERFMON and, for STT ports, CAP_SYS_ADMIN"
        ) from None
    except OSError as error:
        raise SttError(f"cannot {action}: {error}; `dmesg` may say why") from None


def check_host() -> None:
    """Refuses, by name, what any of our eBPF objects would miss. It needs no privilege itself."""
    if os.geteuid():
        raise SttError("the engine needs root to load eBPF programs and make devices: run it with sudo")
    features.check_capabilities()
    library()
    features.check_kernel()


def load_programs(path: Path, reuse: Mapping[str, Map]) -> Programs:
    """Loads an object. A refusal comes as an error for the operator."""
    try:
        return Programs(path, reuse)
    except OSError as error:
        raise _load_error(error) from None


def state_format(maps: Mapping[str, Map]) -> int:
    stored = maps["stt_format"].get(layout.FIRST) if "stt_format" in maps else None
    return int(layout.INDEX.unpack(stored)[0]) if stored else 0


class BpfObject:
    def __init__(self, running: Mapping[str, Map]) -> None:
        if running and state_format(running) != layout.STATE_FORMAT:
            raise SttError(
                f"the running engine's state has format {state_format(running)}, and this release reads "
                f"format {layout.STATE_FORMAT}: start the newer release again, or remove all STT ports "
                "with `ovs-stt cleanup`"
            )
        kept = {name: each for name, each in running.items() if name not in _NOT_HANDED_OVER}
        self._programs = load_programs(_OBJECT, kept)
        self._programs.bind_all_maps()
        self.programs = self._programs.fds
        self.settings = layout.Settings.unpack(self.single("stt_settings"))
        if not running:
            self["stt_format"].put(layout.FIRST, layout.INDEX.pack(layout.STATE_FORMAT))
            self.configure(cpu_bits=(possible_cpus() - 1).bit_length(), hash_seed=secrets.randbits(32))
        for name in _CACHED_BY_PROGRAMS:
            self[name].on_change = self._void_caches
        self._void_caches()

    def __getitem__(self, name: str) -> Map:
        return self._programs.maps[name]

    def single(self, name: str) -> bytes:
        """The value of a table with one entry."""
        return self[name].get(layout.FIRST) or b""

    def configure(self, **changes: int) -> None:
        settings = self.settings._replace(**changes)
        if settings != self.settings:
            self["stt_settings"].put(layout.FIRST, settings.pack())
            self.settings = settings

    def ipsec_stamp(self) -> int:
        """What the programs make of the host's IPsec policies now. Any change to those changes it."""
        return self._programs.run("stt_ipsec_stamp")

    def _void_caches(self) -> None:
        # Never 0, which is what an empty cache holds.
        self.configure(generation=self.settings.generation % 0xFFFFFFFF + 1)

    def close(self) -> None:
        self._programs.close()


def _load_error(error: OSError) -> SttError:
    if error.errno == errno.EPERM:
        remedy = "run as root outside any user namespace, and under no seccomp profile that forbids bpf()"
    elif isinstance(error, LoadError) and "PROG LOAD LOG" in error.log:
        remedy = (
            f"its verifier rejects a program, so please report this with the release, {os.uname().release}, "
            f"and the end of its log:\n{error.log}"
        )
    else:
        remedy = (
            "it needs CONFIG_BPF_SYSCALL, CONFIG_BPF_JIT and CONFIG_BPF_EVENTS, "
            "and must not be locked down for confidentiality"
        )
    return SttError(f"the kernel refused the eBPF engine ({error.strerror}): {remedy}")
