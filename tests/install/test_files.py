"""`install` and `uninstall` below another root: the files, and every refusal."""

import fcntl
import os
import shlex
import subprocess

import pytest

from ovs_stt.cli.main import build_parser, main
from ovs_stt.install import systemd
from tests.install.trees import DROP_IN, SCRIPT, UNIT, put, settings, snapshot

pytestmark = pytest.mark.unit

SWITCH_UNIT = "usr/lib/systemd/system/ovs-vswitchd.service"
CTL = "/usr/share/openvswitch/scripts/ovs-ctl"
THROUGH_LINK = "--db-sock=/run/openvswitch/stt-switch.sock"


def install(root, *words):
    return main(["install", "--root", str(root), *words])


def uninstall(root, *words):
    return main(["uninstall", "--root", str(root), *words])


def daemon_options(root):
    (command,) = settings(root, UNIT, "ExecStart")
    words = shlex.split(command)
    return words[words.index("run") + 1 :]


def test_debians_switch_starts_and_reloads_through_the_link(root):
    assert install(root) == 0
    common = f"{CTL} --no-ovsdb-server --no-monitor --system-id=random --no-record-hostname"
    assert settings(root, DROP_IN, "ExecStart") == ["", f"{common} start $OVS_CTL_OPTS {THROUGH_LINK}"]
    assert settings(root, DROP_IN, "ExecReload")[-1] == f"{common} restart $OVS_CTL_OPTS {THROUGH_LINK}"
    assert [name for name, text in snapshot(root).items() if "--db-sock" in str(text)] == [DROP_IN]


def test_a_unit_in_fedoras_style_keeps_its_user_and_its_other_commands(root):
    put(
        root,
        SWITCH_UNIT,
        "[Service]\nExecStartPre=-/bin/true\n"
        f"ExecStart={CTL} \\\n  --no-ovsdb-server \\\n# a remark\n  ${{OVS_USER_OPT}} \\\n  start $OPTIONS\n"
        f"ExecReload = {CTL} --no-ovsdb-server ${{OVS_USER_OPT}} restart $OPTIONS\nExecReload=/bin/sync\n",
    )
    assert install(root) == 0
    common = f"{CTL} --no-ovsdb-server ${{OVS_USER_OPT}}"
    assert settings(root, DROP_IN, "ExecStart") == ["", f"{common} start $OPTIONS {THROUGH_LINK}"]
    assert settings(root, DROP_IN, "ExecReload")[2:] == [
        f"{common} restart $OPTIONS {THROUGH_LINK}",
        "/bin/sync",
    ]
    assert "" not in settings(root, DROP_IN, "ExecStartPre")


def test_an_operators_override_is_carried_over_and_survives_uninstall(root):
    command = f"{CTL} --no-ovsdb-server --no-mlockall start"
    override = "etc/systemd/system/ovs-vswitchd.service.d/override.conf"
    put(root, override, f"[Service]\nExecStart=\nExecStart={command}\n")
    before = snapshot(root)
    assert install(root) == 0
    assert settings(root, DROP_IN, "ExecStart") == ["", f"{command} {THROUGH_LINK}"]
    assert uninstall(root) == 0
    assert snapshot(root) == before


@pytest.mark.test_packages
def test_systemd_accepts_the_units_and_rates_the_daemon_as_confined(root):
    assert install(root, "--metrics", "[::1]:9471", "--underlay", 'a"$b') == 0
    for name in (UNIT, DROP_IN):
        (root / name).write_text((root / name).read_text().replace(f"/{SCRIPT}", str(root / SCRIPT)))
    environment = {**os.environ, "SYSTEMD_UNIT_PATH": f"{root}/etc/systemd/system:"}

    def analyze(*words):
        return subprocess.run(["systemd-analyze", *words], env=environment, capture_output=True, text=True)

    verified = analyze("verify", "ovs-stt.service", "ovs-vswitchd.service", "ovsdb-server.service")
    assert (verified.returncode, verified.stderr) == (0, "")
    rated = analyze("security", "--offline=yes", "--threshold=50", str(root / UNIT))
    assert rated.returncode == 0, rated.stdout
    assert settings(root, UNIT, "ExecStart")[0].endswith(r'"--metrics=[::1]:9471" "--underlay=a\x22$$b"')


def test_a_second_install_changes_nothing(root, capsys):
    assert install(root, "--allow", "192.0.2.0/24", "--metrics", "9471") == 0
    before = snapshot(root)
    capsys.readouterr()
    assert install(root, "--metrics=9471", "--allow=192.0.2.0/24") == 0
    assert snapshot(root) == before
    assert capsys.readouterr().out.startswith("nothing to change\n")


def test_options_stay_until_they_are_named_or_reset(root):
    install(root, "--allow", "192.0.2.0/24", "--allow", "2001:db8::/32")
    install(root, "--metrics", "9471")
    assert daemon_options(root) == ["--allow=192.0.2.0/24", "--allow=2001:db8::/32", "--metrics=9471"]
    install(root, "--allow", "203.0.113.1")
    parsed = build_parser(["run"]).parse_args(["run", *daemon_options(root)])
    assert [str(network) for network in parsed.allow] == ["203.0.113.1/32"]
    assert parsed.metrics[1] == 9471
    install(root, "--reset")
    assert daemon_options(root) == []


