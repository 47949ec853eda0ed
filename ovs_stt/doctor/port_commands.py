"""The commands that add or change a port, with the tool that owns it: ovs-vsctl or `ovs-stt link`."""

from __future__ import annotations

import shlex
from typing import Final

from ovs_stt.doctor.finding import Port
from ovs_stt.engine.spec import DEFAULT_DST_PORT

# Each keyword of `ovs-stt link add`, the port's field for it, and the default.
_LINK_KEYWORDS: Final = {
    "remote": ("remote", "flow"),
    "local": ("local", None),
    "key": ("in_key", "flow"),
    "dstport": ("dst_port", DEFAULT_DST_PORT),
    "ttl": ("ttl", 64),
    "tos": ("tos", 0),
}
_FIELDS: Final = {"remote_ip": "remote", "local_ip": "local", "key": "in_key"}


def add_port(owner: str, remote: str, key: str, dst_port: int, bridge: str = "BRIDGE") -> str:
    unusual = dst_port != DEFAULT_DST_PORT
    if owner == "ovs":
        options = f"options:remote_ip={remote} options:key={key}" + f" options:dst_port={dst_port}" * unusual
        return f"ovs-vsctl add-port {shlex.quote(bridge)} NAME -- set interface NAME type=stt {options}"
    ends = "external" if key == "flow" else f"remote {remote} key {key}"
    return f"ovs-stt link add NAME {ends}" + f" dstport {dst_port}" * unusual


def change_port(port: Port, **options: str | None) -> str:
    """None removes an option. A `link` device cannot be changed, so it is made anew."""
    name = shlex.quote(port["name"])
    if port["owner"] == "ovs":
        changes = (
            f"set interface {name} options:{option}={value}"
            if value
            else f"remove interface {name} options {option}"
            for option, value in options.items()
        )
        return f"ovs-vsctl {' -- '.join(changes)}"
    port = {**port, **{_FIELDS[option]: value for option, value in options.items()}}
    words = ["external"] if port["remote"] == "flow" else []
    words += (
        f"{word} {port[field]}" for word, (field, usual) in _LINK_KEYWORDS.items() if port[field] != usual
    )
    words += ["local_bypass"] * port["local_bypass"]
    return f"ovs-stt link del {name} && ovs-stt link add {name} {' '.join(words)}"
