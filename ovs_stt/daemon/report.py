"""The daemon's state as JSON. `show`, `doctor` and the metrics all read this one form."""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Final

from ovs_stt import __version__
from ovs_stt.engine.spec import Address, Device, Flow, Inherit
from ovs_stt.engine.status import EngineStatus, PathStatus, PeerStatus, PortStatus, RefusedSender, Stray
from ovs_stt.errors import Fault

# Rises when a field goes or changes its meaning, not when one is added.
FORMAT: Final = 1


def build_report(
    status: EngineStatus,
    ovs: dict[str, Any],
    faults: list[Fault],
    accelerator: dict[str, Any] | None = None,
    serves_ports: bool = True,
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "version": __version__,
        "pid": os.getpid(),
        "faults": [fault.message for fault in faults],
        "fault_codes": [fault.code for fault in faults],
        "serves_ports": serves_ports,
        "underlays": status.underlays,
        "allow": status.allow,
        "ports": [_describe_port(port) for port in sorted(status.ports, key=lambda port: port.spec.name)],
        "paths": [describe_path(path) for path in status.paths],
        "peers": [
            vars(peer) | {"remote": str(peer.remote)} for peer in sorted(status.peers, key=_by_address)
        ],
        "tcx": status.tcx,
        "wide_keys": [vars(target) for target in status.wide_keys],
        "counters": status.counters,
        "drops": status.drops,
        "strays": [_describe_stray(stray) for stray in status.strays],
        "refused_senders": [_describe_refused(sender) for sender in status.refused_senders],
        "ovs": ovs,
        "accelerator": accelerator,
    }


def port_problem(port: Mapping[str, Any]) -> str | None:
    """Why a port of the report can carry no traffic."""
    path = port["path"]
    if not port["attached"]:
        return f"down: device {port['device']} is down or missing"
    if path and (path["problem"] or not path["carrier_up"]):
        return "down: " + (path["problem"] or f"{path['device']} has no link")
    return None


def describe_path(path: PathStatus) -> dict[str, Any]:
    return vars(path) | {"remote": _address(path.remote), "local": _address(path.local)}


def _describe_port(port: PortStatus) -> dict[str, Any]:
    spec = port.spec
    return {
        "name": spec.name,
        "owner": spec.owner,
        "kind": "fixed" if isinstance(spec.attachment, Device) else "flow",
        "device": spec.attachment.name,
        "attached": port.attached,
        "remote": _address(spec.remote),
        "local": _address(spec.local),
        "in_key": _key(spec.in_key),
        "out_key": _key(spec.out_key),
        "dst_port": spec.dst_port,
        "tos": _number(spec.tos),
        "ttl": _number(spec.ttl),
        "dont_fragment": spec.dont_fragment,
        "mark": spec.mark,
        "local_bypass": spec.local_bypass,
        "path": describe_path(port.path) if port.path else None,
        "counters": asdict(port.counters),
    }


def _by_address(peer: PeerStatus) -> tuple[int, int]:
    return peer.remote.version, int(peer.remote)


def _describe_stray(stray: Stray) -> dict[str, Any]:
    return vars(stray) | {"remote": str(stray.remote), "local": str(stray.local), "key": _key(stray.key)}


def _describe_refused(sender: RefusedSender) -> dict[str, Any]:
    return vars(sender) | {"remote": str(sender.remote), "local": str(sender.local)}


def _address(address: Address | Flow | None) -> str | None:
    if address is None:
        return None
    return address.value if isinstance(address, Flow) else str(address)


def _key(key: int | Flow) -> str:
    # Text, since jq and JavaScript round numbers above 2**53, and would show one tenant's key as another's.
    return key.value if isinstance(key, Flow) else hex(key)


def _number(value: int | Inherit) -> int | str:
    return value.value if isinstance(value, enum.Enum) else value
