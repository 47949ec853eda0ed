"""Two kernel switches with no relay, and the forms of tunnel between them."""

from tests.support import ping, stack_counters
from tests.support.overlay import accelerate, drops, exchange_as_stt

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
