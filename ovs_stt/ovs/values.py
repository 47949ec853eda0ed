"""Decodes the columns of OVSDB rows from their JSON form (RFC 7047, section 5.1)."""

from __future__ import annotations

from ovs_stt.ovs.jsonrpc import Json


def members(datum: Json) -> list[Json]:
    """The elements of a set. OVSDB writes a set of one as the bare element."""
    return list(datum[1]) if isinstance(datum, list) and datum[0] == "set" else [datum]


def uuids(datum: Json) -> list[str]:
    """The rows that a set of references names."""
    return [uuid for _, uuid in members(datum)]


def mapping(datum: Json) -> dict[str, str]:
    """A map of strings, such as `options`."""
    return dict(datum[1])
