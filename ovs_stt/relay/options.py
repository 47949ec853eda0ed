"""The `options` column of an STT row, read as Open vSwitch reads its own tunnels' options.

Where the switch only warns and falls back on a default, so do we. We are stricter only where its
leniency would put traffic in the wrong place: keys, the TCP port, and requests for encryption.
"""

from __future__ import annotations

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address
from typing import Final

from ovs_stt.engine.spec import DEFAULT_DST_PORT, FLOW, INHERIT, Address, Device, Flow, Inherit, PortSpec
from ovs_stt.errors import SttError

OWNER: Final = "ovs"
DEFAULT_TTL: Final = 64

_BARE_PORT: Final = {"remote_ip": "flow", "key": "flow"}
_ENCRYPTION: Final = ("psk", "remote_cert", "remote_name")
_KNOWN: Final = frozenset(
    {"remote_ip", "local_ip", "key", "in_key", "out_key", "dst_port", "tos", "ttl", "df_default"}
    | {"csum", "egress_pkt_mark", "packet_type", "local_bypass"}
)
# The digit counts keep hostile input cheap; no valid value comes near them.
_C_INTEGER: Final = re.compile(
    r"\s*([+-]?)(?:0[xX]([0-9a-fA-F]{1,99})|(0[0-7]{0,99})|([1-9][0-9]{0,99}))\s*", re.ASCII
)
_DECIMAL_PREFIX: Final = re.compile(r"\s*([+-]?[0-9]{1,99})", re.ASCII)


@dataclass(frozen=True)
class ParsedOptions:
    # Attached to a device of the port's own name; the caller may choose otherwise.
    spec: PortSpec
    warnings: tuple[str, ...]
    options: Mapping[str, str]


def parse_options(name: str, options: Mapping[str, str]) -> ParsedOptions:
    """Raises SttError, starting with the port's name, where the port must not be made."""
    options = options or _BARE_PORT
    warnings = [f"unknown stt argument {_quote(key)}" for key in sorted(options) if key not in _KNOWN]
    try:
        _refuse_encryption(options)
        remote = _remote(options.get("remote_ip"))
        spec = PortSpec(
            name=name,
            owner=OWNER,
            attachment=Device(name),
            remote=remote,
            local=_local(options.get("local_ip"), remote, warnings),
            in_key=_key(options, "in_key"),
            out_key=_key(options, "out_key"),
            dst_port=_dst_port(options.get("dst_port")),
            tos=_tos(options.get("tos"), warnings),
            ttl=_ttl(options.get("ttl"), warnings),
            dont_fragment=_boolean(options, "df_default", True, warnings),
            mark=_mark(options.get("egress_pkt_mark"), warnings),
            local_bypass=_boolean(options, "local_bypass", False, warnings),
            ptap=_ptap(options.get("packet_type", "legacy_l2")),
        )
    except SttError as error:
        raise SttError(f"{name}: {error}") from None
    return ParsedOptions(spec, tuple(warnings), options)


def _quote(text: str) -> str:
    return repr(text if len(text) <= 64 else text[:61] + "...")


def _c_integer(text: str) -> int | None:
    """The whole of `text` as a C integer constant: decimal, 0x hexadecimal or 0 octal."""
    match = _C_INTEGER.fullmatch(text)
    if not match:
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    value = int(hexadecimal, 16) if hexadecimal else int(octal, 8) if octal else int(decimal)
    return -value if sign == "-" else value


def atoi(text: str) -> tuple[int, bool]:
    """What C's atoi makes of `text`, and whether that used all of it."""
    match = _DECIMAL_PREFIX.match(text)
    return (int(match[1]), not text[match.end() :].strip()) if match else (0, False)


def _address(text: str) -> Address | None:
    try:
        if ":" not in text:
            return IPv4Address(socket.inet_pton(socket.AF_INET, text))
        address = IPv6Address(socket.inet_pton(socket.AF_INET6, text))
    except (OSError, ValueError):
        return None
    return address.ipv4_mapped or address


