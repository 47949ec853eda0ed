"""What Python's `socket` lacks of Linux: constants, credentials, dual-stack sockets, device names."""

import ctypes
import re
import socket
import struct
from typing import Final

ETH_P_ALL: Final = 0x0003
SO_ATTACH_FILTER: Final = 26
SO_RCVBUFFORCE: Final = 33
SO_ATTACH_BPF: Final = 50
_SO_ATTACH_REUSEPORT_CBPF: Final = 51
# Classic BPF: "return 1".
_RETURN_ONE: Final = struct.pack("HBBI", 0x06, 0, 0, 1)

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


def prefer_second_socket(listener: socket.socket) -> None:
    """While two sockets share this one's port by SO_REUSEPORT, the later one gets every packet."""
    program = ctypes.create_string_buffer(_RETURN_ONE)
    listener.setsockopt(
        socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, struct.pack("HP", 1, ctypes.addressof(program))
    )


def is_udp_port_free(number: int) -> bool:
    with wildcard_socket(socket.SOCK_DGRAM) as sock:
        try:
            sock.bind(("", number))
        except OSError:
            return False
    return True
