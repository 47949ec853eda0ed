"""Two tenants with the same addresses, on three real switches and on both datapaths."""

import time

import pytest

from tests.controller.site import BROADCAST, make_frame, new_mac, send
from tests.support import Capture, exchange_tcp, ping, wait_until

COLOURS = ("red", "blue")

pytestmark = pytest.mark.kernel_datapath


@pytest.fixture(scope="module")
def site(running_site):
    site = running_site
    site.wait_until_in_sync()
    for colour in COLOURS:
        for one, other in ("ab", "bc", "ca"):
            ping(site[f"{one}-{colour}0"], site[f"{other}-{colour}0"].address)
    site.wait_for_datapaths()
    return site


@pytest.mark.parametrize("colour", COLOURS)
def test_tenants_with_the_same_addresses_never_see_each_other(site, colour):
    a, b, c = (f"{host}-{colour}0" for host in "abc")
    site.expect(a, make_frame(site[a].mac, BROADCAST), [b, c])
    site.expect(a, make_frame(site[a].mac, new_mac()), [b, c])
    site.expect(a, make_frame(site[a].mac, site[b].mac), [b])
    exchange_tcp(site[a], site[c], site[c].address)


@pytest.mark.parametrize(("colour", "key"), [("red", 100), ("blue", 0x1122334455667788)])
def test_the_wire_has_the_whole_key_and_no_unicast_for_a_third_host(site, colour, key):
    a, b = site[f"a-{colour}0"], site[f"b-{colour}0"]
    there, back, to_all = make_frame(a.mac, b.mac), make_frame(b.mac, a.mac), make_frame(a.mac, BROADCAST)
    with Capture(site.hosts["c"], "eth0") as third, Capture(b, b.device, direction="in") as second:
        send(a, *[there] * 10)
        send(b, *[back] * 10)
        wait_until(lambda: there in second.frames(), "the unicast")
        send(a, to_all)
        wait_until(lambda: any(packet.endswith(to_all) for packet in third.frames()), "the broadcast")
    (packet,) = [packet for packet in third.frames() if packet.endswith((there, back, to_all))]
    assert packet.endswith(to_all)
    stt_header = packet[-len(to_all) - 18 :]
    assert int.from_bytes(stt_header[8:16]) == key


@pytest.mark.parametrize("colour", [pytest.param("red", marks=pytest.mark.optin), "blue"])
def test_a_busy_address_that_moves_is_followed(site, colour):
    """It talks until it moves, and then says one word: older frames must not teach the old place again."""
    a, b, c = (site[f"{host}-{colour}0"] for host in "abc")
    mac, a_mac = new_mac(), a.mac
    send(b, make_frame(mac, BROADCAST))
    site.wait_for_datapaths()
    for old, new in [(b, c), (c, b)]:
        talk, probe = make_frame(mac, a_mac), make_frame(a_mac, mac)
        for _ in range(20):
            send(old, talk)
            send(a, probe)
            time.sleep(0.01)
        with Capture(new, new.device, direction="in") as arrived:
            send(old, talk)
            time.sleep(0.02)
            send(new, make_frame(mac, BROADCAST))

            def is_reached(probe=probe, arrived=arrived):
                send(a, probe)
                return probe in arrived.frames()

            # Far sooner than mac_age, after which flooding would find it too.
            wait_until(is_reached, "the move to be followed")
        site.wait_for_datapaths()
        site.expect(a.name, make_frame(a_mac, mac), [new.name])
