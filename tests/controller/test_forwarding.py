"""Where frames end up, on real switches."""

import re
import time

import pytest

from tests.controller.site import BROADCAST, WITH_STATUS, make_frame, new_mac, send
from tests.support import Capture, ping, wait_until


def add_tenant(site, host, port):
    tenant = site.hosts[host].add_tenant(port)
    site.wait_until_in_sync()
    return tenant


def inject(site, host, key, frame):
    """Sends a frame from a host's switch to a's under any narrow key."""
    actions = f"set_field:{key}->tun_id,set_field:192.0.2.1->tun_dst,output:stt0"
    site.hosts[host].switch.ofctl(
        "packet-out", "br0", f"in_port=controller packet={frame.hex()} actions={actions}"
    )


def test_a_broadcast_goes_once_to_each_host_and_no_further(site):
    frame = make_frame(new_mac(), BROADCAST)
    a, b = site.hosts["a"], site.hosts["b"]
    with Capture(a, "eth0", direction="out") as from_a, Capture(b, "eth0", direction="out") as from_b:
        site.expect("a-red0", frame, ["b-red0", "c-red0"])
    destinations = [packet[33] for packet in from_a.frames() if packet.endswith(frame)]
    assert sorted(destinations) == [2, 3]
    assert not [packet for packet in from_b.frames() if packet.endswith(frame)]


def test_unicast_never_goes_from_a_tunnel_into_a_tunnel(site):
    on_c = new_mac()
    site.expect("c-red0", make_frame(on_c, BROADCAST), ["a-red0", "b-red0"])
    frame = make_frame(new_mac(), on_c)
    with site.watching() as received:
        inject(site, "b", 100, frame)
        site.expect("b-red0", make_frame(new_mac(), BROADCAST), ["a-red0", "c-red0"])
        assert list(received(frame)) == ["a-red0"]


@pytest.mark.kernel_datapath
def test_a_key_is_taken_only_from_the_hosts_of_its_network(site):
    site.reload(WITH_STATUS.replace(", c/red0", ""))
    frames = {case: make_frame(new_mac(), BROADCAST) for case in [("c", 100), ("b", 0x667788), ("b", 100)]}
    with site.watching() as received:
        for (host, key), frame in frames.items():
            inject(site, host, key, frame)
        wait_until(lambda: received(frames["b", 100]), "the member's frame")
        site.expect("c-blue0", make_frame(new_mac(), BROADCAST), ["a-blue0", "b-blue0"])
        assert {case: list(received(frame)) for case, frame in frames.items()} == {
            ("c", 100): [],
            ("b", 0x667788): [],
            ("b", 100): ["a-red0"],
        }


@pytest.mark.parametrize(
    "keys", [(0xFFFFFE, 0xFFFFFF), (0, 1 << 24), (0x7FFFFFFFFFFFFFFF, 0xFFFFFFFFFFFFFFFF)], ids=str
)
def test_keys_that_differ_in_one_bit_are_apart(site, keys):
    site.reload(WITH_STATUS.replace("100", hex(keys[0])).replace("0x1122334455667788", hex(keys[1])))
    mac = new_mac()
    for colour in ("red0", "blue0"):
        site.expect(f"a-{colour}", make_frame(mac, BROADCAST), [f"b-{colour}", f"c-{colour}"])
        site.expect(f"b-{colour}", make_frame(new_mac(), mac), [f"a-{colour}"])


def test_an_ipv6_underlay(site):
    site.reload(re.sub(r"address: (192.0.2.(\d))", r"address: 2001:db8::\2, connects_from: \1", WITH_STATUS))
    mac = new_mac()
    site.expect("a-blue0", make_frame(mac, BROADCAST), ["b-blue0", "c-blue0"])
    site.expect("b-blue0", make_frame(new_mac(), mac), ["a-blue0"])
    assert site.learned("b", "blue")[mac] == "a"


def test_ports_come_and_go_and_an_unlisted_one_is_cut_off(site):
    blue1 = add_tenant(site, "a", "blue1")
    add_tenant(site, "a", "stranger")
    mac = new_mac()
    site.expect("a-blue1", make_frame(mac, BROADCAST), ["a-blue0", "b-blue0", "c-blue0"])
    site.expect("b-blue0", make_frame(new_mac(), mac), ["a-blue1"])
    site.expect("a-stranger", make_frame(new_mac(), BROADCAST), [])
    blue1.remove()
    site.wait_until_in_sync()
    site.expect("a-blue0", make_frame(new_mac(), mac), ["b-blue0", "c-blue0"])


