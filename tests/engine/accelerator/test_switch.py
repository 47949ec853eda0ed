"""Open vSwitch's own Geneve and VXLAN ports, on the kernel datapath and real NICs, with no relay."""

import socket
import struct

import pytest

from ovs_stt.linux.sockets import ETH_P_ALL, SO_RCVBUFFORCE
from tests.support import emulated_nics, exchange_all, ping, stack_counters
from tests.support.overlay import accelerate, accelerator, drops, exchange_as_stt

pytestmark = pytest.mark.guest

OPTIONS = (
    "{class=0x102,type=0x80,len=4}->tun_metadata0",
    "{class=0x104,type=0x80,len=124}->tun_metadata1",
    "{class=0x104,type=0x81,len=112}->tun_metadata2",
)
LONG = "0x" + "5a" * 112
TENANT, TUNNEL = 1, 2
# The type and options of the port, what the sending flow sets, and what the receiving one insists on.
FORMS = {
    "ovn": (
        "geneve csum=true key=flow remote_ip={peer}",
        "set_tunnel:0xabcdef,set_field:0xfedc8001->tun_metadata0",
        "tun_id=0xabcdef,tun_metadata0=0xfedc8001,tun_src={peer},tun_dst={me},pkt_mark=0",
    ),
    "the longest options, and a tag": (
        "geneve key=5 remote_ip=flow",
        f"set_field:{{peer}}->tun_dst,set_field:1->tun_metadata0,set_field:{LONG}->tun_metadata1,"
        f"set_field:{LONG}->tun_metadata2,set_field:+oam->tun_flags,mod_vlan_vid:7,mod_vlan_pcp:5",
        f"tun_metadata0=1,tun_metadata1={LONG},tun_metadata2={LONG},tun_flags=+oam,dl_vlan=7,dl_vlan_pcp=5",
    ),
    "group policy, and a tag": (
        "vxlan key=5 exts=gbp remote_ip={peer}",
        "set_field:77->tun_gbp_id,mod_vlan_vid:7",
        "tun_gbp_id=77,dl_vlan=7",
    ),
    "ipv6": (
        "geneve key=7 dst_port=16081 remote_ip={peer6} tos=0x20 ttl=9",
        "set_tunnel:1",
        "tun_id=7,tun_ipv6_src={peer6},tun_ipv6_dst={me6}",
    ),
}


def start_switches(lab):
    def start(host):
        host.switch.start("system", relay=False)
        accelerate(host)
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.switch.ofctl("add-tlv-map", "br0", ",".join(OPTIONS))
        host.add_tenant("vm", f"10.0.0.{host.number}/24", f"fd00::{host.number}/64", mtu=1300)
        host.switch.vsctl("set", "interface", "vm", f"ofport_request={TENANT}")

    lab.each(start)
    return lab


@pytest.fixture(scope="module")
def switches(make_module_lab):
    return start_switches(make_module_lab(nics=emulated_nics("e1000"), mtu=1700))


def connect(lab, form, tenant_port=TENANT):
    """Returns the two tenants."""

    def configure(host):
        (peer,) = set(lab.hosts) - {host}
        names = {"me": host.address, "peer": peer.address, "me6": host.address6, "peer6": peer.address6}
        port, actions, match = (part.format(**names) for part in form)
        kind, *options = port.split()
        options = ['options:{}="{}"'.format(*option.split("=")) for option in options]
        host.switch.vsctl("--if-exists", "del-port", "tunnel")
        host.switch.add_port("br0", "tunnel", f"type={kind}", f"ofport_request={TUNNEL}", *options)
        local = tenant_port if host is lab.hosts[1] else TENANT
        untag = "strip_vlan," * ("dl_vlan" in match)
        flows = f"in_port={local},actions={actions},output:{TUNNEL}\n"
        flows += f"in_port={TUNNEL},{match},actions={untag}{local}\n"
        host.run("ovs-ofctl", "replace-flows", "br0", "-", input=flows)

    lab.each(configure)
    return [host.tenants[0] for host in lab.hosts]


