"""Helpers shared by the tests that run on a lab."""

import pytest

pytest.register_assert_rewrite("tests.guest.tunnel", "tests.support.traffic")

from tests.support.capture import Capture, read_fields  # noqa: E402
from tests.support.hosts import mac_of, report  # noqa: E402
from tests.support.nics import emulated_nics  # noqa: E402
from tests.support.patience import IN_GUEST, PATIENCE, wait_until  # noqa: E402
from tests.support.traffic import (  # noqa: E402
    can_ping,
    exchange_all,
    exchange_messages,
    exchange_tcp,
    exchange_udp,
    ping,
    send_udp_trains,
    stack_counters,
)

__all__ = [
    "IN_GUEST",
    "PATIENCE",
    "Capture",
    "can_ping",
    "emulated_nics",
    "exchange_all",
    "exchange_messages",
    "exchange_tcp",
    "exchange_udp",
    "mac_of",
    "ping",
    "read_fields",
    "report",
    "send_udp_trains",
    "stack_counters",
    "wait_until",
]
