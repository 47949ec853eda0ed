"""A pair of STT devices between a lab's two hosts."""

from collections import Counter

from tests.support import exchange_all, ping, report, wait_until

KEY = 0x1122334455667788
DEVICE = "stt1"
# Each holds the two hosts' addresses. The second network lies beneath the tunnel or within it.
INNER = {4: ["198.51.100.1", "198.51.100.2"], 6: ["2001:db8:1::1", "2001:db8:1::2"]}
SECOND = {4: ["203.0.113.1", "203.0.113.2"], 6: ["2001:db8:2::1", "2001:db8:2::2"]}


def addresses_of(host, network):
    return [network[version][host.number - 1] for version in (4, 6)]


def join_network(lab, device, network):
    def join(host):
        ipv4, ipv6 = addresses_of(host, network)
        host.add_addresses(device, f"{ipv4}/24", f"{ipv6}/64")

    lab.each(join)


def control(host, *words):
    """What `ovs-stt link` would send, without the seconds that Python takes to start."""
    host.switch.appctl("--target=ovs-stt", *words)


def engine_counters(lab):
    """Summed over the hosts. A drop's name begins with "drop "."""
    total = Counter()
    for status in map(report, lab.hosts):
        total.update(status["counters"])
        total.update({f"drop {reason}": count for reason, count in status["drops"].items()})
    return total


class Tunnel:
    def __init__(self, lab, outer_addresses):
        self._lab = lab
        a, b = lab.hosts
        for source, target in zip(lab.hosts, reversed(outer_addresses), strict=True):
            ping(source, target)
        peers = {a: outer_addresses[1], b: outer_addresses[0]}
        lab.each(lambda host: control(host, "stt/link-add", DEVICE, "remote", peers[host], "key", KEY))
        try:
            join_network(lab, DEVICE, INNER)
            wait_until(
                lambda: all(status["ports"][0]["attached"] for status in self.reports()), "the devices"
            )
            ping(a, INNER[4][1])
        except BaseException:
            self.remove()
            raise

    def reports(self):
        return list(map(report, self._lab.hosts))

    def exchange(self, network=INNER):
        """Compare bytes both ways, with nothing dropped or handed to Python. Returns the counters' growth."""
        a, b = self._lab.hosts
        before = engine_counters(self._lab)
        try:
            exchange_all(a, addresses_of(a, network), b, addresses_of(b, network))
        finally:
            growth = engine_counters(self._lab) - before
            print("counters:", dict(growth))
        assert not [name for name in growth if name.startswith(("drop ", "slow_path_segments"))]
        assert growth["rx_segments"] > 0
        return growth

    def remove(self):
        self._lab.each(lambda host: control(host, "stt/link-del", DEVICE))
