"""Single values of the file. Text that has two readings is refused, with both spelled out."""

from __future__ import annotations

import re
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Final

from .document import ConfigError, Node, quote
from .model import Address, Endpoint, Prefix
from .patterns import is_literal, read_pattern

LOOPBACK: Final = IPv4Address("127.0.0.1")
MAX_64_BITS: Final = 2**64 - 1
# OpenFlow cuts longer names.
_MAX_PORT_NAME: Final = 15
_OVSDB_PORT: Final = 6640
_TRUE: Final = ("true", "yes", "on")
_FALSE: Final = ("false", "no", "off")


def number(node: Node, what: str, lowest: int, highest: int) -> int:
    text = node.text(what)
    if re.fullmatch(r"0[0-9]{1,40}", text):
        digits = text.lstrip("0") or "0"
        raise ConfigError(
            node.line,
            f"{what} {text} is ambiguous, as a leading zero can mean octal; "
            f"write {digits} for decimal or 0x{digits} for hexadecimal",
        )
    if not re.fullmatch(r"[0-9]{1,40}|0[xX][0-9a-fA-F]{1,40}", text):
        raise ConfigError(
            node.line, f"{what} must be a decimal number, or hexadecimal after 0x, not {quote(text)}"
        )
    value = int(text, 0)
    if not lowest <= value <= highest:
        limit = hex(highest) if highest == MAX_64_BITS else highest
        raise ConfigError(node.line, f"{what} must be from {lowest} to {limit}, not {text}")
    return value


def dpid(node: Node) -> int:
    """A number, or the 16 hexadecimal digits that ovs-vsctl and (after `dpid:`) ovs-ofctl print."""
    text = node.text("dpid")
    if re.fullmatch(r"[1-9][0-9]{15}", text):
        raise ConfigError(
            node.line,
            f"dpid {text} is ambiguous; write 0x{text} if Open vSwitch printed it, "
            f"or {int(text):#x} if it is decimal",
        )
    if re.fullmatch(r"(dpid:)?[0-9a-f]{16}|[0-9a-f]{2}(:[0-9a-f]{2}){7}", text.lower()):
        text = "0x" + text.lower().removeprefix("dpid:").replace(":", "")
    return number(Node(node.line, text), "dpid", 1, MAX_64_BITS)


def plain_address(node: Node, what: str) -> Address:
    text = node.text(what)
    try:
        return ip_address(text)
    except ValueError:
        raise ConfigError(
            node.line,
            f"{what} must be an IP address with no name, prefix length or leading zeros, not {quote(text)}",
        ) from None


def host_address(node: Node) -> Address:
    address, text = plain_address(node, "address"), node.text("address")
    unusable = address.is_multicast or address.is_unspecified or address.is_reserved
    if unusable or (isinstance(address, IPv6Address) and (address.scope_id or address.ipv4_mapped)):
        raise ConfigError(node.line, f"address {text} cannot end a tunnel; give the host's unicast address")
    return address


def endpoint(node: Node, what: str, default_port: int) -> Endpoint:
    """ADDRESS:PORT, [IPV6]:PORT, an address alone, or a port alone, which means loopback."""
    text = node.text(what)
    if text.isdigit():
        host, port = "localhost", text
    elif found := re.fullmatch(r"\[(.*)\](?::(.+))?", text) or re.fullmatch(r"([^:]*)(?::([^:]+))?", text):
        host, port = found[1], found[2]
    else:
        host, port = "", None
    try:
        address = LOOPBACK if host == "localhost" else ip_address(host)
    except ValueError:
        examples = f'192.0.2.1:{default_port} or "[2001:db8::1]:{default_port}"'
        raise ConfigError(node.line, f"{what} must look like {examples}, not {quote(text)}") from None
    if port is None:
        return Endpoint(address, default_port)
    return Endpoint(address, number(Node(node.line, port), f"the port of {what}", 1, 65535))


def ovsdb_remote(node: Node) -> str:
    """unix:PATH, tcp:IP:PORT or ssl:IP:PORT, with the port filled in."""
    text = node.text("ovsdb")
    method, _, place = text.partition(":")
    if method == "unix" and place and place.isprintable():
        return text
    if method in ("tcp", "ssl") and place and not place.isdigit():
        return f"{method}:{endpoint(Node(node.line, place), f'what follows `ovsdb: {method}:`', _OVSDB_PORT)}"
    raise ConfigError(node.line, f"ovsdb must be unix:PATH, tcp:IP:PORT or ssl:IP:PORT, not {quote(text)}")


def parse_mac(text: str) -> int | None:
    """None unless this is one interface's address, as Linux, Windows or a switch prints it."""
    text = text.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{2}([:-][0-9a-f]{2}){5}|[0-9a-f]{4}(\.[0-9a-f]{4}){2}", text):
        return None
    value = int(re.sub(r"[:.-]", "", text), 16)
    is_group = value >> 40 & 1
    return None if is_group or not value else value


def mac(node: Node) -> int:
    text = node.text("mac")
    if (value := parse_mac(text)) is None:
        raise ConfigError(
            node.line, f"mac must be a unicast address like 52:54:00:12:34:56, not {quote(text)}"
        )
    return value


def prefix(node: Node) -> Prefix:
    text = node.text("an entry of ips")
    try:
        wider = ip_network(text, strict=False)
        address = ip_address(text.partition("/")[0])
    except ValueError:
        raise ConfigError(
            node.line, f"ips must be a list like [10.0.0.5, 10.1.0.0/24], which {quote(text)} does not fit"
        ) from None
    if int(address) != int(wider.network_address):
        raise ConfigError(
            node.line, f"{text} is ambiguous; write {address} for one address, or {wider} for all of those"
        )
    return wider


def flag(node: Node, what: str) -> bool:
    text = node.text(what)
    if text.lower() not in _TRUE + _FALSE:
        raise ConfigError(node.line, f"{what} must be true or false, not {quote(text)}")
    return text.lower() in _TRUE


def is_off(node: Node) -> bool:
    return isinstance(node.value, str) and node.value.strip().lower() in _FALSE


def choice(node: Node, what: str, choices: tuple[str, ...]) -> str:
    text = node.text(what)
    if text not in choices:
        raise ConfigError(node.line, f"{what} must be {' or '.join(choices)}, not {quote(text)}")
    return text


def name(line: int, text: str, what: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise ConfigError(
            line, f"the name of a {what} may hold letters, digits and . - _ only, not {quote(text)}"
        )
    return text


def port_name(line: int, text: str) -> str:
    """The name of a port, or a pattern for it."""
    outline = text if is_literal(text) else read_pattern(text).outline
    if not re.fullmatch(r"[!-~]+", outline) or re.search(r"""[,;/"']""", outline):
        raise ConfigError(line, f"{quote(text)} is not a port name; write several ports as [a/red0, b/red0]")
    if len(re.sub(r"\[.+?\]", "?", outline).replace("*", "")) > _MAX_PORT_NAME:
        raise ConfigError(
            line, f"port {quote(text)} has more than the {_MAX_PORT_NAME} characters that OpenFlow shows"
        )
    return text


def exact_port_name(node: Node, what: str) -> str:
    text = port_name(node.line, node.text(what))
    if re.search(r"[*?\[]", text):
        raise ConfigError(node.line, f"{what} must name one port, not the pattern {quote(text)}")
    return text
