"""`install` and `uninstall` under the systemd of a lab host. Each test leaves the host installed."""

import contextlib
import json

import pytest

from tests.support import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.timeout(3600)]

INSTALL = "ovs-stt install --allow 192.0.2.0/24"
PROGRAM = "/opt/ovs-stt/bin/ovs-stt"
FILES = "find /etc/systemd/system /usr/local/libexec -type f -exec md5sum {} + -o -type l -print | sort"


class Guest:
    def __init__(self, rig):
        self._rig = rig

    def run(self, script):
        return self._rig.on("host1", script).stdout.strip()

    def attempt(self, script):
        return self._rig.on("host1", script, check=False)

    def switch_pid(self):
        return self.run("cat /run/openvswitch/ovs-vswitchd.pid")

    def switch_socket(self):
        argument = self.run(f"tr '\\0' '\\n' </proc/{self.switch_pid()}/cmdline | grep ^unix:")
        return self.run(f"readlink -m {argument.removeprefix('unix:')}").rpartition("/")[2]

    def assert_switch_takes_changes(self):
        self.run("ovs-vsctl --timeout=120 add-br spare; ip link show spare; ovs-vsctl del-br spare")

    def assert_tunnels_work(self):
        def connected():
            shown = self.attempt("ovs-stt show --json")
            return shown.returncode == 0 and json.loads(shown.stdout)["ovs"]["switch_connected"]

        wait_until(connected, "the switch on the relay", 300)
        self.run("for tenant in red blue; do bash /usr/src/ovs-stt/vagrant/probe reach $tenant 2; done")

    def reboot(self):
        boot = "cat /proc/sys/kernel/random/boot_id"
        before = self.run(boot)
        self.attempt("systemctl reboot")
        wait_until(lambda: self.attempt(boot).stdout.strip() not in ("", before), "the next boot", 900)
        self.attempt("systemctl is-system-running --wait")
        assert "ordering cycle" not in self.run("journalctl --boot _PID=1")

    @contextlib.contextmanager
    def broken_daemon(self):
        self.run(f"chmod -x {PROGRAM}")
        try:
            yield
        finally:
            self.run(f"chmod +x {PROGRAM}")


@pytest.fixture
def guest(rig):
    guest = Guest(rig)
    guest.assert_tunnels_work()
    return guest


def test_a_second_install_restarts_nothing(guest):
    assert guest.run(INSTALL).startswith("nothing to change")


@pytest.mark.parametrize(
    "command",
    [
        "reload ovs-vswitchd",
        "reload openvswitch-switch",
        "restart ovs-vswitchd",
        "restart ovsdb-server",
        "restart openvswitch-switch",
    ],
)
def test_the_switch_comes_back_on_the_relay(guest, command):
    daemon = "systemctl show --property=MainPID ovs-stt"
    before = guest.switch_pid(), guest.run(daemon)
    guest.run(f"systemctl {command}; systemctl start ovs-vswitchd")
    guest.assert_tunnels_work()
    assert guest.switch_pid() != before[0]
    assert guest.run(daemon) == before[1]


@pytest.mark.parametrize(("signal", "reason"), [("KILL", "signal"), ("STOP", "watchdog")])
def test_no_ping_is_lost_while_systemd_replaces_a_dead_or_hung_daemon(guest, signal, reason):
    output = guest.run(f"""
        since=@$(date +%s)
        run() {{ systemctl show --value --property=InvocationID ovs-stt; }}
        first=$(run)
        ip netns exec blue ping -i 0.2 198.51.100.2 >/run/ping.out &
        systemctl kill --kill-whom=main --signal={signal} ovs-stt
        until [ "$(run)" != "$first" ] && systemctl -q is-active ovs-stt; do sleep 2; done
        ovs-vsctl --timeout=120 set open_vswitch . external_ids:probe="'$since'"
        sleep 2
        kill $!
        journalctl --unit=ovs-stt --since=$since --output=cat
    """)
    assert f"Failed with result '{reason}'" in output
    answered = [int(word) for word in guest.run(r"grep -oP 'from .* icmp_seq=\K\d+' /run/ping.out").split()]
    assert len(answered) > 15
    assert sorted(answered) == list(range(1, len(answered) + 1))


def test_the_switch_goes_on_while_the_daemon_is_stopped_and_falls_back_if_it_cannot_start(guest):
    switch = guest.switch_pid()
    guest.run("systemctl stop ovs-stt")
    guest.run("ovs-ofctl --timeout=60 -O OpenFlow13 dump-flows br0")
    guest.run("bash /usr/src/ovs-stt/vagrant/probe reach blue 2")
    with guest.broken_daemon():
        assert guest.attempt("systemctl start ovs-stt").returncode != 0
        guest.assert_switch_takes_changes()
    guest.assert_tunnels_work()
    assert guest.switch_pid() == switch


def test_an_option_that_keeps_the_daemon_from_starting_is_taken_back(guest):
    before = guest.run(FILES), guest.switch_pid()
    result = guest.attempt("ovs-stt install --metrics 22")
    assert result.returncode == 1
    assert "the daemon did not start" in result.stderr
    assert "put back as it was" in result.stderr
    assert (guest.run(FILES), guest.switch_pid()) == before
    guest.assert_tunnels_work()


def test_the_tunnels_return_after_a_reboot(guest):
    guest.reboot()
    guest.assert_tunnels_work()
    assert guest.run("systemctl show --value --property=NRestarts ovs-stt") == "0"


def test_a_host_that_boots_with_a_broken_daemon_keeps_its_bridges_and_recovers(guest):
    with guest.broken_daemon():
        guest.reboot()
        assert guest.switch_socket() == "db.sock"
        guest.run("ip link show br0; ovs-dpctl show | grep red0")
        guest.assert_switch_takes_changes()
        assert guest.run("ovs-vsctl get interface stt0 ofport") == "-1"
        switch = guest.switch_pid()
    guest.assert_tunnels_work()
    assert guest.switch_pid() == switch


def test_uninstall_and_install_keep_the_flows_and_leave_nothing(guest):
    traces = (
        "find /etc/systemd/system /usr/local/libexec /run/openvswitch -name '*stt*';"
        "ip -br link | grep stt;"
        "systemctl list-units --all --no-legend 'ovs-stt*'; tc filter show dev eth1 ingress"
    )
    flows = "ovs-ofctl --no-stats dump-flows other"
    guest.run("ovs-vsctl add-br other; ovs-ofctl add-flow other priority=7,udp,actions=drop")

    guest.run("ovs-stt uninstall")
    assert guest.attempt(f"set +e; {traces}").stdout == ""
    assert guest.switch_socket() == "db.sock"
    assert "priority=7,udp" in guest.run(flows)
    guest.assert_switch_takes_changes()
    assert guest.run("ovs-stt uninstall") == "nothing to change"

    switch = guest.switch_pid()
    assert "put back as it was" in guest.attempt("ovs-stt install --metrics 22").stderr
    assert guest.attempt(f"set +e; {traces}").stdout == ""
    assert guest.switch_pid() == switch

    guest.run(INSTALL)
    assert guest.switch_socket() == "stt.sock"
    assert "priority=7,udp" in guest.run(flows)
    guest.run("ovs-vsctl del-br other")
    guest.assert_tunnels_work()
