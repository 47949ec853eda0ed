"""Each situation has the same outcome with the accelerator off and on.

A situation takes a site, leaves it as it found it, and returns what an operator would observe. `site.warm`
makes sure that, with the accelerator on, the connection in question goes as STT.
"""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.engine.accelerator.neighbours import dropping_filter
from tests.support import IN_GUEST, PATIENCE, Capture, can_ping, exchange_tcp, send_large_frames, wait_until
from tests.support.overlay import (
    SIZE,
    accelerate,
    accelerator,
    add_tunnel,
    count,
    counted,
    dropped_between,
    nft,
)

PEER = "10.0.0.2"
CHUNK = 40_000
TUNNEL = "udp dport 4789"
# Long enough for what is not dropped to arrive.
SILENCE = 2 if IN_GUEST else 0.3
IN_GUEST_ONLY = set()
EXPECTED = {}


class Site:
    def __init__(self, lab, is_on):
        self.lab, self.is_on = lab, is_on
        self.a, self.b = lab.hosts
        add_tunnel(lab)
        send_large_frames(self.a)
        if is_on:
            lab.each(accelerate)

    @contextmanager
    def connection(self, address=PEER, **options):
        with self.b.socket() as listener, self.a.socket() as near:
            listener.bind((address, 0))
            listener.listen()
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
            for name, value in options.items():
                near.setsockopt(
                    socket.SOL_IP if name.startswith("IP") else socket.SOL_SOCKET,
                    getattr(socket, name),
                    value,
                )
            near.settimeout(PATIENCE)
            near.connect(listener.getsockname())
            with listener.accept()[0] as far:
                yield Connection(self, near, far)


class Connection:
    def __init__(self, site, near, far):
        self._site, self._near, self._far = site, near, far

    def delivers(self, timeout=PATIENCE):
        """Whether any of a large write arrives. If so, all of it must."""
        sent, received = os.urandom(CHUNK), b""
        self._near.sendall(sent)
        self._far.settimeout(timeout)
        try:
            received = self._far.recv(CHUNK)
        except TimeoutError:
            return False
        self._far.settimeout(PATIENCE)
        while len(received) < CHUNK:
            received += self._far.recv(CHUNK)
        assert received == sent
        return True

    def warm(self):
        def is_warm():
            before = self._site.is_on and count(self._site.a, "tx_bytes")
            assert self.delivers()
            return not self._site.is_on or count(self._site.a, "tx_bytes") - before > CHUNK

        wait_until(is_warm, "the connection to go as STT")
        return self

    def share(self, measure):
        """What a counter gains from some large writes, over their size, to one decimal."""
        before = measure()
        for _ in range(5):
            assert self.delivers()
        return round((measure() - before) / (5 * CHUNK), 1)


def expects(outcome, in_guest_only=False):
    def register(situation):
        EXPECTED[situation] = outcome
        if in_guest_only:
            IN_GUEST_ONLY.add(situation)
        return situation

    return register


def chain(hook, rule, kind="filter", priority=0):
    return f"chain {hook} {{ type {kind} hook {hook} priority {priority}; {rule}; }}"


def class_bytes(host, classid):
    return int(
        host.run("tc", "-s", "class", "show", "dev", "eth0", "classid", classid)
        .stdout.split("Sent ")[1]
        .split()[0]
    )


@contextmanager
def htb(host, *filters):
    commands = ["qdisc add dev eth0 root handle 1: htb default 1"]
    commands += [f"class add dev eth0 parent 1: classid 1:{n} htb rate 10gbit quantum 60000" for n in (1, 2)]
    commands += [f"filter add dev eth0 parent 1: {each}" for each in filters]
    host.run("tc", "-batch", "-", input="\n".join(commands) + "\n")
    try:
        yield
    finally:
        host.run("tc", "qdisc", "delete", "dev", "eth0", "root")


@expects(False)
def a_new_input_rule_drops_the_tunnel(site):
    with site.connection() as connection, ExitStack() as undo:
        connection.warm()
        undo.enter_context(nft(site.b, "inet", chain("input", f"{TUNNEL} drop")))
        return connection.delivers(SILENCE)


@expects(False)
def a_new_output_rule_drops_the_tunnel(site):
    with site.connection() as connection:
        connection.warm()
        with nft(site.a, "inet", chain("output", f"{TUNNEL} drop")):
            return connection.delivers(SILENCE)


