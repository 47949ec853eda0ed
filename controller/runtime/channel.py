"""Our own requests and replies on a connection that other apps share."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, Final

from ..openflow import messages
from ..openflow.messages import Message
from .compat import diversions

_REPLY_KINDS: Final = {
    messages.ERROR,
    messages.EXPERIMENTER,
    messages.MULTIPART_REPLY,
    messages.BARRIER_REPLY,
}
_numbers = count()


class Channel:
    """Other apps never see the replies to `send`, and we never see theirs."""

    def __init__(self, datapath: Any, on_replies: Callable[[list[Message]], None]) -> None:
        """`on_replies` gets all up to a barrier's, in the connection's thread."""
        self._datapath = datapath
        self._on_replies = on_replies
        self._replies: list[Message] = []
        # The framework counts up from a random xid. Ours is as far from that as can be.
        self._xid = (datapath.xid + 0x80000000 + next(_numbers) % 0x10000) % 2**32
        diversions(datapath)[self._xid] = self._take

    def close(self) -> None:
        del diversions(self._datapath)[self._xid]

    def send(self, requests: list[Message]) -> None:
        self._datapath.send(messages.pack(requests, self._xid))

    def _take(self, kind: int, data: bytearray) -> bool:
        if kind not in _REPLY_KINDS:
            return False
        if kind == messages.BARRIER_REPLY:
            replies, self._replies = self._replies, []
            self._on_replies(replies)
        else:
            self._replies.append(Message(kind, bytes(data[8:])))
        return True
