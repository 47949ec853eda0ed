"""What the accelerator's tests share."""

import os
import socket
import threading
import time
from contextlib import contextmanager

from ovs_stt.linux import libbpf
from tests.support import PATIENCE, Capture, wait_until

UNDERLAY = "192.0.2.0/24,2001:db8::/64"
_TENANT_FRAMES = {
    # The first segment of an accelerated frame that is no message.
    "stt": "(tcp dst port 7471 and tcp[6:2] = 0 and tcp[20] = 0x80 and tcp[23] != 4)"
    " or (ip6 and ip6[6] = 6 and ip6[42:2] = 7471 and ip6[46:2] = 0 and ip6[60] = 0x80 and ip6[63] != 4)",
    "udp": "udp",
}


@contextmanager
def carried_by(host, protocol):
    """Meanwhile the host sends tenants' frames, and all of them as "stt", or all as "udp"."""
    (other,) = _TENANT_FRAMES.keys() - {protocol}
    with (
        Capture(host, host.underlay, _TENANT_FRAMES[protocol], "out") as wanted,
        Capture(host, host.underlay, _TENANT_FRAMES[other], "out") as unwanted,
    ):
        yield wanted
    assert (bool(wanted.frames()), len(unwanted.frames())) == (True, 0), f"not only {protocol}"


@contextmanager
def firewall(middle, hosts, rule):
    """The network between the hosts drops what matches the rule."""
    devices = ", ".join(f'"{middle.port(host)}"' for host in hosts)
    chain = f"chain in {{ type filter hook ingress devices = {{ {devices} }} priority 0; {rule} drop; }}"
    middle.run("nft", "-f", "-", input=f"table netdev firewall {{ {chain}; }}\n")
    try:
        yield
    finally:
        middle.run("nft", "delete", "table", "netdev", "firewall")


def programs_on(host, device):
    """How many are attached, by tcx or as filters. A qdisc with none counts as one."""
    ifindex = host.ip_json(f"link show dev {device}")[0]["ifindex"]
    with host.entered():
        count = sum(
            len(libbpf.tcx_programs(ifindex, side) or ()) for side in (libbpf.TCX_INGRESS, libbpf.TCX_EGRESS)
        )
    if "clsact" in host.run("tc", "qdisc", "show", "dev", device).stdout:
        listings = (
            host.run("tc", "filter", "show", "dev", device, side).stdout for side in ("ingress", "egress")
        )
        count += max(1, sum(listing.count("direct-action") for listing in listings))
    return count


class Stream:
    """Numbered datagrams from one namespace to another, every few milliseconds, while the block lasts."""

    def __init__(self, sender, receiver, address, interval=0.005):
        self.sent_at = []
        self._arrived = set()
        self._sender, self._receiver = (each.socket(type=socket.SOCK_DGRAM) for each in (sender, receiver))
        self._receiver.bind((address, 0))
        self._receiver.setblocking(False)
        self._interval = interval
        self._filling = os.urandom(100)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        self.wait_until_flowing()
        return self

    def __exit__(self, failure, *_):
        with self._sender, self._receiver:
            try:
                if not failure:
                    self.wait_until_flowing()
            finally:
                self._stopping.set()
                self._thread.join()

    def wait_until_flowing(self):
        """Until ten datagrams from now on have arrived."""
        first = len(self.sent_at)
        wait_until(lambda: sum(n >= first for n in list(self._arrived)) >= 10, "the stream", PATIENCE)

    @property
    def lost(self):
        """When each was sent that did not arrive, though a later one did."""
        return [self.sent_at[number] for number in range(max(self._arrived)) if number not in self._arrived]

    def _run(self):
        while not self._stopping.wait(self._interval):
            self.sent_at.append(time.monotonic())
            self._sender.sendto(
                (len(self.sent_at) - 1).to_bytes(4) + self._filling, self._receiver.getsockname()
            )
            try:
                while (datagram := self._receiver.recv(200))[4:] == self._filling:
                    self._arrived.add(int.from_bytes(datagram[:4]))
            except BlockingIOError:
                pass
