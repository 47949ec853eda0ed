"""Two hosts with an STT device each, and what their engines have counted."""

from collections import Counter
from contextlib import closing, contextmanager

from ovs_stt.engine.tables import internal_devices
from ovs_stt.linux.view import HostView
from tests.support import exchange_all, ping, report

KEY = 0x1122334455667788
DEVICE = "stt1"
NEAR, FAR = ["198.51.100.1", "2001:db8:1::1"], ["198.51.100.2", "2001:db8:1::2"]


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


def exchange(near, far):
    exchange_all(near, NEAR, far, FAR)


@contextmanager
def tables_of(host):
    with host.entered():
        view = HostView()
    with closing(view), internal_devices.running_maps(view) as maps:
        yield maps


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
