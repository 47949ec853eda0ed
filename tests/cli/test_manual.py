"""The manual names everything that a script may rely on."""

import re
from pathlib import Path

import pytest

from ovs_stt import doctor
from ovs_stt.cli.main import COMMANDS
from ovs_stt.engine import DROP_REASONS

pytestmark = pytest.mark.unit

DOCS = Path(__file__).parents[2] / "docs"


def missing_from(page, names):
    text = (DOCS / page).read_text()
    return [name for name in names if not re.search(f"`{name}[` ]", text)]


def test_every_command_is_listed():
    assert missing_from("commands.md", COMMANDS) == []


def test_every_drop_reason_and_finding_is_explained():
    source = "".join(path.read_text() for path in Path(doctor.__file__).parent.glob("*.py"))
    findings = set(re.findall(r'Level\.(?:NOTE|WARNING|ERROR),\s+"(\w+)"', source))
    assert "stateful_firewall" in findings
    assert missing_from("troubleshooting.md", [*DROP_REASONS, *findings]) == []
