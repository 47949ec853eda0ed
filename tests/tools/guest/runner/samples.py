"""Tests with known outcomes, which test_runner.py sends through the guest."""

import os
import platform
from pathlib import Path

import pytest

from tests.support import IN_GUEST

pytestmark = pytest.mark.guest


def test_fails():
    assert "sent" == "received"


def test_skips():
    pytest.skip("a missing prerequisite")


def test_provokes_the_kernel():
    assert IN_GUEST
    Path("/dev/kmsg").write_text("WARNING: a sample complaint\n")


def test_ends_the_guest():
    os._exit(1)


def test_passes_after_that():
    print("running on", platform.release())
