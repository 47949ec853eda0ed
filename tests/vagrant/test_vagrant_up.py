"""A real `vagrant up` on libvirt, with provisioning and the check. See docs/vagrant.md."""

import pytest

pytestmark = [pytest.mark.optin, pytest.mark.timeout(3600)]

SHORT_BENCHMARK = ("tcp1", "--seconds", "1", "--rounds", "1")


def test_the_check_passes_on_the_kernel_datapath(rig):
    output = rig.run("./check", *SHORT_BENCHMARK).stdout
    print(output)
    assert output.count("ok: ") == 6
    assert "genev_sys_" in rig.on("host1", "ovs-dpctl show system@ovs-system").stdout


def test_the_check_notices_a_leak_between_tenants(rig):
    flow = "priority=65535,icmp,nw_dst=198.51.100.255"
    rig.on("host1", f"ovs-ofctl -O OpenFlow13 add-flow br0 {flow},actions=output:blue0")
    try:
        result = rig.run("./check", *SHORT_BENCHMARK, check=False)
    finally:
        rig.on("host1", f"ovs-ofctl -O OpenFlow13 --strict del-flows br0 {flow}")
    assert result.returncode == 1
    assert "blue on host1 heard 5 of red's broadcasts" in result.stderr


def test_provisioning_again_leaves_the_switch_and_its_ports_alone(rig):
    state = (
        "cat /run/openvswitch/ovs-vswitchd.pid; ovs-vsctl --columns=_uuid,name,ofport list interface | sort"
    )
    before = rig.on("host1", state).stdout
    rig.run("vagrant", "provision", "controller", "host1")
    assert rig.on("host1", state).stdout == before
    rig.on("host1", "bash /usr/src/ovs-stt/vagrant/probe reach blue 2")
