"""The log's rate limit."""

import io
import logging
import re
from pathlib import Path

import pytest

from ovs_stt.daemon import logs
from ovs_stt.daemon.logs import BURST_LINES, SECONDS_PER_LINE, RateLimitedHandler

pytestmark = pytest.mark.unit


def test_a_flood_is_cut_and_counted_and_hides_nothing_else():
    stream, now = io.StringIO(), 0
    log = logging.Logger("ovs_stt.engine.underlay.paths")
    log.addHandler(RateLimitedHandler(stream, clock=lambda: now))

    def flood(count):
        for number in range(count):
            log.warning("flood %d", number)

    flood(1000)
    log.error("something else")
    now += SECONDS_PER_LINE
    flood(2)
    for _ in range(100):
        log.debug("step")

    lines = stream.getvalue().splitlines()
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z\|00001\|engine\|WARN\|flood 0", lines[0])
    assert [line.rpartition("|")[2] for line in lines] == [
        *(f"flood {number}" for number in range(BURST_LINES)),
        "something else",
        f"dropped {1000 - BURST_LINES} messages like the next one",
        "flood 0",
        *["step"] * 100,
    ]


def test_vlog_set_reaches_every_package_that_logs():
    root = Path(logs.__file__).parents[1]
    packages = {
        path.relative_to(root).parts[0] for path in root.rglob("*.py") if "getLogger" in path.read_text()
    }
    loggers = [logging.getLogger(f"ovs_stt.{package}") for package in packages]
    try:
        logs.set_levels("emer")
        assert {logger.name for logger in loggers if logger.level != logging.CRITICAL} == set()
    finally:
        for logger in (*loggers, logging.getLogger("ovs_stt.cli")):
            logger.setLevel(logging.NOTSET)