def test_a_port_that_changes_network_gets_nothing_more_from_the_old_one(site):
    mac = new_mac()
    site.reload(WITH_STATUS.replace("c/red0", "c/red0, a/spare"))
    add_tenant(site, "a", "spare")
    site.expect("a-spare", make_frame(mac, BROADCAST), ["a-red0", "b-red0", "c-red0"])
    site.reload(WITH_STATUS.replace('"*/blue*"', '"*/blue*", a/spare'))
    site.expect("a-red0", make_frame(new_mac(), mac), ["b-red0", "c-red0"])


def test_a_trunk_has_each_network_under_its_tag(site):
    text = WITH_STATUS.replace("c/red0", "c/red0, {port: a/trunk, vlan: 10}")
    site.reload(text.replace('"*/blue*"', '"*/blue*", {port: a/trunk, vlan: 20}'))
    add_tenant(site, "a", "trunk")
    router, guest = new_mac(), new_mac()
    for colour, vlan in [("red0", 10), ("blue0", 20)]:
        frame = make_frame(router, BROADCAST, vlan=vlan)
        untagged = make_frame(router, BROADCAST, frame[-64:])
        site.expect("a-trunk", frame, {f"{host}-{colour}": untagged for host in "abc"})
        frame = make_frame(guest, router)
        site.expect(f"b-{colour}", frame, {"a-trunk": make_frame(guest, router, frame[-64:], vlan)})
    for vlan in (None, 30):
        site.expect("a-trunk", make_frame(router, BROADCAST, vlan=vlan), [])

    # A tenant's own tag stays inside its network, even when it is another network's number.
    frame = make_frame(guest, BROADCAST, vlan=20)
    twice_tagged = frame[:12] + b"\x81\x00\x00\x0a" + frame[12:]
    site.expect("a-red0", frame, {"a-trunk": twice_tagged, "b-red0": frame, "c-red0": frame})
    site.expect(
        "a-trunk",
        twice_tagged.replace(frame[6:12], b"\x02" * 6),
        dict.fromkeys(["a-red0", "b-red0", "c-red0"], frame.replace(frame[6:12], b"\x02" * 6)),
    )


def test_a_group_address_is_no_source(site):
    site.expect("a-red0", make_frame(BROADCAST, BROADCAST), [])


def test_a_move_is_announced_even_by_unicast_to_one_host(site):
    mac, on_a = new_mac(), new_mac()
    site.expect("a-red0", make_frame(on_a, BROADCAST), ["b-red0", "c-red0"])
    site.expect("b-red0", make_frame(mac, BROADCAST), ["a-red0", "c-red0"])
    send(site["c-red0"], make_frame(mac, on_a))
    wait_until(lambda: site.learned("b", "red")[mac] == "c", "the old host to hear of the move")
    site.purge_datapaths()
    site.expect("c-red0", make_frame(mac, on_a), ["a-red0"])
    site.expect("b-red0", make_frame(new_mac(), mac), ["c-red0"])


def test_a_silent_address_is_forgotten_and_a_busy_one_is_not(site):
    site.reload("mac_age: 2\n" + WITH_STATUS)
    silent, busy = new_mac(), new_mac()
    site.expect("b-red0", make_frame(silent, BROADCAST), ["a-red0", "c-red0"])
    site.expect("a-red0", make_frame(busy, silent), ["b-red0"])
    to_busy = make_frame(new_mac(), busy)
    with site.watching() as received:

        def is_forgotten():
            # Frames to an address must not keep it alive.
            send(site["a-red0"], make_frame(busy, silent))
            send(site["b-red0"], to_busy)
            return silent not in site.learned("a", "red")

        wait_until(is_forgotten, "the silent address to age")
        for _ in range(10):
            is_forgotten()
            time.sleep(0.1)
        assert list(received(to_busy)) == ["a-red0"]
    site.purge_datapaths()
    site.expect("a-red0", make_frame(busy, silent), ["b-red0", "c-red0"])


