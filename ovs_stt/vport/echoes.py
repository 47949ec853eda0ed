"""Finds out when the switch has applied an update.

Two echo requests follow the update. The switch stops reading at each, and replies at once. So a
reconfiguration that it reports after the first reply includes the update. Where the update causes none,
the second reply tells, since it follows everything that the switch has made of the update.
"""

from __future__ import annotations

from typing import Final

from ovs.jsonrpc import Message as Rpc

from ovs_stt.vport.channel import Channel, Json, ProtocolError

_SEEN: Final = "ovs-stt seen"
_APPLIED: Final = "ovs-stt applied"


def is_echo_reply(body: Json) -> bool:
    return body.get("method") is None and body["id"] in (_SEEN, _APPLIED)


class Echoes:
    def __init__(self, switch: Channel) -> None:
        self._switch = switch
        self.sent = 0
        self._replies = {_SEEN: 0, _APPLIED: 0}
        self._applied = 0

    @property
    def seen(self) -> int:
        return self._replies[_SEEN]

    @property
    def all_applied(self) -> bool:
        return self._applied == self.sent

    def send(self) -> None:
        self.sent += 1
        for name in self._replies:
            self._switch.send(Rpc(Rpc.T_REQUEST, "echo", [], None, None, name).to_json())

    def on_reply(self, body: Json) -> bool:
        """Returns whether more is now known to be applied. So does `on_reconfiguration`."""
        if self._replies[body["id"]] == self.sent:
            raise ProtocolError("a reply answers no request")
        self._replies[body["id"]] += 1
        return self._advance(self._replies[_APPLIED])

    def on_reconfiguration(self) -> bool:
        return self._advance(self.seen)

    def _advance(self, count: int) -> bool:
        before, self._applied = self._applied, max(self._applied, count)
        return self._applied > before
