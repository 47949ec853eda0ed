"""Every kind of port on every NIC, with each Debian release's kernel, Open vSwitch and Python."""

import itertools
import os
from collections import Counter

import pytest

from tests.support import exchange_tcp, exchange_udp, ping, stack_counters
from tests.tools.guest.tunnel import DEVICE, KEY, SECOND, control, engine_counters
from tools.guest.root import RELEASES

# How each receives: by software GRO, as whole TSO frames, and by the driver's LRO.
OFFLOADS = {"e1000": {"tso": True, "rx": True, "gro": True}, "virtio-net": {}, "vmxnet3": {"lro": True}}
PORTS = ("fixed", "flow", "link")
# A driver that mistakes the inner header for the outer one goes wrong for some addresses only.
TENANT_NETWORKS = ("10.9.0.{}/24", "172.16.5.{}/24", "192.168.7.{}/24", "2001:db8:1::{}/64")
TRANSFER = 2_000_003
MOST_RETRANSMITTED = 0.01
# A normal run takes each NIC and kind of port once on the oldest release, and one cell of the next.
USUAL_CELLS = {
    ("12", "e1000", "fixed", 4),
    ("12", "virtio-net", "flow", 4),
    ("12", "vmxnet3", "link", 4),
    ("13", "virtio-net", "flow", 4),
}


def cells():
    for release, nic, port, version in itertools.product(RELEASES, OFFLOADS, PORTS, (4, 6)):
        marks = [pytest.mark.guest(release)]
        if (release, nic, port, version) not in USUAL_CELLS:
            marks.append(pytest.mark.optin)
        yield pytest.param(nic, port, version, marks=marks, id=f"debian-{release}-{nic}-{port}-ipv{version}")


def addresses_of(host):
    return [network.format(host.number) for network in TENANT_NETWORKS]


@pytest.fixture(scope="module")
def switches(lab):
    def start(host):
        host.switch.start("system")
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.add_tenant("tenant0", *addresses_of(host))

    def stop(host):
        host.tenants[0].remove()
        host.switch.vsctl("del-br", "br0")
        host.switch.stop()

    lab.each(start)
    yield
    lab.each(stop)


@pytest.fixture
def connect(lab, switches):
    """Takes a kind of port and the outer IP version, and gives the two namespaces that it joins."""
    undo = []

    def add(host, port, version):
        peer = SECOND[version][2 - host.number]
        if port == "link":
            control(host, "stt/link-add", DEVICE, "remote", peer, "key", KEY)
            undo.append(lambda: control(host, "stt/link-del", DEVICE))
            host.add_addresses(DEVICE, *addresses_of(host))
            return host
        undo.append(lambda: host.switch.vsctl("--if-exists", "del-port", "stt0"))
        host.switch.add_stt_port(**({"remote_ip": peer, "key": KEY} if port == "fixed" else {}))
        choice = f"set_field:7->tun_id,set_field:{peer}->{'tun_dst' if version == 4 else 'tun_ipv6_dst'},"
        flows = (
            f"in_port=tenant0,actions={choice if port == 'flow' else ''}stt0\nin_port=stt0,actions=tenant0\n"
        )
        host.run("ovs-ofctl", "--names", "replace-flows", "br0", "-", input=flows)
        return host.tenants[0]

    yield lambda port, version: lab.each(lambda host: add(host, port, version))
    for step in undo:
        step()


def retransmit_only_for_loss(end, device):
    """A busy machine stalls the emulator for longer than TCP's timers wait."""
    end.sysctl({"net.ipv4.tcp_early_retrans": 0})
    networks = (network.format(0) for network in TENANT_NETWORKS)
    end.ip(*(f"route replace {net} dev {device} metric 0 rto_min 3s" for net in networks))


def keep_in_order(host, port):
    """A veth queues a frame on its sender's CPU, and TCP sends from any. RPS gives each flow one queue."""
    peer = host.ip_json(f"link show dev {DEVICE}")[0]["link"] if port == "link" else "tenant0"
    host.run("tee", f"/sys/class/net/{peer}/queues/rx-0/rps_cpus", input=f"{2 ** os.cpu_count() - 1:x}")


def tcp_counters(ends):
    counters = sum((Counter(stack_counters(end)) for end in ends), Counter())
    return Counter({name: count for name, count in counters.items() if name.startswith("Tcp")})


@pytest.mark.parametrize(("nic", "port", "version"), list(cells()))
def test_bulk_tcp_arrives_intact_and_is_not_sent_twice(lab, use_nics, connect, nic, port, version):
    use_nics(nic, OFFLOADS[nic])
    ping(lab.hosts[0], SECOND[version][1])
    ends = near, far = connect(port, version)
    addresses = [address.partition("/")[0] for address in addresses_of(lab.hosts[1])]
    for address in addresses:
        ping(near, address)
    for host, end in zip(lab.hosts, ends, strict=True):
        retransmit_only_for_loss(end, DEVICE if port == "link" else end.device)
        keep_in_order(host, port)

    before = engine_counters(lab)
    for address in addresses:
        exchange_udp(near, far, address, sizes=(1, 1472, 8000))
        tcp_before = tcp_counters(ends)
        exchange_tcp(near, far, address, TRANSFER)
        tcp = tcp_counters(ends) - tcp_before
        assert tcp["TcpRetransSegs"] <= MOST_RETRANSMITTED * tcp["TcpExtTCPOrigDataSent"], f"{address}: {tcp}"
    growth = engine_counters(lab) - before
    assert growth["tx_tso_frames"] > 0
    if nic == "e1000":
        # QEMU adds an empty segment to a frame that fills its last one.
        growth["drop malformed_segment"] -= growth["tx_tso_frames"] // 20
    assert not [name for name in +growth if name.startswith(("drop ", "slow_path_segments"))], growth
