"""Keeps each port's specification in a BPF map, as JSON, for the next daemon.

There it lasts exactly as long as the devices and programs that it describes; a file could outlive them
or be lost before them.
"""

from __future__ import annotations

import dataclasses
import enum
import json
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, Final

from ovs_stt.engine.spec import FLOW, INHERIT, Device, GeneveBacking, MetadataBacking, PortSpec
from ovs_stt.engine.tables.layout import INDEX
from ovs_stt.errors import SttError
from ovs_stt.linux.libbpf import Map

_ATTACHMENTS: Final = {"device": Device, "metadata": MetadataBacking, "geneve": GeneveBacking}
_KINDS: Final = {cls: kind for kind, cls in _ATTACHMENTS.items()}
_WORDS: Final = {FLOW.value: FLOW, INHERIT.value: INHERIT}
# Stored records may still have these.
_RETIRED_FIELDS: Final = {"keep_destination"}
_TYPED_FIELDS: Final = {"remote", "local", "in_key", "out_key", "tos", "ttl", "switch_ipv4", "switch_ipv6"}


def _to_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, IPv4Address | IPv6Address):
        return str(value)
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return fields | {"kind": _KINDS[type(value)]} if type(value) in _KINDS else fields


def _from_json(fields: dict[str, Any]) -> Any:
    for name in _TYPED_FIELDS & fields.keys():
        if isinstance(fields[name], str):
            fields[name] = _WORDS.get(fields[name]) or ip_address(fields[name])
    cls = _ATTACHMENTS.get(fields.pop("kind", None), PortSpec)
    kept = {name: value for name, value in fields.items() if name not in _RETIRED_FIELDS}
    if unknown := kept.keys() - {field.name for field in dataclasses.fields(cls)}:
        raise SttError(
            f"a later version of ovs-stt left a port with the setting {min(unknown)!r}: "
            "run that version, or remove its ports with `ovs-stt cleanup`"
        )
    return cls(**kept)


def encode(spec: PortSpec) -> bytes:
    return json.dumps(spec, default=_to_json, separators=(",", ":")).encode()


def decode(record: bytes) -> PortSpec:
    spec: PortSpec = json.loads(record.rstrip(b"\0"), object_hook=_from_json)
    return spec


def save(records: Map, slot: int, spec: PortSpec) -> None:
    record = encode(spec)
    if len(record) > records.value_size:
        raise SttError(f"the port's name is {len(spec.name)} characters long: choose a shorter one")
    records.put(INDEX.pack(slot), record.ljust(records.value_size, b"\0"))


def load(records: Map) -> dict[int, PortSpec]:
    return {INDEX.unpack(slot)[0]: decode(record) for slot, record in records.items()}


def created_devices(records: Map) -> set[str]:
    """The metadata devices that the engine made. Unlike `load`, it accepts fields that it does not know."""
    attachments = (json.loads(record.rstrip(b"\0"))["attachment"] for _, record in records.items())
    return {each["name"] for each in attachments if each.get("create")}
