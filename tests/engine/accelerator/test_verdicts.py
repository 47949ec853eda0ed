"""The table of prefixes, against a judgement of each single address."""

import random
import socket
from ipaddress import ip_address, ip_network

import pytest

from ovs_stt.engine.accelerator.layout import Verdict
from ovs_stt.engine.accelerator.spec import AcceleratorSpec
from ovs_stt.engine.accelerator.verdicts import judge
from ovs_stt.linux.ipsec import INBOUND, OUTBOUND, Masked, Policy
from tests.engine.accelerator.hosts import VXLAN

pytestmark = pytest.mark.unit

OWN = ip_address("192.0.2.200")
ANY = Masked(0, 0)
SERVICES = ((socket.IPPROTO_UDP, 4789), (socket.IPPROTO_TCP, 7471))


def network(generator):
    return ip_network(
        (f"192.0.2.{generator.randrange(64)}", generator.choice([0, 26, 27, 29, 32])), strict=False
    )


def policy(generator):
    direction, ends = generator.choice([INBOUND, OUTBOUND]), (ip_network("0.0.0.0/0"), network(generator))
    return Policy(
        generator.randrange(3),
        generator.random() < 0.6,
        direction,
        generator.choice([0, socket.IPPROTO_UDP, socket.IPPROTO_TCP, socket.IPPROTO_GRE]),
        *(ends if direction == OUTBOUND else ends[::-1]),
        ANY,
        generator.choice([ANY, Masked(4789, 0xFFFF), Masked(500, 0xFFFF)]),
        ANY,
    )


def is_encrypted(peer, policies):
    for direction, ends in (OUTBOUND, (OWN, peer)), (INBOUND, (peer, OWN)):
        for protocol, port in SERVICES:
            applying = [
                each
                for each in policies
                if each.direction == direction and each.applies(protocol, *ends, port, 0)
            ]
            if applying and min(applying, key=lambda each: (each.priority, not each.protects)).protects:
                return True
    return False


def test_the_longest_prefix_gives_every_address_its_own_verdict():
    generator, seen = random.Random(1), set()
    for _ in range(200):
        listed, draining, allow, encrypted = (
            {network(generator) for _ in range(generator.randrange(n))} for n in (4, 2, 2, 2)
        )
        policies = [policy(generator) for _ in range(generator.randrange(5))]
        table = judge(
            AcceleratorSpec(listed, {VXLAN: "vxlan0"}, encrypted=encrypted), draining, allow, policies
        )
        for peer in ip_network("192.0.2.0/26"):
            if not any(peer in each for each in listed | draining):
                expected = Verdict.NOT_LISTED if listed else Verdict.TURNED_OFF
            elif any(peer in each for each in encrypted) or is_encrypted(peer, policies):
                expected = Verdict.COVERED_BY_IPSEC
            elif allow and not any(peer in each for each in allow):
                expected = Verdict.OUTSIDE_ALLOW
            else:
                expected = Verdict.ACCEPTED if any(peer in each for each in listed) else Verdict.DRAINING
            assert next(verdict for prefix, verdict in table.items() if peer in prefix) == expected
            seen.add(expected)
    assert len(seen) == 6


def test_an_exemption_for_one_mark_or_source_leaves_the_rest_protected():
    everyone, peers = ip_network("0.0.0.0/0"), ip_network("192.0.2.0/24")
    protection = Policy(9, True, OUTBOUND, 0, everyone, peers, ANY, ANY, ANY)
    exemption = protection._replace(priority=1, protects=False)

    def verdict(exemption):
        return judge(AcceleratorSpec({peers}, {VXLAN: "vxlan0"}), (), (), [protection, exemption])[peers]

    assert verdict(exemption) == Verdict.ACCEPTED
    for narrower in (
        {"mark": Masked(0, 1)},
        {"source": peers},
        {"source_port": Masked(500, 0xFFFF)},
        {"direction": INBOUND},
    ):
        assert verdict(exemption._replace(**narrower)) == Verdict.COVERED_BY_IPSEC
