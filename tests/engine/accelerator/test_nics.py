"""The switch's tunnels on each kernel, and on the NICs that take a TSO frame of either IP version."""

import pytest

from tests.engine.accelerator.switches import FORMS, assert_carries, start_switches
from tests.support import emulated_nics, exchange_all
from tests.support.overlay import accelerator


@pytest.mark.optin
@pytest.mark.guest("12", "13", "testing")
@pytest.mark.parametrize("nic", ["virtio-net", "vmxnet3"])  # QEMU's e1000e does TSO by IP fragmentation.
def test_on_each_kernel_and_nic_under_a_bridge_of_the_switch(make_lab, nic):
    lab = make_lab(nics=emulated_nics(nic), mtu=1700)
    start_switches(lab)
    for host in lab.hosts:
        host.set_offloads("eth0", {"tx-udp_tnl-segmentation": False, "tx-udp_tnl-csum-segmentation": False})
        host.ip("address flush dev eth0")
        host.switch.add_bridge("br-ex")
        host.switch.add_port("br-ex", "eth0")
        host.add_addresses("br-ex", f"{host.address}/24", f"{host.address6}/64")
    for form in "the longest options, and a tag", "ipv6":
        near, far = assert_carries(lab, FORMS[form])
    exchange_all(near, near.addresses, far, far.addresses)
    assert accelerator(lab.hosts[0])["underlays"] == ["br-ex"]
