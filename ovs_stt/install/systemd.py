"""The running host: its systemd, its switch and its daemon."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path
from typing import Final

import ovs_stt
from ovs_stt.daemon.client import fetch_report
from ovs_stt.daemon.setting import SETTING
from ovs_stt.errors import SttError
from ovs_stt.install import plan

# As long as Open vSwitch's own units allow for a start.
_COMMAND_SECONDS: Final = 300
# The switch waits up to 8 seconds between attempts to connect.
_CONNECT_SECONDS: Final = 60
_SELINUX_MODULE: Final = Path(__file__).with_name("ovs-stt.cil")
# What `systemctl reload openvswitch-switch` (on Fedora, `openvswitch`) runs: it saves the flows, restarts
# the database and the switch, and puts the flows back. Reloading the switch's unit alone would leave it
# stopped wherever that unit has no PIDFile, as on Debian 12.
_RELOAD_OVS: Final = "/usr/share/openvswitch/scripts/ovs-systemd-reload"


def _output(*command: str) -> str:
    environment = {**os.environ, "OVS_RUNDIR": str(plan.RUNDIR)}
    try:
        result = subprocess.run(
            command,
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_COMMAND_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise SttError(f"`{' '.join(command)}` did not end within {_COMMAND_SECONDS} seconds") from None
    if result.returncode != 0:
        raise SttError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout.strip()


def _vsctl(*words: str) -> str:
    return _output("ovs-vsctl", "--no-wait", f"--timeout={_CONNECT_SECONDS}", *words)


def _restart(unit: str, name: str) -> None:
    since = f"--since=@{int(time.time())}"
    try:
        _output("systemctl", "restart", unit)
    except SttError:
        log = _output("journalctl", f"--unit={unit}", since, "--lines=12", "--output=cat")
        raise SttError(f"{name} did not start. Its log:\n{log}") from None


def _stop(unit: str) -> None:
    if _output("systemctl", "show", "--value", "--property=LoadState", unit) != "not-found":
        _output("systemctl", "stop", unit)
        # Otherwise a unit that failed stays listed after its file has gone.
        subprocess.run(["systemctl", "reset-failed", unit], capture_output=True)


def is_running() -> bool:
    return Path("/run/systemd/system").is_dir()


class Systemd:
    def reread_units(self) -> None:
        _output("systemctl", "daemon-reload")

    def is_active(self, unit: str) -> bool:
        query = ["systemctl", "is-active", unit]
        return is_running() and subprocess.run(query, capture_output=True).returncode == 0

    def daemon_is_current(self) -> bool:
        """Whether the daemon runs, and started after this program was last installed or upgraded."""
        try:
            ready_since = plan.READY_MARK.lstat().st_mtime
        except FileNotFoundError:
            return False
        return ready_since >= Path(ovs_stt.__file__).stat().st_ctime

    def restart_controller(self) -> None:
        _restart(plan.CONTROLLER, "the controller")

    def stop_controller(self) -> None:
        _stop(plan.CONTROLLER)

    def restart_daemon(self) -> None:
        _restart(plan.DAEMON, "the daemon")

    def stop_daemon(self) -> None:
        _stop(plan.DAEMON)
        # A switch without its database answers no OpenFlow request, so its flows could not be saved.
        if plan.SWITCH_SOCKET.is_symlink():
            plan.SWITCH_SOCKET.unlink()
            plan.SWITCH_SOCKET.symlink_to("db.sock")

    def switch_uses_link(self) -> bool:
        try:
            pid = int((plan.RUNDIR / "ovs-vswitchd.pid").read_text())
            return bytes(plan.SWITCH_SOCKET) in Path(f"/proc/{pid}/cmdline").read_bytes()
        except (OSError, ValueError):
            return False

    def restart_switch(self) -> None:
        _output(_RELOAD_OVS)
        # The script reports success whatever happens.
        if not self.is_active(plan.SWITCH):
            raise SttError(f"ovs-vswitchd did not start again; see `journalctl -u {plan.SWITCH}`")

    def wait_for_switch(self) -> None:
        deadline = time.monotonic() + _CONNECT_SECONDS
        while not fetch_report(plan.RUNDIR)["ovs"]["switch_connected"]:
            if time.monotonic() > deadline:
                raise SttError(
                    "ovs-vswitchd did not connect to the relay; see /var/log/openvswitch/ovs-vswitchd.log, "
                    f"and the audit log. Under SELinux, first run `semodule -i {_SELINUX_MODULE}`"
                )
            time.sleep(0.2)

    def accelerated_networks(self) -> str:
        """The setting's value; empty if it is not set or the database is down."""
        if not self.is_active(plan.DATABASE):
            return ""
        return _vsctl("--if-exists", "get", "open_vswitch", ".", f"other_config:{SETTING}").strip('"')

    def set_accelerated_networks(self, value: str) -> None:
        if value:
            _vsctl("set", "open_vswitch", ".", f'other_config:{SETTING}="{value}"')
        else:
            _vsctl("remove", "open_vswitch", ".", "other_config", SETTING)

    def remove_link(self) -> None:
        plan.SWITCH_SOCKET.unlink(missing_ok=True)
        plan.READY_MARK.unlink(missing_ok=True)

    def remove_ports(self) -> None:
        _output(*plan.program(), "cleanup")
