"""Gives the bridge its STT port, its settings and its controllers."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from ovs_stt.daemon.client import fetch_report
from ovs_stt.doctor.database import read_database
from ovs_stt.doctor.underlay import read_links, with_addresses
from ovs_stt.errors import SttError
from ovs_stt.install.join.database import (
    ROOT,
    Row,
    apply,
    insert,
    mutate,
    new,
    select,
    select_controllers,
    update,
)
from ovs_stt.install.join.membership import Membership
from ovs_stt.linux.sockets import is_device_name
from ovs_stt.linux.vports import has_kernel_datapath
from ovs_stt.ovs.bridge_flows import CONTROLLER_FLOW, count_flows
from ovs_stt.ovs.values import mapping, members, uuids

# A switch that has just lost the daemon tries again within 8 s.
_CONNECT_SECONDS: Final = 10


def join(rundir: Path, wanted: Membership, say: Callable[[str], None]) -> bool:
    """Changes nothing if it fails. Returns whether the bridge had the controller's flows already."""
    bridge = next(iter(select(rundir, "Bridge", wanted.bridge)), None)
    had_flows = False
    with suppress(OSError):
        had_flows = count_flows(rundir, wanted.bridge, CONTROLLER_FLOW) != [0]
    _check_host(rundir, wanted)
    if bridge:
        _check_bridge(rundir, wanted, bridge, had_flows)
    bridge = _add_missing(rundir, wanted, bridge, say)
    before = select_controllers(rundir, wanted.bridge)
    apply(rundir, *_settings(wanted, bridge, before))
    for target in sorted(before.keys() - select_controllers(rundir, wanted.bridge).keys()):
        say(f"Removed the controller {target}.")
    say(f"Bridge {wanted.bridge} is set up for the controller at {' and '.join(map(str, wanted.targets))}.")
    return had_flows


def _check_host(rundir: Path, wanted: Membership) -> None:
    for name in (wanted.bridge, wanted.stt_port):
        if not (name.isascii() and is_device_name(name)):
            raise SttError(f"{name!r} cannot name a device; use up to 15 letters, digits and dashes")
    if wanted.bridge == wanted.stt_port:
        raise SttError("the bridge and the STT port need different names")
    deadline = time.monotonic() + _CONNECT_SECONDS
    while not fetch_report(rundir)["ovs"]["switch_connected"]:
        if time.monotonic() > deadline:
            raise SttError("ovs-vswitchd is not connected to the daemon; `ovs-stt doctor` says why")
        time.sleep(0.2)
    if wanted.certificates:
        wanted.certificates.check()
    elif any(target.method == "ssl" for target in wanted.targets) and not select(rundir, "SSL"):
        raise SttError("the switch has no certificate; give --private-key, --certificate and --ca-cert")


def _check_bridge(rundir: Path, wanted: Membership, bridge: Row, is_ours: bool) -> None:
    """A bridge loses all its flows to its first controller, and ours connects only tenants."""
    name, datapath = wanted.bridge, bridge["datapath_type"] or "system"
    if wanted.datapath not in (None, datapath):
        raise SttError(f"bridge {name} exists, on the datapath {datapath}; leave out --datapath")
    if is_ours:
        return
    database = read_database(rundir)
    if name in database.ovn_bridges.values():
        raise SttError(f"bridge {name} is OVN's; name another with --bridge")
    (own,) = (each for each in database.bridges if each.name == name)
    is_joined = {each.target for each in own.controllers} & set(map(str, wanted.targets))
    internal = [row["name"] for row in select(rundir, "Interface") if row["type"] == "internal"]
    if not is_joined and (used := with_addresses(set(internal) & set(own.interfaces), read_links())):
        raise SttError(
            f"this host has an address on {', '.join(sorted(used))}, which the controller would cut off; "
            f"remove the address, or name another bridge than {name} with --bridge"
        )