def test_a_dry_run_shows_the_difference_and_changes_nothing(root, capsys):
    before = snapshot(root)
    assert install(root, "--dry-run") == 0
    assert snapshot(root) == before
    assert THROUGH_LINK in capsys.readouterr().out

    install(root, "--allow", "192.0.2.1")
    before = snapshot(root)
    capsys.readouterr()
    assert install(root, "--dry-run", "--allow", "192.0.2.2") == 0
    shown = [line.strip() for line in capsys.readouterr().out.splitlines() if "ExecStart=" in line]
    assert [(line[0], line[-9:]) for line in shown] == [("-", "192.0.2.1"), ("+", "192.0.2.2")]
    assert uninstall(root, "--dry-run") == 0
    assert f"remove /{UNIT}" in capsys.readouterr().out
    assert snapshot(root) == before


def test_uninstall_leaves_no_file_and_can_be_repeated(root):
    before = snapshot(root)
    install(root)
    assert len(snapshot(root)) == len(before) + 5
    assert (uninstall(root), uninstall(root)) == (0, 0)
    assert snapshot(root) == before
    assert not list(root.rglob("*.d")) + list(root.rglob("ovs-stt"))


def test_without_open_vswitch_the_daemon_is_installed_alone(root, capsys):
    (root / SWITCH_UNIT).unlink()
    assert install(root) == 0
    assert (root / UNIT).exists()
    assert not (root / DROP_IN).exists()
    assert "run `ovs-stt install` again" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "words", "message"),
    [
        (UNIT, "[Service]\nExecStart=/bin/true\n", ["--reset"], "was not written by"),
        (UNIT, "# Written by `ovs-stt install`, format 2.\n", [], "newer ovs-stt"),
        (UNIT, "# Written by `ovs-stt install`, format 1.\nX-OvsSttOptions=[\n", [], "--reset"),
        (UNIT, '# Written by `ovs-stt install`, format 1.\nX-OvsSttOptions=["--gone"]\n', [], "--reset"),
        (SWITCH_UNIT, "[Service]\nExecStart=/usr/sbin/ovs-vswitchd\n", [], "restore the packaged unit"),
        (SWITCH_UNIT, f"[Service]\nExecStart={CTL} start\n", [], "--no-ovsdb-server"),
        (DROP_IN.replace("stt-relay", "zz"), "[Service]\nExecStart=\n", [], "sorts earlier"),
        ("unrelated", "", ["--allow", "192.0.2.1/24"], "host bits"),
        ("unrelated", "", ["--metrics", "0"], "--metrics"),
        ("unrelated", "", ["--accelerate", "192.0.2.1/24"], "--accelerate: '192.0.2.1/24' has host bits"),
        ("unrelated", "", ["--accelerate", "192.0.2.0/24"], "--root changes only files"),
        # The last file cannot be written, after four that could.
        ("etc/systemd/system/ovs-vswitchd.service.d", "", [], "put back as it was"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(root, capsys, name, text, words, message):
    put(root, name, text)
    before = snapshot(root)
    assert install(root, *words) == 1
    assert message in capsys.readouterr().err
    assert snapshot(root) == before


@pytest.mark.parametrize("unit", ["ovs-stt", "ovs-vswitchd"])
def test_a_masked_unit_is_refused(root, capsys, unit):
    (root / f"etc/systemd/system/{unit}.service").symlink_to("/dev/null")
    assert install(root) == 1
    assert "masked" in capsys.readouterr().err


def test_two_installs_do_not_run_at_once(root, capsys):
    descriptor = os.open(root / "etc/systemd/system", os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert install(root) == 1
    os.close(descriptor)
    assert "wait for it" in capsys.readouterr().err


def test_a_root_that_does_not_exist_is_refused(tmp_path, capsys):
    assert install(tmp_path / "typo") == 1
    assert "not a directory" in capsys.readouterr().err


@pytest.mark.parametrize(("user", "message"), [(1000, "as root"), (0, "systemd is not running")])
def test_a_real_install_needs_root_and_systemd(monkeypatch, capsys, user, message):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    monkeypatch.setattr(systemd, "is_running", lambda: False)
    # Should the guard break, this test must still not change the machine that it runs on.
    monkeypatch.setattr("ovs_stt.install.command.read_tree", lambda *_: pytest.fail("went ahead"))
    assert main(["install"]) == 1
    assert message in capsys.readouterr().err


def test_with_no_relay_the_networks_are_an_option_of_the_unit(root):
    def options():
        return settings(root, UNIT, "ExecStart")[0].partition(" run ")[2]

    assert install(root, "--accelerate", "192.0.2.0/24, 2001:db8::/64", "--no-relay") == 0
    assert options() == "--accelerate=192.0.2.0/24,2001:db8::/64 --no-relay"
    assert "SYS_ADMIN" not in (root / UNIT).read_text()
    assert install(root, "--accelerate", "203.0.113.0/24") == 0
    assert options() == "--accelerate=203.0.113.0/24 --no-relay"
    assert install(root, "--accelerate", "off") == 0
    assert options() == "--no-relay"
