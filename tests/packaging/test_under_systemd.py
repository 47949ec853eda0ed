"""The Debian package on fresh hosts: taking over from version 0.1.0, an upgrade, and removal."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.timeout(7200)]
in_containers = pytest.mark.parametrize("machines", ["container-12", "container-13"], indirect=True)

APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Use-Pty=0"
INSTALL_PACKAGE = f"{APT} install ./ovs-stt_*.deb"
SWITCH_PID = "cat /run/openvswitch/ovs-vswitchd.pid"
DAEMON_COMMAND = "tr '\\0' ' ' </proc/$(cat /run/openvswitch/ovs-stt.pid)/cmdline"
NETWORKS = "listen: 6653\nhosts: {a: {dpid: 1, address: 192.0.2.1}}\nnetworks: {red: {key: 1, ports: [a/r]}}"
TRACES = """
    find /etc/systemd/system /usr/local /usr/bin /usr/lib /run/openvswitch -name '*stt[-.]*' -o -name '*-stt'
    ip -brief link | grep stt || true
    systemctl list-units --all --no-legend 'ovs-stt*'
    tc filter show dev eth0 ingress
    grep -Hvx 0 /proc/sys/net/ipv[46]/conf/lo/forwarding || true
"""


def report(host):
    return json.loads(host.run("ovs-stt show --json"))


def states(host):
    """The accelerator lists a peer only once it has had bulk TCP for it."""
    host.run("head --bytes=2M /dev/zero >/dev/tcp/198.51.100.2/9")
    return [entry["state"] for entry in report(host)["accelerator"]["peers"]]


def main_pid(host, unit):
    return int(host.run(f"systemctl show --value --property=MainPID {unit}"))


def add_tunnel(host, peer):
    host.run(f"""
        ovs-vsctl add-br br0 -- set bridge br0 datapath_type={host.datapath}
        ovs-vsctl add-port br0 stt0 -- set interface stt0 type=stt \
            options:remote_ip={peer.address} options:key=100
        ovs-ofctl add-flow br0 priority=7,udp,tp_dst=9,actions=drop
        ip address add 198.51.100.{host.number}/24 dev br0
        ip link set br0 up
    """)


def wait_for_tunnel(host):
    wait_until(lambda: host.attempt("ping -c 1 198.51.100.2")[0] == 0, "an answer through the tunnel", 600)


@contextlib.contextmanager
def losing_no_ping(host):
    def answered():
        return [int(number) for number in re.findall(r"from .* icmp_seq=(\d+)", host.run("cat ping.out"))]

    def wait_for_more():
        count = len(answered())
        wait_until(lambda: len(answered()) > count + 20, "more answers", 600)

    pid = host.run("ping -i 0.05 -w 3600 198.51.100.2 >ping.out 2>&1 & echo $!")
    wait_for_more()
    yield
    wait_for_more()
    host.run(f"kill {pid}")
    assert sorted(numbers := answered()) == list(range(1, len(numbers) + 1))


@in_containers
def test_the_package_takes_over_from_the_last_release_and_is_upgraded_and_removed(machines):
    host, _ = machines
    for one, other in (machines, machines[::-1]):
        one.run("""
            tar -C / -xf released.tar
            ln -s /opt/ovs-stt/bin/ovs-stt /usr/local/bin/
            apt-get -qq install libbpf1 python3
            ovs-stt install --allow 192.0.2.0/24 --metrics 9471
        """)
        add_tunnel(one, other)
    wait_for_tunnel(host)
    switch = host.run(SWITCH_PID)

    # The peer stays on version 0.1.0 throughout.
    with losing_no_ping(host):
        assert "taken over from /opt/ovs-stt" in host.run(INSTALL_PACKAGE)
        host.run("rm -r /opt/ovs-stt")
    expected = "/usr/lib/ovs-stt/bin/ovs-stt run --allow=192.0.2.0/24 --metrics=9471"
    assert host.run(DAEMON_COMMAND).endswith(expected)
    assert host.attempt("command -v cc clang pip pip3")[1] == ""
    assert "No problems found" in host.run("ovs-stt doctor")
    # What the unit's sandbox must let the daemon do.
    assert "0" not in host.run("cat /proc/sys/net/ipv[46]/conf/lo/forwarding").split()
    has_tcx = tuple(map(int, re.findall(r"\d+", host.run("uname -r"))[:2])) >= (6, 6)
    assert report(host)["tcx"] == has_tcx

    host.run(f"echo '{NETWORKS}' >/etc/networks.yaml; ovs-stt install --controller /etc/networks.yaml")
    units = ("ovs-stt", "ovs-stt-controller")
    before = {main_pid(host, unit) for unit in units}
    with losing_no_ping(host):
        host.run(f"{INSTALL_PACKAGE} --reinstall")
    assert not {main_pid(host, unit) for unit in units} & {0, *before}
    assert host.run(DAEMON_COMMAND).endswith(expected)
    host.run("ovs-vsctl --timeout=300 set interface stt0 options:ttl=9")
    assert host.run(SWITCH_PID) == switch

    host.run(f"{APT} remove ovs-stt")
    assert host.run(TRACES) == ""
    assert "/db.sock" in host.run(f"tr '\\0' ' ' </proc/$({SWITCH_PID})/cmdline")
    assert "priority=7,udp" in host.run("ovs-ofctl dump-flows br0")
    host.run("ovs-vsctl --timeout=300 del-port stt0")


@in_containers
def test_the_package_alone_starts_nothing_and_the_controller_says_why_it_cannot_start(machines):
    host, _ = machines
    state = f"{SWITCH_PID}; find /etc/systemd/system | sort"
    before = host.run(state)
    assert "ovs-stt install --allow" in host.run(INSTALL_PACKAGE)
    assert host.run(state) == before

    taken = NETWORKS.replace("6653", "2222")
    for path, text, cause in [
        ("/root/networks.yaml", NETWORKS, "Permission denied"),
        ("/etc/networks.yaml", taken, "Address already in use"),
    ]:
        status, output = host.attempt(f"echo '{text}' >{path}; ovs-stt install --controller {path}")
        assert status == 1
        assert cause in output
        assert "put back as it was" in output
        assert host.run(state) == before

    host.run(f"echo '{NETWORKS}' >/etc/networks.yaml; ovs-stt install --controller /etc/networks.yaml")
    controller = main_pid(host, "ovs-stt-controller")
    host.run("systemctl reload ovs-stt-controller")
    assert host.attempt("echo 'hosts: [' >/etc/networks.yaml; systemctl reload ovs-stt-controller")[0] != 0
    assert main_pid(host, "ovs-stt-controller") == controller

    host.run(f"{APT} purge ovs-stt")
    assert host.run(state) == before
    assert host.run(TRACES) == ""


@in_containers
def test_the_accelerator_alone_runs_as_a_service_and_leaves_the_switch_alone(machines):
    host, peer = machines
    switch = host.run(SWITCH_PID)
    for one, other in (machines, machines[::-1]):
        one.run(f"""
            {INSTALL_PACKAGE}
            ethtool -K eth0 tx-udp_tnl-segmentation off tx-udp_tnl-csum-segmentation off
            ip link add vx0 up type vxlan id 1 remote {other.address} dstport 4789
            ip address add 198.51.100.{one.number}/24 dev vx0
        """)
    with losing_no_ping(host):
        for one in machines:
            one.run("ovs-stt install --accelerate 192.0.2.0/24 --no-relay")
        wait_until(lambda: states(host) == ["accelerated"], "STT to the peer", 600)
        assert host.run("find /etc/systemd/system -name 'stt-relay*'") == ""

        first = main_pid(host, "ovs-stt")
        host.run(f"kill -KILL {first}")
        wait_until(lambda: main_pid(host, "ovs-stt") not in (0, first), "the next daemon", 600)
        host.run(f"systemctl start ovs-stt; {INSTALL_PACKAGE} --reinstall")
        wait_until(lambda: states(host) == ["accelerated"], "STT after the upgrade", 600)

        peer.run(f"{APT} remove ovs-stt")
        wait_until(lambda: states(host) == ["fallback"], "VXLAN to the peer", 600)
        host.run(f"{APT} remove ovs-stt")
    assert host.run(TRACES) == ""
    assert host.run(SWITCH_PID) == switch


@pytest.mark.parametrize("machines", ["guest-12"], indirect=True)
def test_install_turns_the_accelerator_on_and_removal_tells_the_peers(machines):
    host, peer = machines

    def set_up(one, other):
        one.run(f"""
            ovs-vsctl add-br br0 -- add-port br0 g0 -- set interface g0 type=geneve \
                options:remote_ip={other.address}
            ip address add 198.51.100.{one.number}/24 dev br0
            ip link set br0 up
            ovs-stt install --accelerate 192.0.2.0/24
        """)

    with ThreadPoolExecutor() as pool:
        list(pool.map(set_up, machines, machines[::-1]))
    wait_for_tunnel(host)
    with losing_no_ping(host):
        wait_until(lambda: states(host) == ["accelerated"], "STT to the peer", 600)
        assert host.run("ovs-stt install --accelerate 192.0.2.0/24").startswith("nothing to change")
        # What the package does in an upgrade.
        program = "/usr/lib/ovs-stt/lib/python3/dist-packages/ovs_stt/__init__.py"
        assert "restart ovs-stt.service" in host.run(f"touch {program}; ovs-stt install --upgrade")
        wait_until(lambda: states(host) == ["accelerated"], "STT after the upgrade", 600)
        assert "remove other_config:stt-accelerate" in peer.run("ovs-stt install --accelerate off")
        wait_until(lambda: states(host) == ["fallback"], "Geneve to the peer", 600)

    host.run(f"{APT} remove ovs-stt")
    assert "stt" not in host.run("ovs-vsctl get open_vswitch . other_config")
    assert host.run(TRACES) == ""
    wait_for_tunnel(host)