def _refuse_encryption(options: Mapping[str, str]) -> None:
    for key in _ENCRYPTION:
        if key in options:
            raise SttError(
                f"'{key}' asks for IPsec, but this port would send clear text; "
                "remove the option, and run STT over WireGuard for encryption"
            )


def _remote(text: str | None) -> Address | Flow:
    if text == "flow":
        return FLOW
    required = "stt type requires valid 'remote_ip' argument: an IPv4 or IPv6 address, or 'flow'"
    if text is None:
        raise SttError(required)
    address = _address(text)
    if address is None or address.is_unspecified:
        raise SttError(f"bad stt 'remote_ip' {_quote(text)}; {required}")
    if address.is_multicast:
        raise SttError(f"multicast remote_ip={text} not allowed; give the peer's own address")
    return address


def _local(text: str | None, remote: Address | Flow, warnings: list[str]) -> Address | Flow | None:
    if text is None:
        return None
    if text == "flow":
        if remote is not FLOW:
            raise SttError("stt type requires 'remote_ip=flow' with 'local_ip=flow'")
        return FLOW
    address = _address(text)
    if address is None:
        warnings.append(f"bad stt 'local_ip' {_quote(text)}, so any local address is used")
        return None
    if remote is not FLOW and remote.version != address.version:
        raise SttError("'remote_ip' and 'local_ip' must be of the same address family")
    return None if address.is_unspecified else address


def _key(options: Mapping[str, str], direction: str) -> int | Flow:
    option = direction if direction in options else "key"
    text = options.get(option, "0")
    if text == "flow":
        return FLOW
    value = _c_integer(text)
    if value is None or abs(value) >= 1 << 64:
        raise SttError(
            f"bad stt '{option}' {_quote(text)}; give 'flow' or a number of at most 64 bits "
            "(decimal, hexadecimal after 0x, or octal after 0)"
        )
    # Negative keys wrap round, as in strtoull.
    return value % (1 << 64)


def _dst_port(text: str | None) -> int:
    if text is None:
        return DEFAULT_DST_PORT
    value, whole = atoi(text)
    if not whole or not 1 <= value <= 0xFFFF:
        raise SttError(f"bad stt 'dst_port' {_quote(text)}; give a decimal number from 1 to 65535")
    return value


def _tos(text: str | None, warnings: list[str]) -> int | Inherit:
    if text == "inherit":
        return INHERIT
    value = _c_integer(text) if text else 0
    if value is None or value != value & 0xFC:
        warnings.append(f"invalid TOS {_quote(text or '')}, so 0 is used; give a multiple of 4 up to 252")
        return 0
    return value


def _ttl(text: str | None, warnings: list[str]) -> int | Inherit:
    if text is None:
        return DEFAULT_TTL
    if text == "inherit":
        return INHERIT
    value, whole = atoi(text)
    ttl = value % 256 or DEFAULT_TTL
    if not whole or not 0 <= value <= 255:
        warnings.append(f"ttl {_quote(text)} is read as {ttl}; give a decimal number up to 255")
    return ttl


def _mark(text: str | None, warnings: list[str]) -> int | None:
    if text is None:
        return None
    value, whole = atoi(text)
    mark = value % (1 << 32)
    if not whole or mark != value:
        warnings.append(f"egress_pkt_mark {_quote(text)} is read as {mark}; give 32 bits in decimal")
    return mark


def _boolean(options: Mapping[str, str], key: str, default: bool, warnings: list[str]) -> bool:
    text = options.get(key)
    if text in ("true", "false"):
        return text == "true"
    if text is not None:
        warnings.append(f"{key} {_quote(text)} is read as {str(default).lower()}; give 'true' or 'false'")
    return default


def _ptap(text: str) -> bool:
    if text == "legacy_l3":
        raise SttError("legacy_l3 configured on stt tunnel that cannot carry L3 traffic; use legacy_l2")
    if text not in ("legacy_l2", "ptap"):
        raise SttError(f"unknown packet_type {_quote(text)}; give legacy_l2 or ptap")
    return text == "ptap"