def test_a_flood_of_addresses_stops_at_its_port(site):
    site.reload(WITH_STATUS.replace("key: 100", "key: 101, port_mac_limit: 20"))
    early, payload = new_mac(), bytes(range(64))
    site.expect("a-red0", make_frame(early, BROADCAST), ["b-red0", "c-red0"])
    with site.watching() as received:
        for _ in range(10):
            send(site["a-red0"], *(make_frame(new_mac(), BROADCAST, payload) for _ in range(50)))
            ping(site["a-blue0"], site["b-blue0"].address)
        site.expect("a-red0", make_frame(early, BROADCAST), ["b-red0", "c-red0"])
        passed = len(received(payload)["b-red0"])
    # The tenant's own stack may have taken one of the places.
    assert passed in (18, 19)
    assert list(site.learned("a", "red").values()).count("red0") == 20
    assert "port red0 has reached the port_mac_limit" in site.problems("a", "limit_reached")[0]

    for colour in ("red0", "blue0"):
        late = new_mac()
        site.expect(f"b-{colour}", make_frame(late, BROADCAST), [f"a-{colour}", f"c-{colour}"])
        site.expect(f"a-{colour}", make_frame(early, late), [f"b-{colour}"])


def test_a_full_network_floods_to_new_addresses_and_follows_known_ones(site):
    site.reload(WITH_STATUS.replace("key: 100", "key: 102, mac_limit: 5"))
    early, late = new_mac(), new_mac()
    site.expect("b-red0", make_frame(early, BROADCAST), ["a-red0", "c-red0"])
    send(site["b-red0"], *(make_frame(new_mac(), BROADCAST) for _ in range(20)))
    site.expect("b-red0", make_frame(late, BROADCAST), ["a-red0", "c-red0"])
    assert len([place for place in site.learned("a", "red").values() if place != "red0"]) == 5
    site.expect("a-red0", make_frame(new_mac(), late), ["b-red0", "c-red0"])
    site.expect("c-red0", make_frame(early, BROADCAST), ["a-red0", "b-red0"])
    site.expect("a-red0", make_frame(new_mac(), early), ["c-red0"])

    site.expect("b-blue0", make_frame(late, BROADCAST), ["a-blue0", "c-blue0"])
    site.expect("a-blue0", make_frame(new_mac(), late), ["b-blue0"])


def test_a_range_of_ports_takes_in_just_its_numbers(site):
    site.reload(WITH_STATUS.replace("a/red0", '"a/tap[10-20]"'))
    for port in ("tap1", "tap15"):
        add_tenant(site, "a", port)
    site.expect("b-red0", make_frame(new_mac(), BROADCAST), ["a-tap15", "c-red0"])
    site.expect("a-tap1", make_frame(new_mac(), BROADCAST), [])


@pytest.mark.parametrize(
    "old_host", [pytest.param("connected", marks=pytest.mark.kernel_datapath), "cut off"]
)
def test_frames_reach_a_port_that_has_moved_and_sends_nothing(site, old_host):
    mac, old = new_mac(), add_tenant(site, "b", "blue1")
    site.expect("b-blue1", make_frame(mac, BROADCAST), ["a-blue0", "b-blue0", "c-blue0"])
    site.expect("a-blue0", make_frame(new_mac(), mac), ["b-blue1"])
    site.cut_off("b", old_host == "cut off")
    try:
        old.remove()
        site.hosts["c"].add_tenant("blue1")
        frame = make_frame(new_mac(), mac)
        with site.watching() as received:
            wait_until(lambda: send(site["a-blue0"], frame) or "c-blue1" in received(frame), "a frame")
            assert not [name for name in received(frame) if "red" in name]
    finally:
        site.cut_off("b", False)


def test_a_port_whose_address_is_known_is_found_while_its_old_port_remains(site):
    site.reload(site.with_databases(WITH_STATUS))
    mac = new_mac()
    site.expect("b-blue0", make_frame(mac, BROADCAST), ["a-blue0", "c-blue0"])
    site.wait_for_datapaths()
    site.hosts["c"].add_tenant("blue1", bridge=None).bridge = "br0"
    site.hosts["c"].switch.add_port("br0", "blue1", f'external_ids:attached-mac="{mac}"')
    site.wait_for_members("c", {"red0": "red", "blue0": "blue", "blue1": "blue"})
    site.expect("a-blue0", make_frame(new_mac(), mac), ["b-blue0", "c-blue0", "c-blue1"])
