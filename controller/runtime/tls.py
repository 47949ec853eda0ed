"""TLS as Open vSwitch does it: each side shows a certificate that the other's CA has signed."""

from __future__ import annotations

import socket
import ssl
import threading
from typing import Any

from ovs_stt.errors import SttError

from ..config import TlsFiles


def make_context(files: TlsFiles) -> ssl.SSLContext:
    def refuse_passphrase() -> str:
        raise SttError(f"tls: {files.private_key} has a passphrase; remove it with `openssl pkey`")

    for name, path in vars(files).items():
        try:
            path.open("rb").close()
        except OSError as error:
            raise SttError(f"tls: cannot read {name} {path}: {error.strerror}") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_cert_chain(files.certificate, files.private_key, refuse_passphrase)
    except ssl.SSLError as error:
        raise SttError(
            f"tls: {files.certificate} and {files.private_key} must be a certificate and its "
            f"private key, in PEM form ({error.reason or 'unreadable'})"
        ) from None
    try:
        context.load_verify_locations(files.ca_cert)
    except ssl.SSLError:
        raise SttError(f"tls: {files.ca_cert} must hold the switches' CA certificate, in PEM form") from None
    return context


class TlsSocket:
    """The server's end of a connection, for one reading and one writing thread.

    The frameworks use a socket in that way, which `ssl.SSLSocket` does not allow. Here the TLS
    state is only touched under a lock, and never while waiting for the network.
    """

    def __init__(self, plain: socket.socket, context: ssl.SSLContext) -> None:
        self._plain = plain
        self._lock = threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def handshake(self) -> None:
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                pass
            finally:
                # After a failure too: the alert tells the switch's log why.
                self._plain.sendall(self._outgoing.read())
            if not self._fill():
                raise ConnectionError("the other side hung up")

    def peer_names(self) -> frozenset[str]:
        """The names in the switch's certificate, in lower case and without the ID that ovs-pki appends."""
        certificate: Any = self._tls.getpeercert() or {}
        subject = (entry for entries in certificate.get("subject", ()) for entry in entries)
        entries = [*subject, *certificate.get("subjectAltName", ())]
        return frozenset(
            name.partition(" id:")[0].lower() for kind, name in entries if kind in ("commonName", "DNS")
        )

    def recv(self, size: int) -> bytes:
        while True:
            try:
                with self._lock:
                    return self._tls.read(size)
            except ssl.SSLWantReadError:
                if not self._fill():
                    return b""
            except ssl.SSLError:
                # The frameworks take an SSLError for a timeout, and would retry for ever.
                return b""

    def sendall(self, data: bytes) -> None:
        with self._lock:
            self._tls.write(data)
            records = self._outgoing.read()
        self._plain.sendall(records)

    def _fill(self) -> bool:
        records = self._plain.recv(65536)
        with self._lock:
            self._incoming.write(records)
        return bool(records)