def _add_missing(rundir: Path, wanted: Membership, bridge: Row | None, say: Callable[[str], None]) -> Row:
    """Makes the bridge and the STT port, and removes them again if the switch refuses either."""
    name, where = wanted.bridge, [["name", "==", wanted.bridge]]
    has_port = _has_stt_port(rundir, wanted, bridge)
    operations = [] if has_port else _port(wanted.stt_port, "stt")
    datapath = bridge["datapath_type"] if bridge else wanted.datapath or _choose_datapath(rundir)
    if not bridge:
        if select(rundir, "Interface", name) or name in read_links():
            raise SttError(f"a port or device is called {name} already; name another bridge with --bridge")
        ports = ["set", [new("stt_port"), new("internal_port")]]
        operations += _port(name, "internal")
        operations += [
            insert("Bridge", "bridge", name=name, datapath_type=datapath, fail_mode="secure", ports=ports),
            mutate(ROOT, [], ["bridges", "insert", new("bridge")]),
        ]
    elif not has_port:
        operations.append(mutate("Bridge", where, ["ports", "insert", new("stt_port")]))
    apply(rundir, *operations)
    (made,), (port,) = select(rundir, "Bridge", name), select(rundir, "Interface", wanted.stt_port)
    error = next(iter(members(port["error"])), None)
    if error or not members(made["datapath_id"]):
        if not bridge:
            apply(rundir, mutate(ROOT, [], ["bridges", "delete", made["_uuid"]]))
        elif not has_port:
            (row,) = select(rundir, "Port", wanted.stt_port)
            apply(rundir, mutate("Bridge", where, ["ports", "delete", row["_uuid"]]))
        raise SttError(
            f"the switch refuses the STT port: {error}"
            if error
            else f"ovs-vswitchd cannot run bridge {name}; see its log, or choose another --datapath"
        )
    if not bridge:
        say(f"Made bridge {name}, on the {'kernel' if datapath == 'system' else 'userspace'} datapath.")
    if not has_port:
        say(f"Added the STT port {wanted.stt_port}.")
    return made


def _port(name: str, kind: str) -> list[Row]:
    return [
        insert("Interface", kind, name=name, type=kind),
        insert("Port", f"{kind}_port", name=name, interfaces=new(kind)),
    ]


def _has_stt_port(rundir: Path, wanted: Membership, bridge: Row | None) -> bool:
    name = wanted.stt_port
    rows = select(rundir, "Interface", name)
    if not rows:
        return False
    ports = {port["_uuid"][1] for port in select(rundir, "Port", name)}
    options = mapping(rows[0]["options"]) or {"remote_ip": "flow", "key": "flow"}
    chosen = {
        options.get("remote_ip"),
        *(options.get(key, options.get("key")) for key in ("in_key", "out_key")),
    }
    if not bridge or ports.isdisjoint(uuids(bridge["ports"])):
        fault = "belongs to another bridge"
    elif rows[0]["type"] != "stt" or chosen != {"flow"}:
        fault = "is not an STT port that leaves the peer and the key to flows"
    else:
        return True
    raise SttError(
        f"port {name} {fault}; remove it with `ovs-vsctl del-port {name}`, or choose another name "
        "with --stt-port and the host's `stt_port` in the controller's file"
    )


def _choose_datapath(rundir: Path) -> str:
    in_use = {row["datapath_type"] for row in select(rundir, "Bridge")}
    return "system" if in_use != {"netdev"} and has_kernel_datapath() else "netdev"


def _settings(wanted: Membership, bridge: Row, present: dict[str, Row]) -> Iterator[Row]:
    """In one transaction, since a bridge that is left without a controller for a moment loses its flows."""
    where = [["_uuid", "==", bridge["_uuid"]]]
    if wanted.certificates:
        yield insert(
            "SSL", "ssl", **{name: str(path) for name, path in wanted.certificates._asdict().items()}
        )
        yield update(ROOT, [], ssl=new("ssl"))
    # A listener, such as ptcp:, is for the operator's own tools.
    controllers = [row["_uuid"] for target, row in present.items() if target.startswith("p")]
    # The backoff finds a restarted controller within a second.
    columns = {"connection_mode": "out-of-band", "max_backoff": 1000}
    for number, target in enumerate(map(str, wanted.targets)):
        if target in present:
            yield update("Controller", [["_uuid", "==", present[target]["_uuid"]]], **columns)
        else:
            yield insert("Controller", f"controller{number}", target=target, **columns)
        controllers.append(present[target]["_uuid"] if target in present else new(f"controller{number}"))
    # Otherwise the switch may choose another dpid, and so reconnect, whenever a port comes or goes.
    settings = mapping(bridge["other_config"])
    dpid = wanted.dpid or int(next(iter(members(bridge["datapath_id"]))), 16)
    settings["datapath-id"] = f"{dpid:016x}"
    protocols = members(bridge["protocols"])
    yield update(
        "Bridge",
        where,
        fail_mode="secure",
        controller=["set", controllers],
        other_config=["map", list(settings.items())],
        protocols=["set", sorted({*protocols, "OpenFlow13"}) if protocols else []],
    )
