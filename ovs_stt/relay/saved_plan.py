"""The plan as the daemon leaves it with the keeper. It is JSON, since the next version may read it."""

from __future__ import annotations

import dataclasses
import json
from typing import Final

from ovs_stt.ovs.jsonrpc import Json
from ovs_stt.relay.plan import (
    Answer,
    HiddenBridge,
    HiddenPort,
    Plan,
    PlannedPort,
    Request,
    ShownType,
    WantedPort,
)
from ovs_stt.relay.receive_flows import Receiving

_NO_DAEMON: Final = "a new or changed STT port needs the daemon; start `ovs-stt run`"


def _row(port: WantedPort) -> Json:
    return [port.bridge, port.userspace, port.options]


def _shown(fields: Json) -> ShownType:
    receiver = _hidden_port(fields["receiver"]) if fields["receiver"] else None
    return ShownType(fields["type"], tuple(map(tuple, fields["options"])), receiver=receiver)


def _hidden_port(fields: Json) -> HiddenPort:
    return HiddenPort(fields["name"], _shown(fields["shown"]), fields["ofport"])


def _fields(value: Json) -> Json:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def save(request: Request, answer: Answer) -> bytes:
    """The ports that the answer shows to the request's switch, with the rows that they were made from."""
    ports = {}
    for name, wanted in request.wanted.ports.items():
        port = answer.plan.ports.get(name)
        is_current = port and (port.source is wanted.spec or port.source == wanted.spec)
        if is_current and port and port.shown and port.shown.connection in (None, request.connection):
            ports[name] = {"row": _row(wanted), "shown": port.shown, "status": answer.status.get(name, {})}
    document = {
        "ports": ports,
        "errors": answer.plan.errors,
        "hidden_bridges": list(answer.plan.hidden_bridges),
        "receiving": answer.receiving,
    }
    return json.dumps(document, default=_fields).encode()


class SavedPlan:
    def __init__(self, saved: bytes) -> None:
        document = json.loads(saved)
        self._ports, self._errors = document["ports"], document["errors"]
        self._hidden = frozenset(map(_hidden_bridge, document["hidden_bridges"]))
        self.receiving = Receiving(**document["receiving"]) if document["receiving"] else None

    def answer(self, request: Request) -> Answer:
        """A changed row is refused: the engine still has the old key, which may be another tenant's."""
        ports, errors, status = {}, {}, {}
        for name, wanted in request.wanted.ports.items():
            port = self._ports.get(name)
            if port and port["row"] == _row(wanted) and name not in self._errors:
                ports[name], status[name] = PlannedPort(wanted.spec, _shown(port["shown"])), port["status"]
            else:
                errors[name] = self._errors.get(name, f"{name}: {_NO_DAEMON}")
        return Answer(request.serial, Plan(ports, errors, self._hidden), status)


def _hidden_bridge(fields: Json) -> HiddenBridge:
    return HiddenBridge(**{**fields, "ports": tuple(map(_hidden_port, fields["ports"]))})
