"""An overlay for the accelerator in a container to find, and what to observe of it."""

from ovs_stt.linux import libbpf
from tests.support import PATIENCE, Capture, exchange_tcp, wait_until

DEVICE = "flannel.1"
MTU = 1450
_TRANSFER = 1_000_000
_RULES = """
*filter
:FLANNEL-FWD -
-A FORWARD -j FLANNEL-FWD
-A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT
-A FLANNEL-FWD -d 10.244.0.0/16 -j ACCEPT
COMMIT
*nat
:FLANNEL-POSTRTG -
-A POSTROUTING -j FLANNEL-POSTRTG
-A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.0.0/16 -j RETURN
-A FLANNEL-POSTRTG -s 10.244.0.0/16 ! -d 224.0.0.0/4 -j MASQUERADE --random-fully
-A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.0.0/16 -j MASQUERADE --random-fully
COMMIT
"""


def imitate_flannel(one, other):
    """Its device, routes, neighbours and rules. Host N has 10.244.N.0, and that /24 for its pods."""
    for host, peer in ((one, other), (other, one)):
        own_mac, peer_mac = (f"02:00:00:00:f1:{each.number:02x}" for each in (host, peer))
        gateway = f"10.244.{peer.number}.0"
        vxlan = f"vxlan id 1 local {host.address} dev {host.underlay} dstport 8472 nolearning"
        host.ip(f"link add {DEVICE} address {own_mac} mtu {MTU} type {vxlan}")
        host.add_addresses(DEVICE, f"10.244.{host.number}.0/32")
        host.ip(
            f"neighbour add {gateway} lladdr {peer_mac} dev {DEVICE} nud permanent",
            f"route add {gateway}/24 via {gateway} dev {DEVICE} onlink",
        )
        host.run("bridge", "fdb", "add", peer_mac, "dev", DEVICE, "dst", peer.address, "self", "permanent")
        host.sysctl({"net.ipv4.ip_forward": 1})
        host.run("iptables", "--policy", "FORWARD", "DROP")
        host.run("iptables-restore", "--noflush", input=_RULES)


def share_of_stt(host, client, server, address):
    """Sends a file each way and compares it. Gives the share of the bytes that left `host` as STT."""
    with Capture(host, host.underlay, "tcp dst port 7471", direction="out") as capture:
        exchange_tcp(client, server, address, _TRANSFER)
    return sum(map(len, capture.frames())) / _TRANSFER


def await_stt(host, client, server, address):
    wait_until(lambda: share_of_stt(host, client, server, address) > 0.8, "STT on the wire", 2 * PATIENCE)


def attachments(host):
    """The host's devices, each with its tc filters, tcx programs and alternative names."""
    found = {}
    for link in host.ip_json("link show"):
        name = link["ifname"]
        filters = [
            host.run("tc", "filter", "show", "dev", name, side).stdout for side in ("ingress", "egress")
        ]
        with host.entered():
            tcx = [
                libbpf.tcx_programs(link["ifindex"], side) for side in (libbpf.TCX_INGRESS, libbpf.TCX_EGRESS)
            ]
        found[name] = filters, tcx, link.get("altnames")
    return found
