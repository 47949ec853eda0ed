"""Reads the words of `ovs-stt link add`.

Values are spelled as in an Open vSwitch port's options. Where the switch would warn and use a
default, we refuse: someone is at the keyboard to correct it.
"""

from __future__ import annotations

import difflib
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from ovs_stt.engine.spec import MetadataBacking, PortSpec
from ovs_stt.errors import SttError
from ovs_stt.relay.options import parse_options

OWNER: Final = "link"

# Each keyword that takes a value: the port option that it stands for, and what to give it.
_KEYWORDS: Final = {
    "remote": ("remote_ip", "the peer's unicast IPv4 or IPv6 address"),
    "local": ("local_ip", "an IPv4 or IPv6 address of this host"),
    "key": ("key", "a number of at most 64 bits: decimal, hexadecimal after 0x, or octal after 0"),
    "dstport": ("dst_port", "a decimal number from 1 to 65535"),
    "ttl": ("ttl", "a decimal number from 1 to 255, or inherit"),
    "tos": ("tos", "a multiple of 4 up to 252 (the two low bits are ECN), or inherit"),
    "local_bypass": ("local_bypass", "true or false"),
}
_SYNONYMS: Final = {option: keyword for keyword, (option, _) in _KEYWORDS.items()}
_EXTERNAL: Final = "external"


def parse_link(name: str, words: Sequence[str]) -> PortSpec:
    given = _pair_up(words)
    external = given.pop(_EXTERNAL, None) is not None
    for keyword, value in given.items():
        _check_value(keyword, value)
    for keyword in ("remote", "key"):
        if external and keyword in given:
            raise SttError(f"'external' takes the peer and the key from each packet: leave out '{keyword}'")
        if not external and keyword not in given:
            raise SttError(f"'{keyword}' is missing: write `ovs-stt link add NAME remote IP key N`")
    if not external and "local" in given and (":" in given["local"]) != (":" in given["remote"]):
        raise SttError("'remote' and 'local' must both be IPv4, or both IPv6")

    options = {_KEYWORDS[keyword][0]: value for keyword, value in given.items()}
    spec = parse_options(name, {"remote_ip": "flow", "key": "flow"} | options).spec
    attachment = MetadataBacking(name, create=True) if external else spec.attachment
    return replace(spec, owner=OWNER, attachment=attachment)


def _pair_up(words: Sequence[str]) -> dict[str, str]:
    given: dict[str, str] = {}
    rest = deque(words)
    while rest:
        keyword, equals, value = rest.popleft().removeprefix("options:").partition("=")
        keyword = _SYNONYMS.get(keyword, keyword)
        if keyword not in _KEYWORDS and keyword != _EXTERNAL:
            raise _unknown_keyword(keyword)
        if keyword in given:
            raise SttError(f"'{keyword}' is given twice: leave one out")
        if keyword == _EXTERNAL:
            if equals:
                raise SttError("'external' takes no value")
        elif keyword == "local_bypass" and not equals:
            value = rest.popleft() if rest and rest[0] in ("true", "false") else "true"
        elif not equals:
            if not rest:
                raise SttError(f"'{keyword}' needs a value: give {_KEYWORDS[keyword][1]}")
            value = rest.popleft()
        given[keyword] = value
    return given


def _unknown_keyword(keyword: str) -> SttError:
    known = [*_KEYWORDS, _EXTERNAL]
    nearest = difflib.get_close_matches(keyword, known, n=1)
    hint = f"did you mean '{nearest[0]}'?" if nearest else f"the keywords are {', '.join(known)}"
    return SttError(f"unknown keyword {keyword!r}: {hint}")


def _check_value(keyword: str, value: str) -> None:
    option, wanted = _KEYWORDS[keyword]
    if value == "flow":
        raise SttError(f"'{keyword}' cannot be 'flow': for that, write `ovs-stt link add NAME external`")
    try:
        lenient = bool(parse_options("", {"remote_ip": "flow", option: value}).warnings)
    except SttError:
        lenient = True
    # The switch silently wraps a negative key round, and reads TTL 0 as 64, which ip-link reads as inherit.
    if lenient or not value or "-" in value or (keyword == "ttl" and not value.strip("+0 ")):
        raise SttError(f"bad {keyword} {value!r}: give {wanted}")
