"""The count of the guest's instructions: its time, less what it spent with nothing to do."""

import ctypes
import mmap
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ovs_stt.lab import wait_until

# For x86-64: `again: inc qword [rdi]; jmp again`.
_LOOP = bytes.fromhex("48ff07 ebfb")
_INSTRUCTIONS_PER_TURN = 2


@contextmanager
def counting_instructions() -> Iterator[Callable[[], int]]:
    """Gives a clock of all that the guest's one CPU runs. Only differences have a meaning.

    A loop of the lowest priority fills the idle time, and counts its own turns. The kernel's idle time
    will not do: it includes the rest of any softirq that was interrupted on an idle CPU, which is most
    of a NIC's receive work.
    """
    turns = multiprocessing.RawValue(ctypes.c_uint64)
    loop = multiprocessing.get_context("fork").Process(target=_spin, args=(turns,))
    loop.start()
    try:
        wait_until(lambda: turns.value, "the idle loop")
        yield lambda: time.monotonic_ns() - _INSTRUCTIONS_PER_TURN * turns.value
    finally:
        loop.kill()
        loop.join()


def _spin(turns: ctypes.c_uint64) -> None:
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(_LOOP)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.byref(turns))
