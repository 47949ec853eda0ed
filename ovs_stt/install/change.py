"""Takes a host from one set of files to another, services included, or leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ovs_stt.daemon.setting import SETTING
from ovs_stt.errors import SttError
from ovs_stt.install import plan
from ovs_stt.install.files import Tree, describe_changes, write_tree
from ovs_stt.install.systemd import Systemd


@dataclass(frozen=True)
class _Step:
    perform: Callable[[], None]
    # Only for what an operator would want to know beforehand.
    description: str | None = None


@dataclass(frozen=True)
class Wishes:
    """What is wanted of the running host, beyond its files."""

    # An upgrade starts nothing that was stopped, and never restarts the switch.
    upgrade: bool = False
    # The value for other_config:stt-accelerate: empty to remove it, None to leave it.
    accelerate: str | None = None


def _start_verb(running: bool) -> str:
    return "restart" if running else "start"


class FileChange:
    def __init__(self, root: Path, old: Tree, new: Tree) -> None:
        self._root, self._old, self._new = root, old, new

    def describe(self, *, with_text: bool) -> list[str]:
        return list(describe_changes(self._old, self._new, with_text=with_text))

    def apply(self) -> None:
        with self._undoing_on_failure():
            write_tree(self._root, self._new)

    def _undo(self) -> None:
        write_tree(self._root, self._old)

    @contextlib.contextmanager
    def _undoing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (SttError, OSError) as error:
            try:
                self._undo()
            except (SttError, OSError) as second:
                raise SttError(
                    f"{error}\nGoing back failed too: {second}\n"
                    "Once the cause is fixed, run `ovs-stt install` or `ovs-stt uninstall` again."
                ) from None
            raise SttError(f"{error}\nEverything was put back as it was.") from None


class ServiceChange(FileChange):
    """Files, and the steps that make the running services follow them."""

    PATHS: ClassVar[tuple[Path, ...]]

    def __init__(self, root: Path, old: Tree, new: Tree, host: Systemd, wishes: Wishes) -> None:
        super().__init__(root, old, new)
        self._host = host
        self._upgrade, self._accelerate = wishes.upgrade, wishes.accelerate
        self._steps = list(self._plan_steps())

    def describe(self, *, with_text: bool) -> list[str]:
        steps = [step.description for step in self._steps if step.description]
        return [*super().describe(with_text=with_text), *steps]

    def apply(self) -> None:
        with self._undoing_on_failure():
            for step in self._steps:
                step.perform()

    def _plan_steps(self) -> Iterator[_Step]:
        raise NotImplementedError

    def _write_files(self) -> None:
        write_tree(self._root, self._new)
        self._host.reread_units()


class ControllerChange(ServiceChange):
    """A restart of the controller costs no traffic, so every install makes one: the program may be new."""

    PATHS = plan.CONTROLLER_PATHS

    def _plan_steps(self) -> Iterator[_Step]:
        self._ran = self._host.is_active(plan.CONTROLLER)
        if self._new[plan.CONTROLLER_UNIT]:
            yield _Step(self._write_files)
            if self._ran or not self._upgrade:
                yield _Step(self._host.restart_controller, f"{_start_verb(self._ran)} {plan.CONTROLLER}")
        elif self._old != self._new:
            yield _Step(self._host.stop_controller, f"stop {plan.CONTROLLER}")
            yield _Step(self._write_files)

    def _undo(self) -> None:
        self._host.stop_controller()
        super()._undo()
        self._host.reread_units()
        if self._ran:
            self._host.restart_controller()


class HostChange(ServiceChange):
    """Goes by what runs, not only by what the files say, so it also finishes an interrupted change."""

    PATHS = plan.PATHS

    def _plan_steps(self) -> Iterator[_Step]:
        self._daemon_ran = self._host.is_active(plan.DAEMON)
        self._switch_ran = self._host.is_active(plan.SWITCH)
        self._switch_used_link = self._host.switch_uses_link()
        self._daemon_touched = False
        self._setting_to_restore = ""
        return self._steps_to_install() if self._new[plan.UNIT] else self._steps_to_uninstall()

    def apply(self) -> None:
        super().apply()
        # Last, because it cannot be undone.
        if self._steps and not self._new[plan.UNIT]:
            try:
                self._host.remove_ports()
            except SttError as error:
                raise SttError(
                    f"the service is uninstalled, but its devices remain: {error}\n"
                    "Run `ovs-stt cleanup` to remove them."
                ) from None

    def _steps_to_install(self) -> Iterator[_Step]:
        has_relay = bool(self._new[plan.SCRIPT])
        if not has_relay and (self._old[plan.SCRIPT] or self._switch_used_link):
            raise SttError(
                f"this host is installed with the relay, and {plan.NO_RELAY} would end its STT ports: "
                "run `ovs-stt uninstall` first, or leave the option out"
            )
        yield _Step(self._write_files)
        if self._upgrade and not self._daemon_ran:
            return
        if self._old[plan.UNIT] != self._new[plan.UNIT] or not self._host.daemon_is_current():
            yield _Step(self._restart_daemon, f"{_start_verb(self._daemon_ran)} {plan.DAEMON}")
        if has_relay and self._switch_ran and (self._switch_used_link or not self._upgrade):
            if not self._switch_used_link:
                yield _Step(self._host.restart_switch, "restart Open vSwitch on the relay, keeping its flows")
            yield _Step(self._host.wait_for_switch)
        if has_relay and self._accelerate is not None:
            yield from self._steps_to_accelerate(self._accelerate)

    def _steps_to_accelerate(self, value: str) -> Iterator[_Step]:
        if not self._host.is_active(plan.DATABASE):
            raise SttError(
                "--accelerate is a setting in Open vSwitch's database, which is not running; "
                f"run `systemctl start openvswitch-switch`, or add {plan.NO_RELAY} to do without the switch"
            )
        if value != self._host.accelerated_networks():
            action = f"set other_config:{SETTING}={value}" if value else f"remove other_config:{SETTING}"
            # The last step of an install, so it never has to be undone.
            yield _Step(lambda: self._host.set_accelerated_networks(value), action)

    def _steps_to_uninstall(self) -> Iterator[_Step]:
        # A daemon that was started by hand, and its ports, are not ours to remove.
        if self._old == self._new and not self._daemon_ran and not self._switch_used_link:
            return
        if self._old[plan.SCRIPT] and self._host.accelerated_networks():
            yield _Step(self._stop_accelerating, f"remove other_config:{SETTING}")
        yield _Step(self._stop_daemon, f"stop {plan.DAEMON}")
        yield _Step(self._write_files)
        if self._switch_used_link:
            yield _Step(self._host.restart_switch, "restart Open vSwitch on db.sock, keeping its flows")
        yield _Step(self._host.remove_link, "remove every STT device; rows of type stt stay in the database")

    def _stop_accelerating(self) -> None:
        self._setting_to_restore = self._host.accelerated_networks()
        self._host.set_accelerated_networks("")

    def _restart_daemon(self) -> None:
        self._daemon_touched = True
        self._host.restart_daemon()

    def _stop_daemon(self) -> None:
        self._daemon_touched = True
        self._host.stop_daemon()

    def _undo(self) -> None:
        host = self._host
        if self._daemon_touched and not self._old[plan.UNIT]:
            host.stop_daemon()
        super()._undo()
        host.reread_units()
        if self._daemon_touched and self._daemon_ran:
            host.restart_daemon()
        switch_as_before = host.is_active(plan.SWITCH) and host.switch_uses_link() == self._switch_used_link
        if self._switch_ran and not switch_as_before:
            host.restart_switch()
        if not self._old[plan.UNIT] and not host.switch_uses_link():
            host.remove_link()
        if self._setting_to_restore:
            host.set_accelerated_networks(self._setting_to_restore)
