"""STT for other Ryu and os-ken apps that speak OpenFlow 1.3. docs/ryu.md has an example.

tunnel = Tunnel(datapath)
match = tunnel.match(0x1122334455667788, "192.0.2.2")
actions = tunnel.send(0x1122334455667788, "192.0.2.2")
"""

from __future__ import annotations

from contextlib import closing
from ipaddress import ip_address
from typing import Any, Final

from .openflow import actions, messages, stt_port
from .openflow.fields import Field
from .runtime.channel import Channel
from .runtime.compat import hub, port_names

__all__ = ["Tunnel", "TunnelError"]

_TIMEOUT: Final = 10.0


class TunnelError(Exception):
    """The switch lacks the port, cannot carry the key, or does not answer."""


class Tunnel:
    """The STT port of one connected switch. Make a new one when the switch or the port comes back."""

    def __init__(self, datapath: Any, name: str = "stt0") -> None:
        """Waits for the switch, which it prepares for wide keys. It must have reached MAIN_DISPATCHER."""
        if datapath.ofproto.OFP_VERSION != messages.VERSION:
            raise TunnelError("the switch's connection must use OpenFlow 1.3; set OFP_VERSIONS")
        number = stt_port.find_number(port_names(datapath), name)
        if number is None:
            raise TunnelError(f"the switch has no port {name}; add one of type=stt")
        self.port: Final = number
        self._parser = datapath.ofproto_parser
        self._stt_port = stt_port.SttPort(number, _map_option(datapath))

    def match(self, key: int, peer: str | None = None, **fields: Any) -> Any:
        """An OFPMatch for frames that arrive under `key`, from `peer` or from anyone, with more `fields`."""
        own = self._stt_port.match(self._check(key), None if peer is None else ip_address(peer))
        parsed = self._parser.OFPMatch.parser(messages.pack_match(own), 0)
        return self._parser.OFPMatch(**dict(parsed.items()), **fields)

    def send(self, key: int, *peers: str) -> list[Any]:
        """Actions that send a copy of the frame to each peer, under `key`."""
        packed = self._stt_port.send(self._check(key), *map(ip_address, peers))
        return [self._parser.OFPAction.parser(action, 0) for action in actions.split(packed)]

    def _check(self, key: int) -> int:
        if not 0 <= key < 2**64:
            raise ValueError(f"a key must be from 0 to 2**64 - 1, not {key}")
        if not self._stt_port.carries(key):
            raise TunnelError(stt_port.UNMAPPED)
        return key


def _map_option(datapath: Any) -> Field | None:
    replies, conversation = hub.Queue(), stt_port.map_option()
    with closing(Channel(datapath, replies.put)) as channel:
        try:
            requests = next(conversation)
            while True:
                channel.send([*requests, messages.Message(messages.BARRIER_REQUEST)])
                requests = conversation.send(replies.get(timeout=_TIMEOUT))
        except StopIteration as end:
            field: Field | None = end.value
            return field
        except hub.QueueEmpty:
            raise TunnelError(f"the switch has not answered for {_TIMEOUT:g} s") from None
