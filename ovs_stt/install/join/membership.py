"""What the operator asks for."""

from __future__ import annotations

import re
import socket
import ssl
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Final, NamedTuple, Self

from ovs_stt.errors import SttError

_OPENFLOW_PORT: Final = 6653


class Target(NamedTuple):
    """A controller."""

    method: str
    address: IPv4Address | IPv6Address
    port: int

    @classmethod
    def parse(cls, text: str, has_tls: bool) -> Self:
        """Reads [tcp:|ssl:]ADDRESS[:PORT]. An IPv6 address needs brackets only before a port."""
        method, place = text.split(":", 1) if text.startswith(("tcp:", "ssl:")) else (None, text)
        if method == "tcp" and has_tls:
            raise SttError(f"{text} is without TLS, but certificates are given; leave out `tcp:`")
        found = re.fullmatch(r"\[(.*)\](?::(.*))?", place) or re.fullmatch(r"([^:]*):([^:]*)", place)
        host, port = found.groups() if found else (place, None)
        try:
            address = ip_address("127.0.0.1" if host == "localhost" else host)
            number = _OPENFLOW_PORT if port is None else int(port)
            if not 0 < number < 65536 or address.is_unspecified or address.is_multicast:
                raise ValueError
        except ValueError:
            raise SttError(
                f"a controller is written 192.0.2.1, 192.0.2.1:6653 or [2001:db8::1]:6653, not {text!r}"
            ) from None
        return cls(method or ("ssl" if has_tls else "tcp"), address, number)

    def __str__(self) -> str:
        host = f"[{self.address}]" if self.address.version == 6 else self.address
        return f"{self.method}:{host}:{self.port}"

    def find_source(self) -> str | None:
        """Returns the address from which this host would connect, if it has a route. Sends nothing."""
        family = socket.AF_INET6 if self.address.version == 6 else socket.AF_INET
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((str(self.address), self.port))
                return str(probe.getsockname()[0])
        except OSError:
            return None


class Certificates(NamedTuple):
    """Named like the columns of the database's table SSL."""

    private_key: Path
    certificate: Path
    ca_cert: Path

    def check(self) -> None:
        """ovs-vswitchd would only log that it cannot use them."""
        for path in self:
            if not path.is_file():
                raise SttError(f"there is no file {path}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_cert_chain(self.certificate, self.private_key, password="")
            context.load_verify_locations(self.ca_cert)
        except ssl.SSLError as error:
            raise SttError(
                "the files must be a private key with no passphrase, its certificate and a CA's certificate, "
                f"in PEM form ({error.reason or 'unreadable'})"
            ) from None


class Membership(NamedTuple):
    targets: tuple[Target, ...]
    bridge: str
    stt_port: str
    datapath: str | None = None
    dpid: int | None = None
    certificates: Certificates | None = None
