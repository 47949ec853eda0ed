"""Debian's real-time kernels, and its kernel for arm64."""

import os
import platform
from pathlib import Path

import pytest

from tests.support import emulated_nics, exchange_all, ping, report

pytestmark = [pytest.mark.optin, pytest.mark.platform]


def check_a_tunnel(make_lab):
    lab = make_lab(nics=emulated_nics("virtio-net"))

    def set_up(host):
        host.switch.start("system")
        host.switch.add_bridge()
        host.switch.add_stt_port(remote_ip=f"192.0.2.{3 - host.number}", key=0x1122334455667788)
        return host.add_tenant("red", f"10.0.0.{host.number}/24", f"2001:db8:1::{host.number}/64")

    near, far = lab.each(set_up)
    ping(near, far.address)
    exchange_all(near, near.addresses, far, far.addresses)
    for status in map(report, lab.hosts):
        assert status["counters"]["tx_tso_frames"] > 0
        assert status["faults"] == []


@pytest.mark.guest("13-arm64")
def test_a_tunnel_on_arm(make_lab):
    assert platform.machine() == "aarch64"
    check_a_tunnel(make_lab)


@pytest.mark.guest("12-rt", "13-rt")
def test_a_tunnel_on_a_real_time_kernel_that_locks_its_softirqs(make_lab):
    assert "PREEMPT_RT" in os.uname().version
    check_a_tunnel(make_lab)


@pytest.mark.guest("testing-rt")
def test_a_real_time_kernel_without_the_lock_is_refused(make_lab):
    config = Path(f"/boot/config-{os.uname().release}").read_text()
    assert "# CONFIG_PREEMPT_RT_NEEDS_BH_LOCK is not set" in config
    (host,) = make_lab(hosts=1).hosts
    result = host.stt("run", check=False)
    assert result.returncode == 1
    assert "could mix two tenants' frames" in result.stderr
    assert [link["ifname"] for link in host.ip_json("link show")] == ["lo", host.underlay]
