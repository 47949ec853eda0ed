"""Helpers shared by the tests that run on a lab."""

import pytest

from tests.support.capture import Capture, read_fields
from tests.support.hosts import mac_of, report
from tests.support.patience import GUEST_RELEASE, IN_GUEST, PATIENCE, wait_until
from tests.support.traffic import (
    can_ping,
    exchange_all,
    exchange_messages,
    exchange_tcp,
    exchange_udp,
    ping,
    send_large_frames,
    send_udp_trains,
    set_gro_wait,
    stack_counters,
)
from tools.guest.nics import emulated_nics

# The userspace datapath runs here. The kernel's, in the guest, is for `kernel_datapath` tests and full runs.
BOTH_DATAPATHS = ["netdev", pytest.param("system", marks=pytest.mark.guest(only_if_marked=True))]

__all__ = [
    "BOTH_DATAPATHS",
    "GUEST_RELEASE",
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
    "send_large_frames",
    "send_udp_trains",
    "set_gro_wait",
    "stack_counters",
    "wait_until",
]
