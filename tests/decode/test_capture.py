"""`ovs-stt decode` on what tcpdump really records."""

import json

from tests.support import ping, wait_until
from tests.support.commands import add_tunnel


def test_a_capture_of_every_device_of_a_bridged_host(make_lab):
    lab = make_lab(profile="wire")
    a, b = lab.hosts
    a.ip("link add br0 type bridge", "link set eth0 master br0", "address flush dev eth0")
    a.add_addresses("br0", f"{a.address}/24")
    lab.each(lambda host: host.daemon.start())
    add_tunnel(a, b)
    ping(a, "198.51.100.2")
    paths = {link: a.directory / f"{link}.pcap" for link in ("LINUX_SLL", "LINUX_SLL2")}
    # Five questions and five answers, in two segments each, on two devices.
    options = ["-i", "any", "-c", "40", "-Z", "root", "--immediate-mode", "-s", "2000"]
    # No ARP may get into the count.
    for host, peer in ((a, b), (b, a)):
        mac = peer.ip_json("link show dev stt1")[0]["address"]
        host.ip(f"neighbour replace 198.51.100.{peer.number} lladdr {mac} dev stt1")
    captures = [
        a.spawn("tcpdump", *options, "-y", link, "-w", paths[link], "tcp port 7471") for link in paths
    ]
    for capture in captures:
        capture.wait_for_output("listening on")
    a.run("ping", "-c", "5", "-i", "0.01", "-s", "1472", "198.51.100.2")
    for capture, path in zip(captures, paths.values(), strict=True):
        wait_until(lambda capture=capture: "packets captured" in capture.output(), "the capture's end")
        summary = json.loads(a.stt("decode", path, "--json").stdout)["summary"]
        assert (summary["frames"], summary["copies"], summary["problems"]) == (10, 20, {})
