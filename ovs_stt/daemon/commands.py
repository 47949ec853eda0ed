"""The commands of the control socket."""

from __future__ import annotations

import functools
import ipaddress
import json
import logging
from collections.abc import Callable
from typing import Any

from ovs_stt import __version__
from ovs_stt.daemon import logs
from ovs_stt.daemon.accelerator import Trial
from ovs_stt.daemon.link_spec import OWNER, parse_link
from ovs_stt.daemon.ports import PortService
from ovs_stt.daemon.report import describe_path
from ovs_stt.daemon.report_text import render_brief, render_ports, render_report
from ovs_stt.daemon.unixctl import Command
from ovs_stt.engine import DROP_REASONS
from ovs_stt.errors import SttError

log = logging.getLogger(__name__)


class Commands:
    def __init__(
        self,
        ports: PortService,
        report: Callable[[], dict[str, Any]],
        stop: Callable[[], None],
        set_trial: Callable[[Trial | None], None],
    ) -> None:
        self._ports = ports
        self._report = report
        self._stop = stop
        self._set_trial = set_trial
        on_engine = functools.partial(Command, blocks=True, prepare=lambda: ports.start())
        self.table = {
            "exit": Command(self._exit),
            "list-commands": Command(self._list_commands),
            "stt/link-add": on_engine(self._link_add, "NAME {remote IP key N [OPTION VALUE]... | external}"),
            "stt/link-del": on_engine(self._link_del, "NAME"),
            "stt/path": on_engine(self._path, "PEER [LOCAL]"),
            "stt/show": Command(self._show, "[NAME]", blocks=True),
            "stt/show-brief": Command(self._show_brief, "[NAME]", blocks=True),
            "stt/show-json": Command(self._show_json, "[NAME]", blocks=True),
            "stt/trial-end": Command(self._trial_end, blocks=True),
            "stt/trial-start": Command(
                self._trial_start, "PEER ACCELERATED_DEVICE PLAIN_DEVICE", blocks=True
            ),
            "version": Command(lambda: f"ovs-stt {__version__}\n"),
            "vlog/list": Command(logs.list_levels),
            "vlog/set": Command(logs.set_levels, "[MODULE][:LEVEL]..."),
        }

    def _exit(self) -> str:
        self._stop()
        return ""

    def _list_commands(self) -> str:
        rows = [f"  {name:23} {command.usage}".rstrip() for name, command in self.table.items()]
        return "\n".join(["The available commands are:", *rows, ""])

    def _link_add(self, name: str, *words: str) -> str:
        spec = parse_link(name, words)
        if existing := self._ports.engine.ports().get(name):
            remedy = f"ovs-stt link del {name}" if existing.owner == OWNER else f"ovs-vsctl del-port {name}"
            raise SttError(f"port {name} already exists: choose another name, or first run `{remedy}`")
        self._ports.engine.set_port(spec)
        log.info("added link %s: %s", name, " ".join(words))
        return ""

    def _link_del(self, name: str) -> str:
        spec = self._ports.engine.ports().get(name)
        if spec is None:
            raise _no_such_port(name)
        if spec.owner != OWNER:
            raise SttError(f"port {name} belongs to Open vSwitch: delete it with `ovs-vsctl del-port {name}`")
        self._ports.engine.remove_ports([name])
        log.info("deleted link %s", name)
        return ""

    def _path(self, peer: str, local: str | None = None) -> str:
        try:
            addresses = [ipaddress.ip_address(text) for text in (peer, local) if text is not None]
        except ValueError as error:
            raise SttError(str(error)) from None
        return json.dumps(describe_path(self._ports.engine.probe_path(*addresses))) + "\n"

    def _trial_start(self, peer: str, accelerated_device: str, plain_device: str) -> str:
        try:
            network = ipaddress.ip_network(ipaddress.ip_address(peer))
        except ValueError as error:
            raise SttError(str(error)) from None
        self._set_trial(Trial(network, accelerated_device, plain_device))
        return ""

    def _trial_end(self) -> str:
        self._set_trial(None)
        return ""

    def _show(self, name: str | None = None) -> str:
        report = self._report_on(name)
        return render_report(report, DROP_REASONS) if name is None else render_ports(report)

    def _show_brief(self, name: str | None = None) -> str:
        return render_brief(self._report_on(name))

    def _show_json(self, name: str | None = None) -> str:
        return json.dumps(self._report_on(name)) + "\n"

    def _report_on(self, name: str | None) -> dict[str, Any]:
        report = self._report()
        if name is None:
            return report
        ports = [port for port in report["ports"] if port["name"] == name]
        errors = {row: error for row, error in report["ovs"]["errors"].items() if row == name}
        if not ports and not errors:
            raise _no_such_port(name)
        return report | {"ports": ports, "ovs": report["ovs"] | {"errors": errors}}


def _no_such_port(name: str) -> SttError:
    return SttError(f"there is no port named {name!r}: `ovs-stt show` lists the ports")
