"""Open vSwitch's own set-up."""

import re
from pathlib import Path

import pytest

from tests.doctor.helpers import apply_fix, doctor, found, only, problems
from tests.support import IN_GUEST, exchange_tcp, ping, wait_until
from tests.support.commands import start_tunnel
from tests.support.network import join, set_flows


def test_the_switch(make_lab):
    a, b = start_tunnel(make_lab())
    a.switch.start(relay=False)
    assert f"unix:{a.rundir}/stt.sock" in only("relay_bypassed", a)["fix"]

    a.switch.vswitchd.stop()
    a.switch.start()
    a.switch.add_bridge("br0")
    a.switch.add_stt_port("br0", "stt0", remote_ip=b.address, key=1)
    b.stt("link", "add", "stt0", "remote", a.address, "key", "1")
    assert only("userspace_tso_off", a)["level"] == "note"

    a.add_tenant("jumbo", mtu=9000)
    apply_fix(a, doctor(a)["port_mtu"])
    a.switch.vsctl("set", "interface", "stt0", "options:key=red")
    assert "bad stt 'key'" in doctor(a)["port_refused"]["message"]
    a.switch.vsctl("set", "interface", "stt0", "options:key=1")
    only("userspace_tso_off", a)

    a.switch.database.stop()
    wait_until(lambda: "switch_disconnected" in doctor(a), "the finding")
    a.switch.database.start()
    a.switch.vswitchd.stop()
    assert "switch_down" in doctor(a)


@pytest.mark.guest
def test_small_socket_buffers(make_lab):
    """In the guest, because the setting belongs to the whole machine."""
    assert IN_GUEST
    a = make_lab().hosts[0]
    a.switch.start(tso=True)
    a.switch.add_bridge("br0")
    a.switch.add_stt_port("br0", "stt0", remote_ip=a.address, key=1)
    setting = Path("/proc/sys/net/core/rmem_default")
    usual = setting.read_text()
    try:
        setting.write_text("212992")
        advised = re.match(r"sysctl -w net.core.rmem_default=(\d+)", doctor(a)["small_buffers"]["fix"])[1]
        setting.write_text(advised)
        assert "small_buffers" not in doctor(a)
    finally:
        setting.write_text(usual)


def test_settings_that_cannot_work(make_lab):
    a = make_lab().hosts[0]
    a.switch.start()
    a.switch.add_bridge("br-int")
    a.switch.vsctl("set", "Open_vSwitch", ".", 'external_ids:ovn-encap-type="geneve,stt"')
    apply_fix(a, found("ovn_userspace", a))
    assert a.switch.vsctl("get", "Open_vSwitch", ".", "external_ids:ovn-encap-type") == "geneve"

    a.switch.add_stt_port("br-int", remote_ip=a.address, key=1)
    a.switch.ofctl("del-flows", "br-int")
    assert "ovn-controller" in found("no_flows", a)["fix"]
    a.switch.ofctl("add-flow", "br-int", "actions=normal")
    a.switch.vsctl("set", "Open_vSwitch", ".", "other_config:hw-offload=true")
    apply_fix(a, found("hw_offload", a), systemctl="true")
    assert problems(a) == {}


def test_a_flow_port_with_userspace_tso(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start("--allow", "192.0.2.0/24"))
    b.stt("link", "add", "stt1", "remote", a.address, "key", 5)
    b.add_addresses("stt1", "10.0.0.2/24")
    a.switch.start(tso=True)
    a.switch.add_bridge("br0")
    a.switch.add_stt_port(remote_ip=b.address, key="flow")
    tenant = a.add_tenant("red0", "10.0.0.1/24")
    flow = "in_port=red0,actions=set_tunnel:5,output:stt0"
    a.switch.ofctl("add-flow", "br0", flow)
    ping(tenant, "10.0.0.2")
    try:
        exchange_tcp(tenant, b, "10.0.0.2", 100_000, timeout=1)
    except TimeoutError:
        finding = problems(a)["userspace_tso_flow_port"]
        assert "flow port stt0" in finding["message"]
        apply_fix(a, finding, systemctl="true")
        a.switch.vswitchd.stop()
        a.switch.vswitchd.start()
        tenant.set_offloads("eth0", {"tx": False})
        wait_until(lambda: "stt0" in a.switch.ofctl("show", "br0", check=False), "the bridge")
        a.switch.ofctl("add-flow", "br0", flow)
        exchange_tcp(tenant, b, "10.0.0.2", 100_000)
    # A newer Open vSwitch has no such fault, and must not be blamed for one.
    assert "userspace_tso_flow_port" not in doctor(a)


def test_flows_that_match_only_on_the_port_with_userspace_tso(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    lab.each(lambda host: host.daemon.start())
    b.stt("link", "add", "stt1", "remote", a.address, "key", 5)
    b.add_addresses("stt1", "10.0.0.2/24")
    a.switch.start(tso=True)
    a.switch.add_bridge("br0")
    a.switch.add_stt_port(remote_ip=b.address, key=5)
    tenant = a.add_tenant("red0", "10.0.0.1/24")
    set_flows(a, *join("red0"))
    ping(tenant, "10.0.0.2")
    if "3.5.0" in a.switch.appctl("version"):
        with pytest.raises(TimeoutError):
            exchange_tcp(tenant, b, "10.0.0.2", timeout=1)
        apply_fix(a, problems(a)["userspace_tso_checksums"], BRIDGE="br0")
    exchange_tcp(tenant, b, "10.0.0.2", 100_000)
    wait_until(lambda: "userspace_tso_checksums" not in doctor(a), "the old datapath flows to go")
