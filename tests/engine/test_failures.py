"""What fails is reported, counted and tried again."""

import errno
import shutil
import socket
import struct
import subprocess

import pytest
from pyroute2.netlink import NLM_F_DUMP_INTR, NLMSG_DONE

from ovs_stt.engine import Engine
from ovs_stt.engine.spec import FLOW, MetadataBacking, PortSpec
from ovs_stt.engine.tables import bpf_object
from ovs_stt.engine.underlay import paths
from ovs_stt.errors import SttError
from ovs_stt.linux import libbpf, links, netlink, tc
from tests.engine.test_applying import switch_port
from tests.support import Capture, ping, report, send_large_frames, wait_until
from tests.support.link_pair import DEVICE, connect, exchange, start_daemons
from tests.support.network import probe_frame, send_frame


def fail(*_, **__):
    raise OSError(errno.ENOMEM, "no memory")


def compile_bpf(folder, body):
    source = folder / "program.c"
    source.write_text(f'__attribute__((section("tc"))) int other(unsigned *skb) {{ {body} }}')
    subprocess.run([shutil.which("clang"), "-target", "bpf", "-O2", "-c", source], cwd=folder, check=True)
    return source.with_suffix(".o")


def test_a_change_of_routes_that_cannot_be_followed_is_a_fault_until_it_is(engine, monkeypatch):
    engine.set_port(switch_port("p0", 0))
    with monkeypatch.context() as patch:
        patch.setattr(paths, "find_route", fail)
        engine.lab.hosts[0].ip("route add 192.0.2.2 dev eth0 mtu 1400")
        assert "no memory" in wait_until(engine.faults, "the fault")[0]
    wait_until(lambda: engine.port_status("p0").path.mtu == 1400 and not engine.faults(), "the recovery")


@pytest.mark.parametrize(
    "damage",
    [
        "qdisc delete dev stt0_sys ingress",
        "qdisc delete dev stt_tso_sys clsact",
    ],
)
def test_a_filter_that_cannot_be_put_back_is_a_fault_until_it_is(engine, monkeypatch, damage):
    host = engine.lab.hosts[0]
    engine.set_port(switch_port("p0", 0))
    before = host.run("tc", "qdisc", "show").stdout
    with monkeypatch.context() as patch:
        patch.setattr(tc, "add_qdisc", fail)
        host.run("tc", *damage.split())
        assert "no memory" in wait_until(engine.faults, "the fault")[0]
    wait_until(lambda: not engine.faults(), "the recovery")
    assert host.run("tc", "qdisc", "show").stdout == before


def test_an_interrupted_dump_is_read_again(make_lab):
    host = make_lab(hosts=1).hosts[0]
    host.ip(*(f"link add d{number} type bridge" for number in range(100)))
    with host.entered():
        requests = netlink.Netlink()
    real, flags = requests._socket, []

    class Meddler:
        """Deletes a device that the kernel has listed, in the middle of the first dump."""

        send = real.send

        def recv(self, size):
            data = real.recv(size)
            if len(flags) == 1:
                host.ip("link delete d0")
            flags.append(struct.unpack_from("=4xHH", data))
            return data

    requests._socket = Meddler()
    with real:
        names = {link.name for link in links.all_links(requests)}
    assert any(flag & NLM_F_DUMP_INTR or kind == NLMSG_DONE for kind, flag in flags[:-1])
    assert names == {"lo", "eth0", *(f"d{number}" for number in range(1, 100))}


def test_the_verifiers_refusal_comes_with_its_log(make_lab, tmp_path, monkeypatch):
    monkeypatch.setattr(bpf_object, "_OBJECT", compile_bpf(tmp_path, "return skb[1000];"))
    with make_lab(hosts=1).hosts[0].entered(), pytest.raises(SttError, match="invalid bpf_context access"):
        Engine.start()