def assert_carries(lab, form):
    near, far = connect(lab, form)
    ping(near, far.address)
    for address in far.addresses:
        exchange_as_stt(near, far, address)
    assert [stack_counters(each)["TcpInCsumErrors"] for each in (near, far)] == [0, 0]
    # QEMU's e1000 adds an empty segment to a frame that fills its last one.
    assert [drops(host).keys() - {"malformed_segment"} for host in lab.hosts] == [set(), set()]
    return near, far


@pytest.mark.parametrize("form", FORMS)
def test_the_receiving_switch_sees_what_the_real_tunnel_would_give_it(switches, form):
    assert_carries(switches, FORMS[form])


def test_set_queue_reaches_the_classes_of_the_nic(switches):
    a, _ = switches.hosts
    near, far = connect(switches, ("geneve key=5 remote_ip={peer}", "set_queue:1", "tun_id=5"))
    classes = [f"class add dev eth0 parent 1: classid 1:{n} htb rate 10gbit quantum 60000" for n in (1, 2)]
    a.run(
        "tc",
        "-batch",
        "-",
        input="\n".join(["qdisc add dev eth0 root handle 1: htb default 1", *classes, ""]),
    )
    try:
        exchange_as_stt(near, far, far.address)
        shown = [
            a.run("tc", "-s", "class", "show", "dev", "eth0", "classid", f"1:{n}").stdout for n in (1, 2)
        ]
    finally:
        a.run("tc", "qdisc", "delete", "dev", "eth0", "root")
    others, queued = (int(each.split("Sent ")[1].split()[0]) for each in shown)
    # Only questions and answers take the default class.
    assert others < queued / 5


def test_a_virtio_nic_behind_the_tunnel_is_asked_for_the_checksums(switches):
    _, b = switches.hosts
    machine = switches.add_namespace("machine")
    for nic, where, name in zip(emulated_nics("virtio-net"), (b, machine), ("virtio", "eth0"), strict=True):
        switches.lend(nic, where, name)
    b.ip("link set virtio up")
    b.switch.add_port("br0", "virtio", "ofport_request=3")
    machine.ip("link set eth0 mtu 1400")
    machine.add_addresses("eth0", "10.0.0.3/24")
    near, _ = connect(switches, FORMS["ovn"], tenant_port=3)
    ping(near, "10.0.0.3")
    with b.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as tap:
        tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 26)
        # PACKET_AUXDATA, whose status has a bit for a checksum that is still to be finished.
        tap.setsockopt(263, 8, 1)
        tap.bind(("virtio", ETH_P_ALL))
        exchange_as_stt(near, machine, "10.0.0.3", hosts=switches.hosts[:1])
        requests = []
        with pytest.raises(BlockingIOError):
            while True:
                frame, ((_, _, auxiliary),), _, address = tap.recvmsg(1 << 16, 64)
                if address[2] == socket.PACKET_OUTGOING and len(frame) > 1514:
                    requests.append(bool(struct.unpack_from("I", auxiliary)[0] & 8))
    assert set(requests) == {True}


@pytest.mark.optin
@pytest.mark.guest("12", "13", "testing")
@pytest.mark.parametrize("nic", ["virtio-net", "vmxnet3", "e1000e"])
def test_on_each_kernel_and_nic_under_a_bridge_of_the_switch(make_lab, nic):
    lab = make_lab(nics=emulated_nics(nic), mtu=1700)
    start_switches(lab)
    for host in lab.hosts:
        host.run(
            "ethtool",
            "-K",
            "eth0",
            "tx-udp_tnl-segmentation",
            "off",
            "tx-udp_tnl-csum-segmentation",
            "off",
            check=False,
        )
        host.ip("address flush dev eth0")
        host.switch.add_bridge("br-ex")
        host.switch.add_port("br-ex", "eth0")
        host.add_addresses("br-ex", f"{host.address}/24", f"{host.address6}/64")
    for form in "the longest options, and a tag", "ipv6":
        near, far = assert_carries(lab, FORMS[form])
    exchange_all(near, near.addresses, far, far.addresses)
    assert accelerator(lab.hosts[0])["underlays"] == ["br-ex"]
