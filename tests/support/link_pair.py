"""Two hosts with an STT device each, and what their engines have counted."""

import signal
import socket
from collections import Counter
from contextlib import ExitStack, closing, contextmanager

from ovs_stt.engine.tables import internal_devices
from ovs_stt.linux import tc
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.view import HostView
from tests.support import exchange_all, ping, report

KEY = 0x1122334455667788
DEVICE = "stt1"
NEAR, FAR = ["198.51.100.1", "2001:db8:1::1"], ["198.51.100.2", "2001:db8:1::2"]
VXLAN_FAR = "203.0.113.2"


def link(host, verb, *words):
    """What `ovs-stt link` does, without the time that Python takes to start."""
    host.switch.appctl("--target=ovs-stt", f"stt/link-{verb}", *words)


def give_addresses(namespace, device, addresses):
    namespace.add_addresses(device, f"{addresses[0]}/24", f"{addresses[1]}/64")


def start_daemons(lab, *arguments):
    lab.each(lambda host: host.daemon.start(*arguments))
    return lab


def add_devices(lab, remotes=None, *options):
    a, b = lab.hosts[:2]
    for host, remote in zip((a, b), remotes or (b.address, a.address), strict=True):
        link(host, "add", DEVICE, "remote", remote, "key", KEY, *options)


def connect(lab, remotes=None, *options):
    add_devices(lab, remotes, *options)
    a, b = lab.hosts[:2]
    give_addresses(a, DEVICE, NEAR)
    give_addresses(b, DEVICE, FAR)
    ping(a, FAR[0])


@contextmanager
def vxlan_pair(lab, remotes=None):
    """The control: a VXLAN device on each host, with the far one at VXLAN_FAR."""
    a, b = lab.hosts[:2]
    for host, remote in zip((a, b), remotes or (b.address, a.address), strict=True):
        host.ip(f"link add vx0 type vxlan id 1 remote {remote} dstport 4789")
        host.add_addresses("vx0", f"203.0.113.{host.number}/26")
    try:
        yield
    finally:
        for host in a, b:
            host.ip("link delete vx0")


@contextmanager
def frozen(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def exchange(near, far):
    exchange_all(near, NEAR, far, FAR)


@contextmanager
def tables_of(host):
    with ExitStack() as stack:
        with host.entered():
            view = stack.enter_context(closing(HostView()))
            maps = stack.enter_context(internal_devices.running_maps(view))
        yield maps


def programs_on(host, device):
    """The IDs of the engine's programs, whether in tcx or in filters."""
    with host.entered(), closing(Netlink()) as netlink:
        ifindex = socket.if_nametoindex(device)
        return [each for hook in tc.Hook for each in tc.our_programs(netlink, ifindex, hook)]


def remove_programs(host, device, *hooks):
    with host.entered(), closing(Netlink()) as netlink:
        assert tc.detach(netlink, socket.if_nametoindex(device), hooks or tuple(tc.Hook))


def path_of(host):
    return report(host)["ports"][0]["path"]


def totals(*hosts):
    """Counters and drops together."""
    reports = [report(host) for host in hosts]
    return sum((Counter(each["counters"] | each["drops"]) for each in reports), Counter())


@contextmanager
def all_in_the_kernel(*hosts):
    """Nothing may be dropped or go through Python meanwhile. Gives the counters' growth afterwards."""
    before, growth = totals(*hosts), Counter()
    yield growth
    growth += totals(*hosts) - before
    unwanted = ["slow_path_segments", *report(hosts[0])["drops"]]
    assert not any(growth[name] for name in unwanted), growth
