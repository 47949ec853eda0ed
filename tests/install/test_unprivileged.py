"""The installed commands, with an Open vSwitch that does not run as root, as on Fedora."""

import pwd
import shlex
import shutil
from pathlib import Path

from ovs_stt.cli.main import main
from tests.install.trees import DROP_IN, SCRIPT, UNIT, put, settings
from tests.support import report

SCRIPTS = Path("/usr/share/openvswitch/scripts")
OPTIONS = "--no-monitor --no-mlockall --no-record-hostname --system-id=lab --ovs-user=nobody:nogroup"


def test_a_switch_that_starts_after_the_daemon_reaches_the_relay(root, make_lab):
    host = make_lab(hosts=1).hosts[0]
    host.directory.parent.chmod(0o755)
    # ovs-ctl takes its helpers from its own folder. This one leaves the machine's kernel modules alone.
    for name in ("ovs-ctl", "ovs-lib"):
        (host.directory / name).symlink_to(SCRIPTS / name)
    (host.directory / "ovs-kmod-ctl").symlink_to("/bin/true")
    control = f"{host.directory}/ovs-ctl {OPTIONS}"
    unit = f"[Service]\nExecStart={control} --no-ovsdb-server start\n"
    put(root, "usr/lib/systemd/system/ovs-vswitchd.service", unit)
    assert main(["install", "--root", str(root)]) == 0
    # systemd would hand the directory, and all in it, to root.
    assert not settings(root, UNIT, "RuntimeDirectory")

    def execute(name, key):
        for line in filter(None, settings(root, name, key)):
            line = line.removeprefix("+").replace(f"/{SCRIPT}", str(root / SCRIPT))
            host.run(*shlex.split(line.replace("/run/openvswitch", str(host.rundir))), timeout=15)

    host.rundir.rmdir()
    execute(UNIT, "ExecStartPre")
    assert host.rundir.is_dir()
    host.daemon.start()
    execute(UNIT, "ExecStartPost")

    shutil.chown(host.rundir, "nobody", "nogroup")
    host.run(*shlex.split(control), "--no-ovs-vswitchd", "start")
    execute(DROP_IN, "ExecStartPre")
    execute(DROP_IN, "ExecStart")

    switch = Path("/proc", (host.rundir / "ovs-vswitchd.pid").read_text().strip())
    assert switch.stat().st_uid == pwd.getpwnam("nobody").pw_uid
    assert report(host)["ovs"]["switch_connected"]
