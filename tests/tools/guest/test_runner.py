"""What goes wrong in the guest goes wrong in the outer run."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.optin  # Two further boots.
@pytest.mark.timeout(600)
def test_each_outcome_comes_out_with_its_text():
    samples = Path(__file__).with_name("runner") / "samples.py"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-rA", samples], capture_output=True, text=True, check=False
    )
    assert result.returncode == 1
    for text in (
        "assert 'sent' == 'received'",
        "No test may be skipped",
        "The guest's kernel complained",
        "WARNING: a sample complaint",
        "The guest ended before this test did",
        "running on 6.1.",
        "4 failed, 1 passed",
    ):
        assert text in result.stdout
