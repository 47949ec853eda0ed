"""Accepts switches and hands them to the framework, for every app in the process.

It takes the place of the framework's own listener, which knows nothing of our file, listens on
every address and on a second port, and in Ryu 4.34 serves only its first TLS connection.
"""

from __future__ import annotations

import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import closing
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Final

from ovs_stt.errors import SttError

from ..config import Config, Endpoint, TlsFiles
from ..policy.admission import Origin
from . import server
from .compat import Datapath, cfg, hang_up, hub
from .tls import TlsSocket, make_context

_HANDSHAKE_TIMEOUT: Final = 30.0

_log = logging.getLogger(__name__)


class Listener:
    def __init__(self, config: Config, screen: Callable[[Origin, int], bool]) -> None:
        """Options on ryu-manager's command line win over the file. `screen` may refuse a dpid."""
        self._screen = screen
        options = cfg.CONF
        options.set_default("ofp_listen_host", str(config.listen.address))
        options.set_default("ofp_tcp_listen_port", config.listen.port)
        self._context: ssl.SSLContext | None = None
        self.load_certificates(config)
        port = (self._context and options.ofp_ssl_listen_port) or options.ofp_tcp_listen_port
        try:
            self._endpoint = Endpoint(ip_address(options.ofp_listen_host), port)
        except ValueError:
            raise SttError(
                f"--ofp-listen-host must be an IP address, not {options.ofp_listen_host!r}"
            ) from None
        self._socket = server.bind(self._endpoint, "listen")

    def load_certificates(self, config: Config) -> None:
        """They count for new connections."""
        files = config.tls
        given = [cfg.CONF.ctl_privkey, cfg.CONF.ctl_cert, cfg.CONF.ca_certs]
        if all(given):
            files = TlsFiles(*map(Path, given))
        elif any(given):
            raise SttError("TLS needs all of --ctl-privkey, --ctl-cert and --ca-certs")
        self._context = make_context(files) if files else None

    def serve_forever(self) -> None:
        _log.info("listening for switches on %s:%s", "ssl" if self._context else "tcp", self._endpoint)
        server.serve_forever(self._socket, self._serve)

    def _serve(self, plain: socket.socket, address: Any) -> None:
        with closing(plain):
            try:
                connection = self._secure(plain)
                origin = _find_origin(connection, address[0])
                datapath = Datapath(connection, address, partial(self._screen, origin))
                datapath.origin = origin
            except OSError as error:
                _log.warning("refused the connection from %s: %s", address[0], error)
                return
            deadline = hub.spawn_after(_HANDSHAKE_TIMEOUT, _hang_up_unless_known, datapath)
            try:
                datapath.serve()
            except Exception as error:
                _log.warning("dropped the connection from %s, which is not OpenFlow: %r", address[0], error)
            finally:
                deadline.cancel()
                datapath.close()

    def _secure(self, plain: socket.socket) -> socket.socket | TlsSocket:
        if self._context is None:
            return plain
        plain.settimeout(_HANDSHAKE_TIMEOUT)
        secured = TlsSocket(plain, self._context)
        secured.handshake()
        return secured


def _find_origin(connection: socket.socket | TlsSocket, peer: str) -> Origin:
    address = ip_address(peer.partition("%")[0])
    # A listener on [::] shows IPv4 peers in this form.
    address = getattr(address, "ipv4_mapped", None) or address
    return Origin(address, connection.peer_names() if isinstance(connection, TlsSocket) else frozenset())


def _hang_up_unless_known(datapath: Any) -> None:
    if datapath.id is None:
        hang_up(datapath)
