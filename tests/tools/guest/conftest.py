"""One lab for all tests of `ovs-stt link add` devices: a daemon is slow to start in the guest."""

import pytest

from ovs_stt.lab import Lab
from tests.support import emulated_nics
from tests.tools.guest.tunnel import SECOND, Tunnel, join_network


@pytest.fixture(scope="package")
def lab():
    with Lab() as lab:
        lab.each(lambda host: host.daemon.start())
        yield lab


@pytest.fixture
def use_nics(lab):
    """Takes a model and its offloads, and puts the second network on those NICs, named after the model."""
    used = []

    def use(model, offloads):
        if not any(link["ifname"] == model for link in lab.hosts[0].ip_json("link show")):
            for host, nic in zip(lab.hosts, emulated_nics(model), strict=True):
                lab.lend(nic, host, model)
                # The emulator delivers a whole window at once, which overruns a ring of the usual size.
                if model != "virtio-net":
                    host.run("ethtool", "--set-ring", model, "rx", 4096)
        used.append(model)
        if offloads:
            lab.each(lambda host: host.set_offloads(model, offloads))
        join_network(lab, model, SECOND)

    yield use
    for model in used:
        for host in lab.hosts:
            host.ip(f"address flush dev {model}", f"link set dev {model} down")


@pytest.fixture
def add_devices(lab):
    """Takes a name and the rest of an `ip link add`, and makes that device on both hosts for one test.

    In the command, {peer} stands for the other host's number.
    """
    names = []

    def add(name, definition):
        names.append(name)
        lab.each(lambda host: host.ip(f"link add name {name} {definition.format(peer=3 - host.number)}"))

    yield add
    for host in lab.hosts:
        for name in reversed(names):
            host.run(
                "ip", "link", "delete", "dev", name, check=False
            )  # It may have gone with the one below it.


@pytest.fixture
def make_tunnel(lab):
    """Takes the two hosts' outer addresses, by default those of the lab's underlay."""
    tunnels = []

    def make(addresses=None):
        tunnels.append(Tunnel(lab, addresses or [host.address for host in lab.hosts]))
        return tunnels[-1]

    yield make
    for tunnel in tunnels:
        tunnel.remove()
