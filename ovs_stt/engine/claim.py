"""Keeps a second engine out of the network namespace, whatever its run directory."""

from __future__ import annotations

import errno
import socket
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.linux.sockets import credentials

# An abstract socket belongs to the namespace, and goes when its process does.
_ADDRESS: Final = "\0ovs-stt/engine"


def claim_namespace() -> socket.socket:
    """The claim lasts until the socket is closed."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(_ADDRESS)
        claim.listen()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            claim.close()
            raise
        if (pid := holder()) is not None:
            claim.close()
            # The kernel gives 0 for a process in another PID namespace.
            where = f"pid {pid}" if pid else "outside this container"
            raise SttError(
                f"another ovs-stt daemon ({where}) is already running in this network namespace: "
                "stop it first"
            ) from None
        # An address of the kernel's choice, so that the socket is as quiet as a real claim.
        claim.bind("")
        claim.listen()
    return claim


def holder() -> int | None:
    """Anyone can bind an abstract address. Only root's claim counts, or any user could block the daemon."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as probe:
        if probe.connect_ex(_ADDRESS):
            return None
        pid, uid = credentials(probe)
    return None if uid else pid


def turn_away(claim: socket.socket) -> None:
    """Empties the claim's queue of connections, which would otherwise fill and hide the holder."""
    claim.accept()[0].close()