@expects((1.0, 1.0))
def rules_in_both_directions_count_each_byte_once(site):
    rule = f"ip saddr {site.a.address} ip dscp cs1 ip ttl 64 {TUNNEL} counter name seen"
    with (
        nft(site.a, "inet", "counter seen {}\n" + chain("output", f"{TUNNEL} ip dscp set cs1; {rule}")),
        nft(site.b, "inet", "counter seen {}\n" + chain("input", f"iifname eth0 {rule}")),
        site.connection() as connection,
    ):
        site.lab.set_profile("tso")
        connection.warm()
        # The real tunnel's packets arrive cut, each with headers of its own.
        return connection.share(lambda: counted(site.a)), float(
            int(connection.share(lambda: counted(site.b)))
        )


@expects(True)
def a_closed_stateful_firewall_with_nat_that_accepts_both_ports(site):
    rules = f"ct state invalid drop; ct state established accept; {TUNNEL} accept; "
    rules += "tcp dport 7471 accept; meta l4proto { tcp, udp } iifname eth0 drop"
    with ExitStack() as undo:
        for host in site.lab.hosts:
            nat = chain("postrouting", "oifname eth9 masquerade", "nat", 100)
            undo.enter_context(nft(host, "inet", f"{chain('input', rules)}\n{nat}"))
            host.sysctl({"net.netfilter.nf_conntrack_tcp_loose": 0})
        add_tunnel(site.lab, ipv6=True, settings="vxlan id 43 dstport 4789", device="tun1", network=1)
        undo.callback(site.lab.each, lambda host: host.ip("link delete tun1"))
        return undo.enter_context(site.connection("10.1.0.2")).warm().delivers()


@expects(("192.0.2.101", 0.0))
def snat_applies_and_the_peer_learns_that_address(site):
    a, b = site.a, site.b
    with ExitStack() as undo:
        a.ip("address add 192.0.2.101/24 dev eth0")
        undo.callback(a.ip, "address delete 192.0.2.101/24 dev eth0")
        undo.enter_context(
            nft(a, "ip", chain("postrouting", "udp dport 4790 snat to 192.0.2.101", "nat", 100))
        )
        rule = f"ip saddr {a.address} meta length > 500 counter name seen"
        undo.enter_context(nft(b, "inet", "counter seen {}\n" + chain("input", f"udp dport 4790 {rule}")))
        add_tunnel(site.lab, "vxlan id 43 dstport 4790 learning", device="tun1", network=1)
        undo.callback(site.lab.each, lambda host: host.ip("link delete tun1"))
        connection = undo.enter_context(site.connection("10.1.0.2")).warm()
        mac = a.ip_json("link show dev tun1")[0]["address"]
        b.run("bridge", "fdb", "delete", mac, "dev", "tun1")
        unchanged = connection.share(lambda: counted(b))
        entries = json.loads(b.run("bridge", "-json", "fdb", "show", "dev", "tun1").stdout)
        return next(entry["dst"] for entry in entries if entry["mac"] == mac), unchanged


@expects(True)
def a_mark_picks_another_link(site):
    a, b = site.a, site.b
    with ExitStack() as undo:
        site.lab.connect(a, "eth1", b, "eth1")
        undo.callback(a.ip, "link delete eth1")
        for host, peer in (a, b), (b, a):
            host.set_offloads(
                "eth1", {"tx-udp_tnl-segmentation": False, "tx-udp_tnl-csum-segmentation": False}
            )
            host.ip(f"route add {peer.address} dev eth1 table 7")
        a.ip("rule add fwmark 7 table 7")
        undo.callback(a.ip, "rule delete fwmark 7 table 7")
        connection = undo.enter_context(site.connection(SO_MARK=7)).warm()
        return connection.share(lambda: a.ip_json("link show dev eth1")[0]["stats64"]["tx"]["bytes"]) >= 1


@expects(True)
def a_priority_picks_its_class(site):
    with htb(site.a), site.connection(SO_PRIORITY=0x10002) as connection:
        return connection.warm().share(lambda: class_bytes(site.a, "1:2")) >= 1