@pytest.mark.parametrize("order", ["theirs first", "ours first"])
def test_stt_arrives_beside_a_tcx_program_that_ends_the_search(make_lab, tmp_path, order):
    lab = make_lab()
    a, b = lab.hosts
    # Like Cilium's, it passes packets to the stack past all filters. It marks them, to show what it saw.
    theirs = libbpf.Programs(compile_bpf(tmp_path, "skb[2] = 7; return 0;"), {})
    chain = "type filter hook input priority 0; iif eth0 mark != 7 drop"
    b.run("nft", "-f", "-", input=f"table ip unseen {{ chain input {{ {chain}; }}; }}")
    if order == "ours first":
        start_daemons(lab)
    with b.entered():
        ifindex = socket.if_nametoindex("eth0")
        libbpf.tcx_attach_first(ifindex, libbpf.TCX_INGRESS, theirs.fds["other"])
    their_id = libbpf.program_info(theirs.fds["other"]).id
    theirs.close()
    if order == "theirs first":
        start_daemons(lab)
    connect(lab)
    ping(a, b.address)
    b.daemon.restart()
    b.daemon.kill()
    exchange(a, b)
    with b.entered():
        assert libbpf.tcx_programs(ifindex, libbpf.TCX_INGRESS)[1:] == [their_id]
        b.stt("cleanup")
        assert libbpf.tcx_programs(ifindex, libbpf.TCX_INGRESS) == [their_id]


def test_what_the_kernel_drops_at_a_ports_device_is_counted_once(make_lab):
    lab = start_daemons(make_lab())
    a, b = lab.hosts
    lab.each(lambda host: host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1}))
    for host, peer in (a, b), (b, a):
        host.stt("link", "add", DEVICE, "remote", peer.address, "key", 1)
    # A daemon would put the MTU back.
    a.daemon.stop()
    a.ip("link set stt0_sys mtu 68")
    for _ in range(3):
        with pytest.raises(OSError, match="No buffer space"):
            send_frame(a, probe_frame("long").ljust(500), DEVICE)
    for _ in range(2):
        a.daemon.restart()
        shown = report(a)
        assert shown["drops"]["device_dropped"] == shown["ports"][0]["counters"]["tx_dropped"] == 3


def test_a_link_device_follows_the_underlays_largest_tso_size(make_lab):
    lab = make_lab()
    a, b = lab.hosts
    a.ip("link set eth0 gso_max_size 62780")
    connect(start_daemons(lab))

    def size():
        return a.ip_json(f"link show {DEVICE}")[0]["gso_max_size"]

    assert size() == 62780 - 92
    a.ip("link set eth0 gso_max_size 30000")
    wait_until(lambda: size() == 30000 - 92, "the smaller size")
    send_large_frames(a)
    with Capture(a, "eth0", "tcp", "out") as wire:
        exchange(a, b)
    assert 20000 < max(map(len, wire.frames())) < 30000
    a.ip("link set eth0 gso_max_size 65536")
    wait_until(lambda: size() == 65536, "the usual size")


@pytest.mark.parametrize("lost", [["stt_slow_sys"], ["stt_slow_sys", "stt_tso_sys"]])
def test_ports_outlive_the_loss_of_the_engines_own_devices(make_lab, lost):
    lab = start_daemons(make_lab())
    a, b = lab.hosts
    connect(lab)
    a.daemon.kill()
    a.ip(*(f"link delete {name}" for name in lost))
    a.daemon.start()
    assert [port["name"] for port in report(a)["ports"]] == [DEVICE]
    exchange(a, b)


def test_a_new_peer_that_cannot_be_looked_up_is_counted_and_holds_up_no_other(engine, monkeypatch):
    host, peer = engine.lab.hosts
    engine.set_port(PortSpec("flow0", "link", MetadataBacking("flow0", create=True), FLOW, in_key=FLOW))
    host.add_addresses("flow0", "198.51.100.1/24")
    for number, remote in enumerate(("192.0.2.99", peer.address), 2):
        host.ip(f"route add 198.51.100.{number} encap ip id 1 dst {remote} dev flow0")
        host.ip(f"neighbour add 198.51.100.{number} lladdr 02:00:00:00:00:02 dev flow0")
    find_route = paths.find_route
    monkeypatch.setattr(
        paths, "find_route", lambda *query: (fail if query[1].remote.packed[-1] == 99 else find_route)(*query)
    )
    with Capture(peer, peer.underlay, direction="in") as wire:
        # The lock makes the packets wait together.
        with engine._lock, host.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            for number in 2, 2, 3:
                sender.sendto(b"first frame", (f"198.51.100.{number}", 9))
        wait_until(lambda: engine.status().drops["slow_path_full"] == 2, "the drops")
        wait_until(lambda: any(b"first frame" in frame for frame in wire.frames()), "the other's frame")
