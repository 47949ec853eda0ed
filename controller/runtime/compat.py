"""The framework, and every change that the controller makes to it.

That is Ryu when its manager has loaded us, and otherwise its fork os-ken. The changes reach past the
public interface of both, so check each against a new version. prepare_ryu.py has the one that must
be made before any of our code runs.
"""

from __future__ import annotations

import importlib
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

from ..openflow import messages

IS_RYU: Final = "ryu.base.app_manager" in sys.modules


def _module(name: str) -> Any:
    return importlib.import_module(f"{'ryu' if IS_RYU else 'os_ken'}.{name}")


# The first import: the frameworks' modules import each other in a circle that only this one can enter.
app_manager = _module("base.app_manager")
cfg = _module("cfg")
_controller = _module("controller.controller")
event = _module("controller.event")
handler = _module("controller.handler")
hub = _module("lib.hub")
ofp_event = _module("controller.ofp_event")
_ofp_handler = _module("controller.ofp_handler")
_ofproto_parser = _module("ofproto.ofproto_parser")
_parser = _module("ofproto.ofproto_v1_3_parser")

App = app_manager.RyuApp if IS_RYU else app_manager.OSKenApp


class Datapath(_controller.Datapath):  # type: ignore[name-defined,misc]
    """A switch's connection."""

    def __init__(self, connection: Any, address: Any, screen: Callable[[int], bool]) -> None:
        """`screen` gets the dpid before any app does, and says whether the switch may go on."""
        self.screen = screen
        # Now, since the socket may be closed by the time that an app hears of it.
        self.local_address = connection.getsockname()
        super().__init__(connection, address)

    def _recv_loop(self) -> None:
        try:
            super()._recv_loop()
        finally:
            # os-ken 5 waits for its sending thread, which sleeps until there is something to send.
            self.send(b"", close_socket=True)


def patch_framework(serve_forever: Callable[[], None]) -> None:
    """Call this before the framework starts its apps. `serve_forever` takes the place of its listener."""

    def make_controller() -> Any:
        instance = _controller.OpenFlowController()
        instance.server_loop = lambda *_ports: serve_forever()
        return instance

    _ofp_handler.OpenFlowController = make_controller
    _ofproto_parser.register_msg_parser(messages.VERSION)(_parse)
    if IS_RYU:
        # Ryu's REST app has no working text form for these actions, and falls back to a `data` attribute
        # that they lack. It could then list no flow of a switch that holds ours or the daemon's.
        for name in ("ResubmitTable", "RegLoad", "StackPush", "StackPop"):
            action = getattr(_parser, f"NXAction{name}")
            action.data = property(lambda action: bytes(action.serialize_body()))


def _parse(datapath: Any, version: int, kind: int, length: int, xid: int, data: bytearray) -> Any:
    divert = vars(datapath).get("stt_diversions", {}).get(xid)
    if divert and divert(kind, data):
        return None
    # Ryu's own apps would close the connection of the switch whose dpid this one has taken.
    is_features = kind == messages.FEATURES_REPLY and isinstance(datapath, Datapath)
    if is_features and not datapath.screen(int.from_bytes(data[8:16])):
        hang_up(datapath)
        return None
    return _parser.msg_parser(datapath, version, kind, length, xid, data)


def diversions(datapath: Any) -> dict[int, Callable[[int, bytearray], bool]]:
    """By xid. Each sees a message's type and bytes before the framework, and says whether it took it."""
    _ofproto_parser.register_msg_parser(messages.VERSION)(_parse)
    found: dict[int, Callable[[int, bytearray], bool]] = vars(datapath).setdefault("stt_diversions", {})
    return found


def hang_up(datapath: Any) -> None:
    """Unlike the framework's `close`, this does not wait for the other side."""
    with suppress(OSError):
        datapath.socket.shutdown(socket.SHUT_RDWR)


def port_names(datapath: Any) -> dict[int, str]:
    return {number: port.name.decode(errors="replace") for number, port in datapath.ports.copy().items()}