@expects(True)
def a_rule_sets_the_class(site):
    with (
        htb(site.a),
        nft(site.a, "inet", chain("output", f'{TUNNEL} meta priority set "1:2"')),
        site.connection() as connection,
    ):
        return connection.warm().share(lambda: class_bytes(site.a, "1:2")) >= 1


@expects(True)
def a_filter_sorts_by_udp_port(site):
    with site.connection() as connection:
        connection.warm()
        with htb(site.a, "protocol ip u32 match ip protocol 17 0xff match ip dport 4789 0xffff classid 1:2"):
            if site.is_on:
                wait_until(lambda: accelerator(site.a)["left_alone"])
            return connection.share(lambda: class_bytes(site.a, "1:2")) >= 1


@expects(True)
def a_qdisc_on_the_tunnel_limits_its_rate(site):
    with site.connection() as connection, ExitStack() as undo:
        connection.warm()
        site.a.run(
            "tc", "qdisc", "add", "dev", "tun0", "root", "tbf", "rate", "8mbit", "burst", "70k", "limit", "1m"
        )
        undo.callback(site.a.run, "tc", "qdisc", "delete", "dev", "tun0", "root")
        started = time.monotonic()
        for _ in range(10):
            assert connection.delivers()
        return time.monotonic() - started > (10 * CHUNK - 72_000) * 8 / 8e6


@expects(True)
def the_tunnel_has_a_classic_ingress_qdisc(site):
    with ExitStack() as undo:
        for host, peer in site.lab.hosts, site.lab.hosts[::-1]:
            host.ip(f"link add tun1 mtu 1400 type vxlan id 43 dstport 4789 remote {peer.address}")
            undo.callback(host.ip, "link delete tun1")
            host.run("tc", "qdisc", "add", "dev", "tun1", "ingress")
            host.add_addresses("tun1", f"10.1.0.{host.number}/24")
        exchange_tcp(site.a, site.b, "10.1.0.2", SIZE)
        return site.a.run("tc", "filter", "show", "dev", "tun1", "ingress").stdout == ""


@expects((False, False))
def filters_on_the_nic_see_the_tunnels_packet(site):
    outcomes = []
    for host, side in (site.a, "egress"), (site.b, "ingress"):
        with site.connection() as connection:
            connection.warm()
            with dropping_filter(host, side, "udp dst port 4789"):
                if site.is_on:
                    wait_until(lambda host=host: accelerator(host)["neighbours"])
                outcomes.append(connection.delivers(SILENCE))
    return tuple(outcomes)


@expects(True)
def filters_on_the_nic_never_see_a_frame_as_stt(site):
    frames = "tcp dst port 7471 and tcp[6:2] = 0 and tcp[23] != 4"
    with (
        dropping_filter(site.a, "egress", frames),
        dropping_filter(site.b, "ingress", frames, priority=2),
        site.connection() as connection,
    ):
        if site.is_on:
            wait_until(lambda: all(accelerator(host)["neighbours"] for host in site.lab.hosts))
        return connection.warm().delivers(SILENCE * 5)


@expects((False, 0))
def an_ipsec_policy_lets_no_clear_text_out(site):
    with site.connection() as connection, ExitStack() as undo:
        connection.warm()
        site.a.ip("xfrm policy add dst 192.0.2.2 proto udp dport 4789 dir out tmpl proto esp mode transport")
        undo.callback(site.a.ip, "xfrm policy flush")
        with Capture(site.a, "eth0", "ip and greater 300 and not tcp[23] = 4", "out") as sent:
            return connection.delivers(SILENCE), len(sent.frames())


@expects(False)
def an_ipsec_policy_lets_no_clear_text_in(site):
    with site.connection() as connection, ExitStack() as undo:
        connection.warm()
        if site.is_on:
            # It must hold without the daemon's verdict too.
            site.b.daemon.process.send_signal(signal.SIGSTOP)
            undo.callback(site.b.daemon.process.send_signal, signal.SIGCONT)
        site.b.ip("xfrm policy add src 192.0.2.1 proto udp dport 4789 dir in tmpl proto esp mode transport")
        undo.callback(site.b.ip, "xfrm policy flush")
        return connection.delivers(SILENCE)


