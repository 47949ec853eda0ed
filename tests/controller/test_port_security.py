"""What a secured port may send, on real switches and on both datapaths."""

import os
import struct
from contextlib import suppress
from ipaddress import ip_address

import pytest

from ovs_stt.lab import WaitTimeout
from tests.controller.site import BROADCAST, WITH_STATUS, make_frame, send
from tests.support import exchange_tcp, ping, wait_until

OWN, NEIGHBOUR, VRRP = "02:00:00:00:00:01", "02:00:00:00:00:02", "00:00:5e:00:01:07"
IP, NEIGHBOUR_IP, VIRTUAL_IP = "198.51.100.1", "198.51.100.2", "198.51.100.254"
IP6, NEIGHBOUR_IP6 = "2001:db8:1::1", "2001:db8:1::2"
LABEL_SIZE = 32
SECURED = WITH_STATUS.partition("networks:")[0] + (
    "networks:\n  red:\n    key: 100\n    port_security: true\n    ports:\n"
    f"      - {{port: a/red0, mac: {VRRP}, ips: [{IP}, {VIRTUAL_IP}, '{IP6}', 10.9.0.0/16]}}\n"
    f"      - {{port: b/red0, mac: '{NEIGHBOUR}'}}\n"
    "      - b/blue0\n"
    f"      - {{port: a/blue0, vlan: 10, mac: '{OWN}'}}\n"
)


@pytest.fixture(scope="module")
def site(running_site):
    site = running_site
    site.hosts["a"].switch.vsctl("set", "interface", "red0", f'external_ids:attached-mac="{OWN}"')
    site.reload(site.with_databases(SECURED, keep_dpids=True))
    site.add_marker_flows()
    yield site
    site.reload(WITH_STATUS)
    for host, port in [("a", "red0"), ("b", "blue0")]:
        site.hosts[host].switch.vsctl("clear", "interface", port, "external_ids")


def octets(text):
    return bytes.fromhex(text.replace(":", "")) if len(text) == 17 else ip_address(text).packed


def ethernet(kind, body, source=OWN, tags=()):
    tagged = b"".join(b"\x81\x00" + tag.to_bytes(2) for tag in tags)
    return octets(BROADCAST) + octets(source) + tagged + kind.to_bytes(2) + body


def arp(mac, ip, hardware=1, **outer):
    body = struct.pack("!HHBBH", hardware, 0x0800, 6, 4, 1) + octets(mac) + octets(ip) + bytes(6)
    return ethernet(0x0806, body + octets("198.51.100.99"), **outer)


def ipv4(source_ip, ports=(1, 1), fragment=0, **outer):
    header = struct.pack("!BBHIBBH", 0x45, 0, 28, fragment, 64, 17, 0) + octets(source_ip)
    return ethernet(0x0800, header + octets("198.51.100.99") + struct.pack("!HHHH", *ports, 8, 0), **outer)


def icmp6(source_ip, kind, target="::", macs=(), extension=(58, b""), hop_limit=255, code=0):
    options = b"".join(bytes([kind - 134, 1]) + octets(mac) for mac in macs)
    body = extension[1] + bytes([kind, code]) + bytes(6) + octets(target) + options
    header = struct.pack("!IHBB", 6 << 28, len(body) + LABEL_SIZE, extension[0], hop_limit)
    return ethernet(0x86DD, header + octets(source_ip) + octets("ff02::99") + body)


# The kind of an IPv6 extension header, and its bytes.
HOP_BY_HOP = (0, bytes([58, 0, 1, 4, 0, 0, 0, 0]))
FIRST_FRAGMENT = (44, struct.pack("!BxHI", 58, 1, 7))
LATER_FRAGMENT = (44, struct.pack("!BxHI", 58, 32, 7))
ONLY_FRAGMENT = (44, struct.pack("!BxHI", 58, 0, 7))


