"""Every way of writing a wide tun_id is found, in every version of OpenFlow that has the field."""

import contextlib

import pytest

from ovs_stt.vport.userspace.cut_keys import CutKeyWatch
from tests.support import wait_until

# The key that the actions set, and what is left of it.
WIDE = {
    "set_field:0x1122334455000064->tun_id": (0x1122334455000064, 0x64),
    "set_tunnel:0x1000005": (0x1000005, 5),
    "set_tunnel64:0x100000006": (0x100000006, 6),
    "load:0x100000007->tun_id[]": (0x100000007, 7),
    "load:1->tun_id[32..63],load:8->tun_id[0..31]": (0x100000008, 8),
    "set_field:0x100000000/0xffffffff00000000->tun_id": (0x100000000, None),
    "load:1->tun_id[24]": (0x1000000, None),
    "clone(set_tunnel:0x2000009,output:1),set_tunnel:3": (0x2000009, 9),
}
HARMLESS = (
    "actions=set_field:0xffffff->tun_id,load:5->tun_id[8..23],move:reg0->tun_id[0..31]",
    "priority=9,tun_id=0x1122334455667788,actions=set_tunnel64:1",
)


@pytest.fixture(scope="module")
def host(make_module_lab):
    (host,) = make_module_lab(hosts=1).hosts
    host.switch.start(relay=False)
    host.switch.add_bridge("br0", "fail_mode=secure")
    return host


@pytest.mark.parametrize("version", [f"OpenFlow1{minor}" for minor in (0, 2, 3, 4, 5)])
def test_flows_are_found_as_they_come_and_go(host, version):
    host.switch.vsctl("set", "bridge", "br0", f"protocols={version}")

    def ofctl(command, *arguments):
        host.switch.ofctl(f"-O{version}", command, "br0", *arguments)

    def found(watch):
        watch.notice()
        watch.look({"br0"}, 0)
        return [(each.key, each.remainder) for each in watch.found.get("br0", ())]

    for flow in HARMLESS:
        ofctl("add-flow", flow)
    with contextlib.closing(CutKeyWatch(host.rundir)) as watch:
        assert found(watch) == []
        for actions, expected in WIDE.items():
            ofctl("add-flow", f"table=3,actions={actions}")
            assert wait_until(lambda: found(watch), actions) == [expected]
            with contextlib.closing(CutKeyWatch(host.rundir)) as later:
                assert found(later) == [expected]
            ofctl("del-flows", "table=3")
            wait_until(lambda: not found(watch), "the flow to go")
