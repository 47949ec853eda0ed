"""Describes what a program may rely on in whichever ovs_stt is imported.

`released_surface.json` is this script's output for version 0.1.0.
"""

import argparse
import enum
import inspect
import json
import re
from ipaddress import ip_address

from ovs_stt import protocol
from ovs_stt.bench.rows import ALL_ROWS
from ovs_stt.cli.main import COMMANDS, build_parser
from ovs_stt.engine.spec import FLOW, INHERIT, GeneveBacking, PortSpec
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.drops import COUNTERS, DROP_CODES
from ovs_stt.engine.tables.port_tables import Endpoint, Port


def parameters(function):
    """As in a `def`, without the types."""
    own = inspect.signature(function).parameters.values()
    return ["*" * (each.kind is each.KEYWORD_ONLY) + str(each.replace(annotation=each.empty)) for each in own]


def describe(name, value):
    if inspect.isfunction(value) or inspect.ismethod(value):
        return {name: parameters(value)}
    if isinstance(value, dict):
        return {f"{name}[{key}]": None for key in value}
    if isinstance(value, enum.Enum | int):
        return {name: getattr(value, "value", value)}
    return describe_class(name, value) if inspect.isclass(value) else {name: None}


def describe_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.startswith("ovs_stt")]
    members = {
        member
        for base in own
        for member in (
            *vars(base),
            *inspect.get_annotations(base),
            *re.findall(r"self\.(\w+)(?:: [^=\n]+)? = ", inspect.getsource(base)),
        )
        if not member.startswith("_") or member in ("__enter__", "__exit__")
    }
    is_inherited = issubclass(cls, enum.Enum) or cls.__init__ is Exception.__init__
    found = {name: None if is_inherited else parameters(cls)}
    for member in sorted(members):
        found |= describe(f"{name}.{member}", getattr(cls, member, None))
    return found


def python_names():
    found = {}
    for name in protocol.__all__:
        found |= describe(f"ovs_stt.protocol.{name}", getattr(protocol, name))
    return found


def command_line(parser=None):

    parser, found = parser or build_parser(COMMANDS), {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                found |= command_line(command)
            continue
        for word in action.option_strings or [action.dest]:
            found[f"{parser.prog} {word}"] = "flag" if action.nargs == 0 else "value"
            found |= {f"{parser.prog} {word} {choice}": None for choice in action.choices or ()}
    return found


def stored_bytes():
    """Entries of the tables that one daemon leaves for the next, with a different value in each field."""

    remote, local, third, fourth = map(ip_address, ("2001:db8::1", "2001:db8::2", "192.0.2.3", "2001:db8::4"))
    backing = GeneveBacking("c_sys", 11, "02:00:00:00:00:0c", third, fourth)
    spec = PortSpec("p", "ovs", backing, remote, local, FLOW, 7, 6, 8, INHERIT, mark=5, local_bypass=True)
    entries = {
        "port": Port(spec, 9, Endpoint(ifindex=13, mtu=14)).packed,
        "match": layout.Match(remote, local, 7, 6, 10).pack(),
        "path key": layout.PathKey(remote, local, 5, 6).pack(),
        "path": layout.PATH.pack(local.packed, fourth.packed, 1, 2, 3, 4),
        "sender key": layout.SenderKey(remote, local, 3).pack(),
        "sender": layout.SENDER.pack(3),
    }
    return (
        {f"entry {name}": packed.hex() for name, packed in entries.items()}
        | {f"counter {name}": number for number, name in enumerate(COUNTERS)}
        | {f"drop {name}": code for name, code in DROP_CODES.items()}
    )


def surface():

    rows = {f"ovs-stt bench {row.name}": None for row in ALL_ROWS}
    return python_names() | command_line() | rows | stored_bytes()


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
