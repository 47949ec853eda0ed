"""A failure at any step leaves the host as it was. test_real_systemd.py shows the same in a guest."""

import itertools

import pytest

from ovs_stt.errors import SttError
from ovs_stt.install import plan
from ovs_stt.install.change import HostChange, Wishes
from ovs_stt.install.files import read_tree
from tests.install.trees import DROP_IN, UNIT, settings, snapshot

pytestmark = pytest.mark.unit


class ModelHost:
    """As in systemd, a service takes the settings that were last read, at the moment it starts."""

    def __init__(self, root):
        self.root = root
        self.loaded = (None, False)
        self.daemon = None
        self.switch = "db.sock"
        self.link = False
        self.ports = True
        self.accelerated = ""
        self.switch_restarts = 0
        self.steps_until_failure = -1

    def state(self):
        return (
            snapshot(self.root),
            self.loaded,
            self.daemon,
            self.switch,
            self.link,
            self.ports,
            self.accelerated,
        )

    def _may_fail(self):
        self.steps_until_failure -= 1
        if self.steps_until_failure == -1:
            raise SttError("injected")

    def is_active(self, unit):
        return (self.daemon if unit == plan.DAEMON else self.switch) is not None

    def accelerated_networks(self):
        return self.accelerated

    def set_accelerated_networks(self, value):
        self._may_fail()
        self.accelerated = value

    def daemon_is_current(self):
        return self.daemon is not None

    def switch_uses_link(self):
        return self.switch == "link"

    def reread_units(self):
        self._may_fail()
        command = settings(self.root, UNIT, "ExecStart") if (self.root / UNIT).exists() else None
        self.loaded = (command, (self.root / DROP_IN).exists())

    def restart_daemon(self):
        self.daemon, self.link = None, True
        self._may_fail()
        self.daemon = self.loaded[0]

    def stop_daemon(self):
        self._may_fail()
        self.daemon = None

    def restart_switch(self):
        self.switch = None
        self._may_fail()
        self.switch = "link" if self.loaded[1] else "db.sock"
        self.switch_restarts += 1

    def wait_for_switch(self):
        self._may_fail()
        assert self.daemon and self.switch == "link"

    def remove_link(self):
        self.link = False

    def remove_ports(self):
        self.ports = False


def change(host, options, **wishes):
    new = dict.fromkeys(plan.PATHS) if options is None else plan.installation(host.root, options)
    HostChange(host.root, read_tree(host.root, plan.PATHS), new, host, Wishes(**wishes)).apply()


@pytest.mark.parametrize(
    ("before", "after", "steps"),
    [(None, [], 5), ([], ["--metrics=9471"], 4), ([], None, 4)],
    ids=["install", "change", "uninstall"],
)
def test_a_failure_at_each_step_is_undone(root, before, after, steps):
    host = ModelHost(root)
    change(host, before, accelerate="192.0.2.0/24")
    state = host.state()
    for step in itertools.count():
        host.steps_until_failure = step
        try:
            change(host, after, accelerate="203.0.113.0/24")
        except SttError as error:
            assert str(error) == "injected\nEverything was put back as it was."
            assert host.state() == state
        else:
            break
    assert step == steps
    assert host.switch == ("db.sock" if after is None else "link")
    assert host.ports == (after is not None)
    assert host.accelerated == ("" if after is None else "203.0.113.0/24")


def test_the_accelerator_stays_on_until_it_is_turned_off(root):
    host = ModelHost(root)
    change(host, [], accelerate="192.0.2.0/24")
    change(host, ["--metrics=9471"])
    assert host.accelerated == "192.0.2.0/24"
    change(host, ["--metrics=9471"], accelerate="")
    assert host.accelerated == ""


def test_an_upgrade_starts_no_stopped_daemon(root):
    host = ModelHost(root)
    change(host, [])
    host.stop_daemon()
    change(host, [], upgrade=True)
    assert (host.daemon, host.switch_restarts) == (None, 1)


def test_only_the_first_install_restarts_the_switch(root):
    host = ModelHost(root)
    for options in ([], [], ["--metrics=9471"]):
        change(host, options)
    assert host.switch_restarts == 1
    assert host.daemon[0].endswith("--metrics=9471")


def test_uninstall_leaves_the_ports_of_a_daemon_started_by_hand(root):
    host = ModelHost(root)
    change(host, None)
    assert host.ports


def test_with_no_relay_nothing_of_the_switch_is_touched(root):
    host = ModelHost(root)
    host.accelerated = "192.0.2.0/24"
    before = snapshot(root)
    change(host, ["--accelerate=203.0.113.0/24", "--no-relay"])
    assert host.daemon[0].endswith("run --accelerate=203.0.113.0/24 --no-relay")
    assert not (root / DROP_IN).exists()
    change(host, None)
    assert (host.switch, host.switch_restarts, host.accelerated) == ("db.sock", 0, "192.0.2.0/24")
    assert snapshot(root) == before


def test_no_relay_is_refused_while_the_switch_uses_the_relay(root):
    host = ModelHost(root)
    change(host, [])
    state = host.state()
    with pytest.raises(SttError, match="ovs-stt uninstall"):
        change(host, ["--no-relay"])
    assert host.state() == state