PASSING = {
    "own address": ipv4(IP),
    "own address behind a tag": ipv4(IP, tags=[5]),
    "a listed prefix": ipv4("10.9.8.7"),
    "not IP": ethernet(0x88B5, b""),
    "ARP": arp(OWN, IP),
    "ARP probe": arp(OWN, "0.0.0.0"),
    "DHCP": ipv4("0.0.0.0", (68, 67)),
    "IPv4 link-local": ipv4("169.254.1.1"),
    "VRRP": ipv4(VIRTUAL_IP, source=VRRP),
    "VRRP's ARP": arp(VRRP, VIRTUAL_IP),
    "IPv6": icmp6(IP6, 128),
    "IPv6 link-local": icmp6("fe80::1234", 128),
    "duplicate address detection": icmp6("::", 135, IP6),
    "MLD": icmp6("::", 143, extension=HOP_BY_HOP, hop_limit=1),
    "a first IPv4 fragment": ipv4(IP, fragment=0x2000),
    "a later IPv4 fragment": ipv4(IP, fragment=1),
    "the start of a long ping": icmp6(IP6, 128, extension=FIRST_FRAGMENT, hop_limit=64),
    "the rest of a long ping": icmp6(IP6, 128, extension=LATER_FRAGMENT, hop_limit=64),
    "solicitation": icmp6(IP6, 135, NEIGHBOUR_IP6, [OWN]),
    "advertisement": icmp6("fe80::1", 136, IP6, [OWN]),
    "link-local advertisement": icmp6("fe80::1", 136, "fe80::1"),
}
FOREIGN_MAC = {
    "source": ipv4(IP, source=NEIGHBOUR),
    "another VRRP address": ipv4(VIRTUAL_IP, source="00:00:5e:00:01:08"),
    "inside ARP": arp(NEIGHBOUR, IP),
    "inside ARP for IEEE 802": arp(NEIGHBOUR, IP, hardware=6),
    "inside ARP behind a tag": arp(NEIGHBOUR, IP, tags=[0]),
    "inside ARP behind two tags": arp(NEIGHBOUR, IP, tags=[0, 0]),
    "inside a solicitation": icmp6(IP6, 135, NEIGHBOUR_IP6, [NEIGHBOUR]),
    "inside an advertisement": icmp6(IP6, 136, IP6, [NEIGHBOUR]),
    "behind an extension header": icmp6(IP6, 136, IP6, [NEIGHBOUR], HOP_BY_HOP),
    "inside a first fragment": icmp6(IP6, 136, IP6, [NEIGHBOUR], FIRST_FRAGMENT),
    "inside the only fragment": icmp6(IP6, 136, IP6, [NEIGHBOUR], ONLY_FRAGMENT),
    "under another code": icmp6(IP6, 136, IP6, [NEIGHBOUR], code=1),
    "as a second option": icmp6(IP6, 136, IP6, [OWN, NEIGHBOUR]),
}
FOREIGN_IP = {
    "IPv4": ipv4(NEIGHBOUR_IP),
    "IPv4 behind a tag": ipv4(NEIGHBOUR_IP, tags=[0]),
    "a later IPv4 fragment": ipv4(NEIGHBOUR_IP, fragment=1),
    "a later IPv6 fragment": icmp6(NEIGHBOUR_IP6, 128, extension=LATER_FRAGMENT),
    "no address, and not DHCP": ipv4("0.0.0.0"),
    "the metadata service": arp(OWN, "169.254.169.254"),
    "the metadata service over IPv6": icmp6("fe80::a9fe:a9fe", 128),
    "an advertisement of the metadata service": icmp6("fe80::1", 136, "fe80::a9fe:a9fe", [OWN]),
    "ARP": arp(OWN, NEIGHBOUR_IP),
    "IPv6": icmp6(NEIGHBOUR_IP6, 128),
    "advertisement": icmp6("fe80::1", 136, NEIGHBOUR_IP6, [OWN]),
}


def passed(site, sender, frames):
    """The names of the frames that reach the other host. Each is told by a label at its end."""
    # In the form of a nonce option: the kernel's datapath reads options up to the end of the frame.
    trailers = {name: bytes([14, LABEL_SIZE // 8]) + os.urandom(LABEL_SIZE - 2) for name in frames}
    with site.watching() as received:
        send(site[sender], *(frame + trailers[name] for name, frame in frames.items()))
        site.flush(sender, received)
        return [name for name in frames if "b-red0" in received(trailers[name])]


def violations(site, host, port, rule):
    return site.metric("port_violations_total", host=host, network="red", port=port, rule=rule)


@pytest.mark.kernel_datapath
def test_a_port_sends_only_from_its_own_addresses(site):
    assert passed(site, "a-red0", PASSING) == list(PASSING)
    for rule, frames in [("mac", FOREIGN_MAC), ("ip", FOREIGN_IP)]:
        assert violations(site, "a", "red0", rule) == 0
        assert passed(site, "a-red0", frames) == []
        with suppress(WaitTimeout):
            wait_until(lambda: violations(site, "a", "red0", rule) >= len(frames), timeout=15)  # noqa: B023
        assert (rule, violations(site, "a", "red0", rule)) == (rule, len(frames))
    assert len(site.problems("a", "violation")) == 2
    site.controller.process.wait_for_output(
        "port red0 has sent frames from an IP address that is not its own"
    )
    exchange_tcp(site["a-red0"], site["b-red0"], NEIGHBOUR_IP)


@pytest.mark.kernel_datapath
@pytest.mark.parametrize("kind", [135, 136])
@pytest.mark.parametrize("order", [("own", "forged"), ("forged", "own")], ids="-".join)
def test_the_verdict_on_one_discovery_message_is_not_cached_for_the_next(site, kind, order):
    frames = {"own": icmp6(IP6, kind, IP6, [OWN]), "forged": icmp6(IP6, kind, IP6, [NEIGHBOUR])}
    site.hosts["a"].switch.appctl("revalidator/purge")
    assert [name for each in order for name in passed(site, "a-red0", {each: frames[each]})] == ["own"]


def test_a_clone_takes_none_of_its_neighbours_frames(site):
    ping(site["a-red0"], NEIGHBOUR_IP)
    site.expect("a-red0", make_frame(NEIGHBOUR, BROADCAST), [])
    site.expect("a-red0", make_frame(OWN, NEIGHBOUR), ["b-red0"])


def test_a_port_without_ips_may_use_any(site):
    frames = {"any": ipv4("10.1.1.1", tags=[10]), "foreign": arp(NEIGHBOUR, IP, tags=[10])}
    frames["second tag"] = arp(NEIGHBOUR, IP, tags=[10, 0])
    assert passed(site, "a-blue0", frames) == ["any"]


def test_a_port_with_no_known_address_sends_nothing_until_it_has_one(site):
    mac = "02:00:00:00:00:99"
    frame = {"frame": ethernet(0x88B5, b"", mac)}
    assert "port blue0 may send nothing" in site.problems("b", "mac_unknown")[0]
    assert passed(site, "b-blue0", frame) == []
    site.hosts["b"].switch.vsctl("set", "interface", "blue0", f'external_ids:attached-mac="{mac}"')
    wait_until(lambda: not site.problems("b", "mac_unknown"), "the address to be read")
    site.wait_until_in_sync()
    assert passed(site, "b-blue0", frame) == ["frame"]