@expects({"esp"}, in_guest_only=True)
def ipsec_encrypts_everything(site):
    with site.connection() as connection, ExitStack() as undo:
        connection.warm()
        ends = "src 192.0.2.1 dst 192.0.2.2"
        for host, direction in (site.b, "in"), (site.a, "out"):
            host.ip(
                f"xfrm state add {ends} proto esp spi 1 aead rfc4106(gcm(aes)) 0x{'11' * 20} 128",
                f"xfrm policy add {ends} proto udp dport 4789 dir {direction} tmpl proto esp mode transport",
            )
            undo.callback(host.ip, "xfrm policy flush", "xfrm state flush")
        with Capture(site.a, "eth0", "ip and greater 300 and not tcp[23] = 4", "out") as sent:
            assert connection.delivers()
        return {{50: "esp"}.get(frame[23], frame[23]) for frame in sent.frames()}


@expects(True)
def a_congestion_mark_reaches_the_tenant(site):
    site.a.sysctl({"net.ipv4.tcp_ecn": 1})
    hook = f'hook ingress device "{site.lab.middle.port(site.a)}"'
    hook = f"chain in {{ type filter {hook} priority 0; ip ecn ect0 ip ecn set ce; }}"
    with site.connection() as connection:
        connection.warm()
        with (
            nft(site.lab.middle, "netdev", hook),
            Capture(site.b, "tun0", "tcp and greater 500", "in") as frames,
        ):
            assert connection.delivers()
    site.a.sysctl({"net.ipv4.tcp_ecn": 2})
    return {frame[15] & 3 for frame in frames.frames()} == {3}


def under(site, *commands):
    """Runs the tunnel over a device under0, which the commands put on top of a further link."""
    with ExitStack() as undo:
        site.lab.connect(site.a, "eth1", site.b, "eth1")
        undo.callback(site.a.ip, "link delete eth1")
        for host, peer in site.lab.hosts, site.lab.hosts[::-1]:
            host.set_offloads(
                "eth1", {"tx-udp_tnl-segmentation": False, "tx-udp_tnl-csum-segmentation": False}
            )
            host.ip(*commands)
            undo.callback(host.ip, "link delete under0")
            host.add_addresses("under0", f"2001:db8::a:{host.number}/112")
            host.ip(f"link add tun1 mtu 1400 type vxlan id 43 dstport 4789 remote 2001:db8::a:{peer.number}")
            undo.callback(host.ip, "link delete tun1")
            host.add_addresses("tun1", f"10.1.0.{host.number}/24")
        return undo.enter_context(site.connection("10.1.0.2")).warm().delivers()


@expects(True)
def a_bridge_under_the_tunnel(site):
    return under(site, "link add under0 type bridge mcast_snooping 0", "link set eth1 master under0")


@expects(True, in_guest_only=True)
def a_vlan_under_the_tunnel(site):
    return under(site, "link add under0 link eth1 type vlan id 5")


@expects(True, in_guest_only=True)
def a_bond_under_the_tunnel(site):
    return under(
        site,
        "link add under0 type bond mode active-backup",
        "link set eth1 down",
        "link set eth1 master under0",
    )


@expects(True)
def the_network_starts_to_drop_stt(site):
    with site.connection() as connection:
        connection.warm()
        with dropped_between(site.lab, "tcp dport 7471"):
            return connection.delivers()


@expects(False)
def the_network_drops_the_tunnels_port(site):
    with site.connection() as connection:
        connection.warm()
        with dropped_between(site.lab, TUNNEL):
            return can_ping(site.a, PEER, timeout=SILENCE)


@pytest.fixture(scope="module")
def sites(make_module_lab, where):
    return [Site(make_module_lab(middle=True, profile="tso"), is_on) for is_on in (False, True)]


@pytest.fixture(scope="module")
def where(request):
    """Linux 6.1 in the guest has no tcx, so there the programs are tc filters."""
    return request.param


def cases():
    for situation in EXPECTED:
        if situation not in IN_GUEST_ONLY:
            yield pytest.param("here", situation, id=situation.__name__)
    for situation in EXPECTED:
        marks = [pytest.mark.guest, pytest.mark.optin]
        yield pytest.param("guest", situation, id=f"guest-{situation.__name__}", marks=marks)


@pytest.mark.parametrize(("where", "situation"), list(cases()), indirect=["where"], scope="module")
def test_the_outcome_is_the_same_off_and_on(sites, situation):
    assert [situation(site) for site in sites] == [EXPECTED[situation]] * 2
