"""The files that make up an installation, and what they hold."""

from __future__ import annotations

import json
import re
import sys
import sysconfig
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.install import units
from ovs_stt.install.files import STAMP, File, Symlink, Tree

DAEMON: Final = "ovs-stt.service"
SWITCH: Final = "ovs-vswitchd.service"
DATABASE: Final = "ovsdb-server.service"
CONTROLLER: Final = "ovs-stt-controller.service"
NO_RELAY: Final = "--no-relay"

RUNDIR: Final = Path("/run/openvswitch")
# Both are kept by switch-socket.sh. With no relay, the unit itself keeps the second.
SWITCH_SOCKET: Final = RUNDIR / "stt-switch.sock"
READY_MARK: Final = RUNDIR / "stt-switch.ready"

_SYSTEM: Final = Path("/etc/systemd/system")
SCRIPT: Final = Path("/usr/local/libexec/ovs-stt/switch-socket")
UNIT: Final = _SYSTEM / DAEMON
ENABLED: Final = _SYSTEM / "multi-user.target.wants" / DAEMON
# The name sorts after override.conf, which `systemctl edit` writes.
SWITCH_DROP_IN: Final = _SYSTEM / f"{SWITCH}.d" / "stt-relay.conf"
DATABASE_DROP_IN: Final = _SYSTEM / f"{DATABASE}.d" / "stt-relay.conf"

# In an order in which no file refers to a later one, in case the power fails between two.
PATHS: Final = (SCRIPT, UNIT, ENABLED, DATABASE_DROP_IN, SWITCH_DROP_IN)

CONTROLLER_UNIT: Final = _SYSTEM / CONTROLLER
CONTROLLER_ENABLED: Final = ENABLED.with_name(CONTROLLER)
CONTROLLER_PATHS: Final = (CONTROLLER_UNIT, CONTROLLER_ENABLED)

_KEEP_RUNDIR: Final = f"""\
# {STAMP}

[Service]
# The daemon's sockets are in this directory too, and outlive a restart of the database.
RuntimeDirectoryPreserve=yes
"""


def program() -> list[str]:
    """The command that starts this very installation of ovs-stt."""
    script = Path(sysconfig.get_path("scripts"), "ovs-stt")
    return [str(script)] if script.exists() else [sys.executable, "-m", "ovs_stt"]


def installed_options(root: Path) -> list[str]:
    unit = root / UNIT.relative_to("/")
    if not unit.is_file():
        return []
    try:
        (text,) = units.assignments(unit, "X-OvsSttOptions")
        return [str(word) for word in json.loads(text)]
    except (ValueError, TypeError):
        raise SttError(
            f"the record of options in {unit} is damaged; give them all again, with --reset"
        ) from None


def installation(root: Path, options: Sequence[str]) -> Tree:
    has_relay = NO_RELAY not in options
    unit = _fill(
        "ovs-stt.service.in" if has_relay else "ovs-stt-accelerator.service.in",
        OPTIONS=json.dumps(list(options)),
        COMMAND=units.command_line([*program(), "run", *options]),
        SCRIPT=str(SCRIPT),
        RUNDIR=str(RUNDIR),
        READY=str(READY_MARK),
        SANDBOX=_fill("sandbox.conf"),
    )
    tree: Tree = dict.fromkeys(PATHS)
    tree[UNIT] = File(unit)
    tree[ENABLED] = Symlink(str(UNIT))
    if not has_relay:
        return tree
    tree[SCRIPT] = File(_fill("switch-socket.sh"), mode=0o755)
    if switch_unit := units.find_unit(root, SWITCH):
        tree[DATABASE_DROP_IN] = File(_KEEP_RUNDIR)
        tree[SWITCH_DROP_IN] = File(_switch_drop_in(switch_unit, units.find_drop_ins(root, SWITCH)))
    return tree


def controller_installation(file: Path) -> Tree:
    command = [*program(), "controller"]
    unit = _fill(
        "ovs-stt-controller.service.in",
        FILE=json.dumps(str(file)),
        CHECK=units.command_line([*command, "--check", str(file)]),
        COMMAND=units.command_line([*command, str(file)]),
    )
    return {CONTROLLER_UNIT: File(unit), CONTROLLER_ENABLED: Symlink(str(CONTROLLER_UNIT))}


def installed_controller_file(root: Path) -> Path:
    unit = root / CONTROLLER_UNIT.relative_to("/")
    try:
        (text,) = units.assignments(unit, "X-OvsSttFile")
        return Path(json.loads(text))
    except (ValueError, TypeError):
        raise SttError(
            f"the record of the file's path in {unit} is damaged; run: ovs-stt install --controller FILE"
        ) from None


def _fill(template: str, **fields: str) -> str:
    fields["STAMP"] = STAMP
    text = resources.files(__package__).joinpath(template).read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: fields[match[1]], text)


def _switch_drop_in(unit: Path, drop_ins: Sequence[Path]) -> str:
    """Repeats the host's own commands, whichever distribution or operator wrote them, with one more option.

    The options files in /etc/default and /etc/sysconfig will not do: ovsdb-server's unit reads them
    too, and there --db-sock would move the database's own socket.
    """
    for path in drop_ins:
        if path.name > SWITCH_DROP_IN.name and list(units.assignments(path, "ExecStart")):
            raise SttError(
                f"{path} replaces the switch's start command and would undo {SWITCH_DROP_IN.name}; "
                "give it a name that sorts earlier"
            )
    sources = [unit, *(path for path in drop_ins if path.name < SWITCH_DROP_IN.name)]
    starts = units.effective_values(sources, "ExecStart")
    reloads = units.effective_values(sources, "ExecReload")
    if not any(map(_starts_switch_alone, starts)):
        raise SttError(
            f"{unit} is masked, or does not start the switch with `ovs-ctl --no-ovsdb-server` as the units "
            "of Debian, Ubuntu and Fedora do; restore the packaged unit, or run `ovs-stt run` yourself and "
            f"start the switch as `ovs-vswitchd unix:{RUNDIR}/stt.sock`"
        )
    choose = f"{SCRIPT} switch-starting"
    lines = [
        f"# {STAMP}",
        "# Run it again after the commands in the switch's own unit have changed.",
        "",
        "[Unit]",
        "# Not Requires=: the switch must start, and stay, without the daemon.",
        f"Wants={DAEMON}",
        f"After={DAEMON}",
        "",
        "[Service]",
        "# Without it, systemd takes the end of the old process in a reload for the end of the service.",
        f"PIDFile={RUNDIR}/ovs-vswitchd.pid",
        f"# {SWITCH_SOCKET.name} links to the relay, stt.sock, or to db.sock if the daemon cannot start.",
        f"ExecStartPre={choose}",
        "ExecStart=",
        *(f"ExecStart={_through_link(command)}" for command in starts),
    ]
    if reloads:
        lines += ["ExecReload=", *(f"ExecReload={_through_link(command)}" for command in [choose, *reloads])]
    return "\n".join(lines) + "\n"


def _starts_switch_alone(command: str) -> bool:
    words = command.split()
    return words[0].endswith("/ovs-ctl") and "--no-ovsdb-server" in words


def _through_link(command: str) -> str:
    return f"{command} --db-sock={SWITCH_SOCKET}" if _starts_switch_alone(command) else command
