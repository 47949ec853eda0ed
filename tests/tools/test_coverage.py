"""Coverage counts what ran, also in a process that was killed."""

import signal
import subprocess
import sys

import pytest

from tools.coverage import Recording

pytestmark = pytest.mark.unit

SAMPLE = '''"""A docstring."""
from __future__ import annotations
import enum, os

class Side(enum.Enum):
    LEFT = 1

def serve(number):
    """Another."""
    assert __doc__ and serve.__doc__ and len(Side) == 1
    try:
        if number == 9:
            os.kill(os.getpid(), number)
        else:
            1 / number
    except ZeroDivisionError:
        pass
    finally:
        del number
'''


def test_processes_add_up_and_a_killed_one_counts(tmp_path):
    (tmp_path / "sample.py").write_text(SAMPLE)
    (tmp_path / "recording").mkdir()
    recording = Recording([tmp_path / "sample.py"], tmp_path / "recording")

    def serve(number):
        command = [sys.executable, "-c", f"import sample; sample.serve({number})"]
        status = subprocess.call(command, cwd=tmp_path, env=recording.environment)
        return status, sorted(statement.line for statement in recording.missed())

    assert len(recording.missed()) == 11
    assert serve(9) == (-signal.SIGKILL, [15, 17, 19])
    assert serve(1) == (0, [17])
    assert serve(0) == (0, [])
