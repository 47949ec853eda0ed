"""What operators do to OVN, and what befalls it."""

import pytest

from tests.support import exchange_all, exchange_tcp, ping, report, wait_until
from tests.support.network import devices
from tests.support.steady_ping import SteadyPing

pytestmark = [pytest.mark.guest("12", "13"), pytest.mark.optin]

ONLY_STT = pytest.mark.parametrize("deployment", ["stt"], indirect=True)
SIZE = 200_000
OUTSIDE = "203.0.113.100"


def test_an_ipv6_underlay(deployment):
    site = deployment
    site.use(ipv6=True)
    with site.over_stt(site.a, 2 * SIZE):
        exchange_all(site.a1, site.a1.addresses, site.b2, site.b2.addresses, SIZE)


def add_gateways(site):
    """b, and c as its standby, join the router to a network outside."""
    outside = site.lab.add_namespace("outside")
    outside.ip("link add name lan type bridge")
    outside.add_addresses("lan", f"{OUTSIDE}/24")
    for host in site.b, site.c:
        site.lab.connect(host, "uplink", outside, f"to-{host.name}")
        outside.ip(f"link set dev to-{host.name} master lan")
        host.switch.add_bridge("br-ex")
        host.switch.add_port("br-ex", "uplink")
        site.ovn.configure(host, {"ovn-bridge-mappings": "outside:br-ex"})
    site.nbctl(
        "ls-add public",
        *site.router_port("public", "02:00:00:00:09:fe 203.0.113.1/24"),
        "lsp-add public wire",
        "lsp-set-type wire localnet",
        "lsp-set-addresses wire unknown",
        "lsp-set-options wire network_name=outside",
        "lrp-set-gateway-chassis router-public b 20",
        "lrp-set-gateway-chassis router-public c 10",
        "lr-nat-add router snat 203.0.113.1 10.1.0.0/24",
    )
    return outside


@pytest.fixture(scope="module")
def outside(deployment):
    yield add_gateways(deployment)
    deployment.nbctl("lr-nat-del router", "lrp-del router-public", "ls-del public")


def test_a_gateway_fails_over_by_bfd(site, outside):
    a, b, c = site.hosts

    def is_forwarding(peer):
        condition = f'options:remote_ip="{peer.address}"', "bfd_status:forwarding=true"
        return a.switch.vsctl("--bare", "--columns=name", "find", "interface", *condition)

    def exchange_through(gateway):
        chassis = site.ovn.sbctl("get", "chassis", gateway.name, "_uuid")
        site.ovn.sbctl("wait-until", "port_binding", "cr-router-public", f"chassis={chassis}")
        ping(site.a1, OUTSIDE)
        with site.over_stt(gateway, SIZE):
            exchange_tcp(site.a1, outside, OUTSIDE, SIZE)

    wait_until(lambda: is_forwarding(b) and is_forwarding(c), "BFD")
    exchange_through(b)
    site.lab.middle.ip(f"link set dev {site.lab.middle.port(b)} nomaster")
    try:
        wait_until(lambda: not is_forwarding(b), "BFD to notice")
        exchange_through(c)
    finally:
        site.lab.middle.ip(f"link set dev {site.lab.middle.port(b)} master {site.lab.middle.bridge}")
    wait_until(lambda: is_forwarding(b), "BFD to recover")
    # An accelerator asks a peer that fell silent only every few seconds.
    site.use()
    exchange_through(b)


@ONLY_STT
def test_a_rolling_move_from_geneve_to_stt_and_back(site):
    offers = dict.fromkeys(site.hosts, "geneve")
    with site.rearranged():
        site.encapsulate(offers)
        for offer in "geneve,stt", "stt", "geneve,stt", "geneve":
            for host in site.hosts:
                offers[host] = offer
                site.encapsulate(offers)
                for source, target in (site.a1, site.b2), (site.b1, site.c1), (site.c1, site.a1):
                    ping(source, target.address)
            with site.over_stt(site.a, SIZE if offer == "stt" else 0):
                exchange_tcp(site.a1, site.b2, site.b2.address, SIZE)
    assert [report(host)["ports"] for host in site.hosts] == [[], [], []]


def test_a_restart_of_the_daemon_loses_no_ping(site):
    with SteadyPing(site.a1, site.b2.address) as pings:
        site.b.daemon.stop()
        pings.await_answers()
        site.b.daemon.restart()
        site.use()
    assert pings.lost == 0


@pytest.mark.parametrize("program", ["ovn-controller", "ovs-vswitchd"])
def test_traffic_comes_back_after_a_restart(site, program):
    service = site.ovn.controllers[site.b] if program == "ovn-controller" else site.b.switch.vswitchd
    service.kill()
    service.start()
    site.ovn.sync()
    ping(site.a1, site.b2.address)
    exchange_tcp(site.a1, site.b2, site.b2.address, SIZE)


@ONLY_STT
def test_a_thousand_chassis_cost_no_device_or_filter(site):
    a = site.a

    def footprint():
        return devices(a), a.run("tc", "filter", "show", "dev", "lo", "ingress").stdout.count("mirred")

    before = footprint()
    # One chassis with so many ports is enough for an emulated CPU.
    for host in site.b, site.c:
        site.ovn.controllers[host].kill()
    # Newer OVN gives each tunnel a local_ip, so these must be of the chassis' own family.
    names = {f"{n:06x}": f"10.255.{n // 256}.{n % 256}" for n in range(1, 999)}
    try:
        site.ovn.sbctl(
            *(word for name, ip in names.items() for word in ("--", "chassis-add", name, "stt", ip))
        )
        wait_until(lambda: len(site.ovn.tunnels(a)) == 1000, "the tunnels", timeout=1200)
        assert len(report(a)["ports"]) == 1000
        assert footprint() == before
        ping(site.a1, site.b2.address)
        exchange_tcp(site.a1, site.b2, site.b2.address, SIZE)
    finally:
        site.ovn.sbctl(*(word for name in names for word in ("--", "--if-exists", "chassis-del", name)))
        wait_until(lambda: len(site.ovn.tunnels(a)) == 2, "the tunnels to go", timeout=1200)
        for host in site.b, site.c:
            site.ovn.controllers[host].start()
