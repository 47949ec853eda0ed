"""Explains frames that matched no port, by finding the port that was probably meant."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Final

from ovs_stt.doctor.database import Database
from ovs_stt.doctor.finding import Finding, Level, Port, Report
from ovs_stt.doctor.port_commands import add_port, change_port
from ovs_stt.engine.spec import Address

_PORTS_NAMED: Final = 4

Stray = Mapping[str, Any]


def check_strays(
    before: Report, after: Report, database: Database, peer: Address | None, unreached: Collection[str]
) -> Iterator[Finding]:
    """`unreached` are the peers that failed their probes."""
    received = {port["name"]: port["counters"]["rx_packets"] for port in before["ports"]}
    # A port that receives is right as it is, and changing it would cut its tenant off.
    idle = [
        port for port in after["ports"] if port["counters"]["rx_packets"] == received.get(port["name"], 0)
    ]
    for stray in after["strays"]:
        if peer is not None and stray["remote"] != str(peer):
            continue
        name, advice, fix, changed = _explain(stray, after["ports"], idle, database, unreached)
        message = (
            f"Key {_spell(stray['key'])} from {stray['remote']} matches no port. "
            f"Frames dropped lately: {stray['frames']}. {advice}"
        )
        if changed and changed["owner"] == "link":
            message += " A device that is made anew needs its addresses and MTU again."
        if stray in before["strays"]:
            message += " If you have just corrected the other end, this clears in 2 minutes."
        yield Finding(Level.ERROR, name, message, fix)


def _explain(
    stray: Stray, ports: Sequence[Port], idle: Sequence[Port], database: Database, unreached: Collection[str]
) -> tuple[str, str, str, Port | None]:
    """The finding's name, the advice, the fix, and the port that the fix changes."""
    remote, local, key = stray["remote"], stray["local"], stray["key"]
    if misaddressed := _differing_in("local", stray, idle):
        port = misaddressed[0]
        advice = (
            f"They are sent to our address {local}, but port {port['name']} has local_ip {port['local']}."
        )
        return "wrong_local_ip", advice, change_port(port, local_ip=local), port

    near = _differing_in("in_key", stray, ports)
    if not near and (elsewhere := _differing_in("remote", stray, idle)):
        port = _likeliest(elsewhere) or elsewhere[0]
        if port["remote"] in unreached:
            advice = (
                f"Port {port['name']} has that key, but its peer {port['remote']} does not answer. "
                f"If {remote} is the host that you meant, correct remote_ip."
            )
            return "unknown_key", advice, change_port(port, remote_ip=remote), port
        advice = (
            f"Port {port['name']} has that key, but its peer is {port['remote']}. If both addresses are one "
            "host's, set local_ip there. If not, add a port here."
        )
        fix = change_port({**port, "name": "PORT", "remote": local}, local_ip=port["remote"])
        return "unknown_key", advice, f"{fix}  # on {remote}", port

    expected = ", ".join(f"{port['name']} expects {_spell(port['in_key'])}" for port in near[:_PORTS_NAMED])
    if suspects := _differing_in("in_key", stray, idle):
        port = _likeliest(suspects) or {**suspects[0], "name": "PORT"}
        advice = (
            f"Port {expected}. Change a key only if the tenant is the same. For another tenant, add a port."
        )
        fix = change_port(port, **dict.fromkeys(_key_options(port, database), key))
        return "unknown_key", advice, fix, port

    bridges = [bridge.name for bridge in database.bridges if bridge.stt_ports]
    owner = near[0]["owner"] if near else "ovs" if bridges else "link"
    fix = add_port(owner, remote, key, stray["dst_port"], bridges[0] if len(bridges) == 1 else "BRIDGE")
    return "unknown_key", "Add a port for them, or remove the port on the peer.", fix, None


def _spell(key: str) -> str:
    """We cannot know in which base the operator wrote it."""
    return f"{int(key, 16)} ({key})"


def _differing_in(field: str, stray: Stray, ports: Sequence[Port]) -> list[Port]:
    """The ports that would take the frames, were it not for this one field."""
    wanted = {name: stray[name] for name in ("remote", "local", "dst_port")} | {"in_key": stray["key"]}
    return [
        port
        for port in ports
        if [name for name, value in wanted.items() if port[name] not in (value, "flow", None)] == [field]
    ]


def _likeliest(ports: Sequence[Port]) -> Port | None:
    """The only one, or else the only one that has never received."""
    unused = [port for port in ports if not port["counters"]["rx_packets"]]
    return next((choice[0] for choice in (ports, unused) if len(choice) == 1), None)


def _key_options(port: Port, database: Database) -> list[str]:
    """`in_key` and `out_key` override `key`. A port that uses one key both ways goes on doing so."""
    bridge = database.bridge_of(port["name"])
    if not bridge or bridge.stt_ports[port["name"]].keys().isdisjoint({"in_key", "out_key"}):
        return ["key"]
    return ["in_key", "out_key"] if port["in_key"] == port["out_key"] else ["in_key"]
