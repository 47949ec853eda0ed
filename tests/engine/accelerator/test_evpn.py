"""Real FRR, with EVPN over a bridge and a VXLAN device, as the manual's recipe has it."""

import json
import shutil

from tests.support import exchange_all, ping, wait_until
from tests.support.overlay import accelerate, accelerator, exchange_as_stt, set_profile_beyond_nics, states

BGP = """
router bgp 65000
 bgp router-id {own}
 no bgp default ipv4-unicast
 neighbor {peer} remote-as 65000
 neighbor {peer} timers connect 1
 address-family l2vpn evpn
  neighbor {peer} activate
  advertise-all-vni
"""


def start_frr(host, peer):
    folder = host.directory / "frr"
    folder.mkdir()
    shutil.chown(folder, "frr", "frr")
    socket = folder / "zserv.api"
    for name, text in ("zebra", ""), ("bgpd", BGP.format(own=host.address, peer=peer.address)):
        (folder / name).write_text(text)
        files = "-f", folder / name, "-i", folder / f"{name}.pid", "-z", socket, "--vty_socket", folder
        host.spawn(f"/usr/lib/frr/{name}", *files, "--vty_port", 0).wait_for(socket.exists, "zebra")


def test_evpn_between_loopback_addresses(make_lab):
    lab = make_lab(middle=True)
    set_profile_beyond_nics(lab, "wire")
    a, b = lab.hosts
    for host, peer in (a, b), (b, a):
        vtep = f"203.0.113.{host.number}"
        host.ip(
            f"address add {vtep}/32 dev lo",
            f"route add 203.0.113.{peer.number} via {peer.address}",
            "link add br100 up type bridge",
            f"link add vni100 mtu 1450 type vxlan id 100 local {vtep} dstport 4789 nolearning",
            "link set vni100 master br100 up",
        )
        host.add_tenant("vm", f"10.0.0.{host.number}/24", f"fd00::{host.number}/64", bridge=None, mtu=1450)
        host.ip("link set vm master br100")
        start_frr(host, peer)
    lab.each(lambda host: accelerate(host, networks="203.0.113.0/24"))
    (near,), (far,) = a.tenants, b.tenants
    ping(near, far.address)

    def learnt_by_bgp():
        entries = json.loads(a.run("bridge", "-json", "fdb", "show", "dev", "vni100").stdout)
        return any(each["mac"] == far.mac and each.get("dst") == "203.0.113.2" for each in entries)

    wait_until(learnt_by_bgp, "the tenant's route")
    for address in far.addresses:
        exchange_as_stt(near, far, address)
    exchange_all(near, near.addresses, far, far.addresses)
    assert [peer["remote"] for peer in accelerator(a)["peers"]] == ["203.0.113.2"]

    # Behind a bridge, the kernel would lose a rebuilt GSO frame that has not been through GRO.
    b.set_offloads("vni100", {"gro": False})
    wait_until(lambda: accelerator(b)["left_alone"])
    exchange_all(near, near.addresses, far, far.addresses)
    assert states(a) == {"peer_no_device"}
