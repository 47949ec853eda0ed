"""What Python's `socket` lacks of Linux: constants, credentials, dual-stack sockets, device names."""

import re
import socket
import struct
from typing import Final

ETH_P_ALL: Final = 0x0003
SO_ATTACH_FILTER: Final = 26
SO_RCVBUFFORCE: Final = 33
SO_ATTACH_BPF: Final = 50

_DEVICE_NAME: Final = re.compile(r"(?!\.\.?$|all$|default$)[^\s/:%]+")


def credentials(sock: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def is_device_name(name: str) -> bool:
    return bool(_DEVICE_NAME.fullmatch(name)) and name.isprintable() and len(name.encode()) <= 15


def wildcard_socket(kind: socket.SocketKind) -> socket.socket:
    """One for both IP versions, where the host has IPv6."""
    if not socket.has_dualstack_ipv6():
        return socket.socket(socket.AF_INET, kind)
    sock = socket.socket(socket.AF_INET6, kind)
    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return sock


def is_udp_port_free(number: int) -> bool:
    with wildcard_socket(socket.SOCK_DGRAM) as sock:
        try:
            sock.bind(("", number))
        except OSError:
            return False
    return True
