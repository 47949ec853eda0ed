"""A listening TCP socket that serves each client in a thread of the framework."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable
from typing import Any, NoReturn

from ovs_stt.errors import SttError

from ..config import Address, Endpoint
from .compat import hub

_log = logging.getLogger(__name__)


def bind(endpoint: Endpoint, field: str) -> socket.socket:
    family = socket.AF_INET6 if endpoint.address.version == 6 else socket.AF_INET
    server = socket.socket(family, socket.SOCK_STREAM)
    try:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind((str(endpoint.address), endpoint.port))
        # After a restart, every switch comes back at once.
        server.listen(socket.SOMAXCONN)
    except OSError as error:
        server.close()
        raise SttError(
            f"cannot listen on {endpoint}: {os.strerror(error.errno) if error.errno else error}; "
            f"`{field}` must be an address of this machine and a free port"
        ) from None
    return server


def is_local(address: Address) -> bool:
    """Whether this machine has the address."""
    try:
        with socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True


def serve_forever(server: socket.socket, serve: Callable[[socket.socket, Any], None]) -> NoReturn:
    while True:
        try:
            hub.spawn(serve, *server.accept())
        except (OSError, RuntimeError) as error:
            # Out of descriptors or threads. Those in use come free as clients leave.
            _log.warning("cannot accept a connection: %s", error)
            hub.sleep(1)
