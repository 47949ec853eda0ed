"""The engine leaves the verifier half of its budget, so that the next kernel has room too."""

import ctypes
import struct

import pytest

from ovs_stt.engine.bpf import build
from ovs_stt.linux.libbpf import Programs, library
from tools.guest.root import RELEASES

OBJECTS = ("engine.o", "accelerator.o")
VERIFIER_LIMIT = 1_000_000
# struct bpf_prog_info, up to verified_insns.
PROGRAM_INFO = struct.Struct("=216xI4x")


def verified_instructions(fd):
    info = ctypes.create_string_buffer(PROGRAM_INFO.size)
    assert library().bpf_obj_get_info_by_fd(fd, info, ctypes.byref(ctypes.c_uint32(len(info)))) == 0
    return PROGRAM_INFO.unpack(info)[0]


def assert_within_half(path):
    programs = Programs(path, {})
    try:
        counts = {name: verified_instructions(fd) for name, fd in programs.fds.items()}
    finally:
        programs.close()
    print(counts)
    assert 1000 < max(counts.values()) < VERIFIER_LIMIT / 2


@pytest.mark.parametrize("name", OBJECTS)
def test_on_this_kernel(name):
    assert_within_half(build.SOURCES / name)


@pytest.mark.guest(*RELEASES)
@pytest.mark.parametrize("name", OBJECTS)
def test_on_the_kernel_of_each_release(name):
    assert_within_half(build.SOURCES / name)
