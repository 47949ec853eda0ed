"""The nftables table that blocks the UDP ports of backing ports.

The switch makes a backing port's device before the engine can attach to it, and makes it again whenever it
likes. Until then the device is a plain Geneve tunnel, open to the network both ways. The block covers
those moments, and stays while the daemon is down. In the words of `nft`:

    table inet ovs_stt {
        set carriers { type inet_service; }
        chain input { type filter hook input priority -450; udp dport @carriers drop }
        chain output {
            type filter hook output priority -450; @th,80,16 0x6558 @th,120,8 0 udp dport @carriers drop
        }
    }
"""

from __future__ import annotations

import contextlib
import errno
import logging
import socket
import struct
from collections.abc import Iterator, Set
from typing import Any, Final

from pyroute2.netlink import NETLINK_NETFILTER, NLM_F_ACK, NLM_F_APPEND, NLM_F_CREATE, NLM_F_REQUEST
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES, nfgen_msg, nftsocket
from pyroute2.nftables.expressions import genex, verdict

from ovs_stt.errors import SttError
from ovs_stt.linux.netlink import Netlink
from ovs_stt.linux.netlink import message as encode_body

TABLE: Final = "ovs_stt"

# Part of the stored state: a daemon must find the set that its predecessor left.
_SET: Final = "carriers"
_INET: Final = 1
_INPUT, _OUTPUT = 1, 3
_META_L4PROTO: Final = 16
_EQUAL: Final = 0
# Ahead of connection tracking, and so of any NAT that could change the port.
_PRIORITY: Final = -450
_BATCH_BEGIN, _BATCH_END = 0x10, 0x11
_EVENT_GROUP: Final = 1 << 6
_INET_SERVICE: Final = 13
_DROP: Final = 0
_log = logging.getLogger(__name__)


def _encode(message: Any, kind: int, flags: int) -> bytes:
    message["header"]["type"] = kind
    message["header"]["flags"] = NLM_F_REQUEST | flags
    message.encode()
    return bytes(message.data)


def _command(message_class: Any, kind: int, **attributes: Any) -> bytes:
    message = message_class()
    message["nfgen_family"] = _INET
    message["attrs"] = [[message_class.name2nla(name), value] for name, value in attributes.items()]
    flags = 0 if kind == nftsocket.NFT_MSG_DELTABLE else NLM_F_CREATE | NLM_F_APPEND
    return _encode(message, NFNL_SUBSYS_NFTABLES << 8 | kind, flags | NLM_F_ACK)


def _marker(kind: int) -> bytes:
    message = nfgen_msg()
    message["res_id"] = NFNL_SUBSYS_NFTABLES
    return _encode(message, kind, 0)


def _value(data: bytes) -> dict[str, Any]:
    return {"attrs": [("NFTA_DATA_VALUE", data)]}


def _compare(operator: int, data: bytes) -> Any:
    return genex("cmp", {"sreg": 1, "op": operator, "data": _value(data)})


def _transport_bytes(offset: int, length: int) -> Any:
    return genex("payload", {"dreg": 1, "base": 2, "offset": offset, "len": length})


def _commands(ports: Set[int]) -> Iterator[bytes]:
    # Adding the table first makes its deletion succeed whether it was there or not.
    yield _command(nftsocket.nft_table_msg, nftsocket.NFT_MSG_NEWTABLE, name=TABLE)
    yield _command(nftsocket.nft_table_msg, nftsocket.NFT_MSG_DELTABLE, name=TABLE)
    if not ports:
        return
    yield _command(nftsocket.nft_table_msg, nftsocket.NFT_MSG_NEWTABLE, name=TABLE)
    yield _command(
        nftsocket.nft_set_msg,
        nftsocket.NFT_MSG_NEWSET,
        table=TABLE,
        name=_SET,
        key_type=_INET_SERVICE,
        key_len=2,
        id=1,
    )
    elements = [{"attrs": [("NFTA_SET_ELEM_KEY", _value(port.to_bytes(2)))]} for port in sorted(ports)]
    # One attribute holds less than 64 KB.
    for start in range(0, len(elements), 1024):
        yield _command(
            nftsocket.nft_set_elem_list_msg,
            nftsocket.NFT_MSG_NEWSETELEM,
            table=TABLE,
            set=_SET,
            elements=elements[start : start + 1024],
        )
    udp = [
        genex("meta", {"key": _META_L4PROTO, "dreg": 1}),
        _compare(_EQUAL, bytes([socket.IPPROTO_UDP])),
    ]
    # Clients on other hosts use these ports too, and must get their replies. So only Geneve is kept in,
    # known by its protocol type (Ethernet) and its reserved byte.
    geneve = [
        _transport_bytes(10, 2),
        _compare(_EQUAL, b"\x65\x58"),
        _transport_bytes(15, 1),
        _compare(_EQUAL, b"\0"),
    ]
    drop_listed = [_transport_bytes(2, 2), genex("lookup", {"sreg": 1, "set": _SET}), *verdict(_DROP)]
    for chain, number, rule in (
        ("input", _INPUT, udp + drop_listed),
        ("output", _OUTPUT, udp + geneve + drop_listed),
    ):
        hook = {"attrs": [("NFTA_HOOK_HOOKNUM", number), ("NFTA_HOOK_PRIORITY", _PRIORITY)]}
        yield _command(
            nftsocket.nft_chain_msg,
            nftsocket.NFT_MSG_NEWCHAIN,
            table=TABLE,
            name=chain,
            hook=hook,
            type="filter",
        )
        yield _command(
            nftsocket.nft_rule_msg, nftsocket.NFT_MSG_NEWRULE, table=TABLE, chain=chain, expressions=rule
        )


def blocked_ports() -> frozenset[int]:
    """What the kernel blocks now, perhaps at the wish of an earlier daemon."""
    with contextlib.suppress(OSError), contextlib.closing(Netlink(NETLINK_NETFILTER)) as netlink:

        def dump(message_class: Any, kind: int, *attributes: tuple[str, str]) -> list[Any]:
            request = encode_body(message_class, attributes, nfgen_family=_INET)
            return [
                raw.decode(message_class) for raw in netlink.dump(NFNL_SUBSYS_NFTABLES << 8 | kind, request)
            ]

        # Listing first spares the kernel from loading its nftables modules for nothing.
        tables = dump(nftsocket.nft_table_msg, nftsocket.NFT_MSG_GETTABLE)
        if any(table.get_attr("NFTA_TABLE_NAME") == TABLE for table in tables):
            names = ("NFTA_SET_ELEM_LIST_TABLE", TABLE), ("NFTA_SET_ELEM_LIST_SET", _SET)
            return frozenset(
                int.from_bytes(element.get_nested("NFTA_SET_ELEM_KEY", "NFTA_DATA_VALUE"))
                for reply in dump(nftsocket.nft_set_elem_list_msg, nftsocket.NFT_MSG_GETSETELEM, *names)
                for element in reply.get_attr("NFTA_SET_ELEM_LIST_ELEMENTS") or ()
            )
    return frozenset()


class UdpBlock:
    """Readable when the ruleset may have changed; then call `repair`."""

    def __init__(self) -> None:
        self.ports = blocked_ports()
        self._intact = not self.ports
        self._events: socket.socket | None = None
        self._own_address = 0

    def fileno(self) -> int | None:
        return self._events.fileno() if self._events else None

    def block(self, ports: Set[int]) -> None:
        """Replaces the block in one transaction."""
        if ports == self.ports and self._intact:
            return
        try:
            if ports and not self._events:
                self._events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
                self._events.bind((0, _EVENT_GROUP))
                self._events.setblocking(False)
            self._commit(list(_commands(ports)))
        except OSError as error:
            raise SttError(
                f"cannot block the backing port's UDP port with nftables ({error.strerror}); "
                "flow ports need a kernel with nf_tables"
            ) from None
        self.ports, self._intact = frozenset(ports), True
        if not ports:
            self.close()

    def _commit(self, commands: list[bytes]) -> None:
        # The kernel applies the batch whole, and has queued an answer to each command when send() returns.
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as sock:
            sock.send(b"".join((_marker(_BATCH_BEGIN), *commands, _marker(_BATCH_END))))
            self._own_address = sock.getsockname()[0]
            for _ in commands:
                (code,) = struct.unpack_from("i", sock.recv(1 << 16, socket.MSG_DONTWAIT), 16)
                if code:
                    raise OSError(-code, errno.errorcode.get(-code, str(code)))

    def repair(self) -> None:
        """Puts the block back if someone has touched it."""
        while self._events:
            try:
                event = self._events.recv(1 << 16)
            except BlockingIOError:
                break
            except OSError:
                # Events were lost, perhaps only our own.
                self._intact &= blocked_ports() == self.ports
                continue
            (sender,) = struct.unpack_from("I", event, 12)
            if sender != self._own_address and TABLE.encode() + b"\0" in event:
                self._intact = False
        if self._events and not self._intact:
            _log.warning("the nftables table inet %s was changed or flushed; restoring it", TABLE)
        self.block(self.ports)

    def close(self) -> None:
        if self._events:
            self._events.close()
            self._events = None
