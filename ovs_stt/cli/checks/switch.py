"""Checks of Open vSwitch's own set-up."""

from __future__ import annotations

import contextlib
import errno
import shlex
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import ovs.jsonrpc
import ovs.poller
import ovs.stream
import ovs.timeval

from ovs_stt.cli.checks.finding import Finding, Level, passed
from ovs_stt.cli.checks.underlay import Link
from ovs_stt.vport.userspace.devices import ENGINE_END

_DATABASE_MILLISECONDS: Final = 10_000
_COLUMNS: Final = {
    "Open_vSwitch": ["other_config"],
    "Bridge": ["name", "datapath_type", "ports"],
    "Port": ["_uuid", "interfaces"],
    "Interface": ["_uuid", "name", "type"],
}
# Room for 16 and for 64 frames of 64 KB. The kernel's default has room for three.
_LEAST_BUFFER: Final = 1 << 20
_ADVISED_BUFFER: Final = 4 << 20

Row = Mapping[str, Any]


def check_switch(rundir: Path, report: Mapping[str, Any], links: Mapping[str, Link]) -> Iterator[Finding]:
    tables = _read_database(rundir)
    has_stt_rows = any(row["type"] == "stt" for row in tables.get("Interface", []))
    yield from _check_relay(rundir, report["ovs"]["switch_connected"], has_stt_rows)
    if not has_stt_rows:
        return
    in_userspace = False
    for bridge, interfaces in _bridges(tables):
        if any(interface["type"] == "stt" for interface in interfaces):
            in_userspace |= bridge["datapath_type"] == "netdev"
            yield from _check_mtus(bridge["name"], interfaces, links)
    if any(port["device"] == ENGINE_END for port in report["ports"]):
        yield from _check_carrier_exposure(tables, links)
    if in_userspace:
        yield _check_userspace_tso(dict(tables["Open_vSwitch"][0]["other_config"][1]))


def _check_relay(rundir: Path, connected: bool, has_stt_rows: bool) -> Iterator[Finding]:
    arguments = _switch_arguments(rundir)
    if connected:
        yield passed("ovs-vswitchd reads its database through the relay.")
    elif arguments is None and not has_stt_rows:
        yield passed("Open vSwitch is not in use.")
    elif arguments is None:
        message = "The database has STT ports, but ovs-vswitchd is not running."
        yield Finding(Level.ERROR, "switch_down", message, "systemctl start ovs-vswitchd")
    elif any(
        Path(word.removeprefix("unix:")).resolve() == (rundir / "stt.sock").resolve() for word in arguments
    ):
        message = (
            "ovs-vswitchd is pointed at the relay but is not connected. It tries every 8 seconds, "
            "and cannot connect while ovsdb-server is down."
        )
        yield Finding(Level.ERROR, "switch_disconnected", message, "systemctl start ovsdb-server")
    else:
        yield Finding(
            Level.ERROR,
            "relay_bypassed",
            "ovs-vswitchd bypasses the relay and reads its database directly, so no type=stt port can work.",
            f"ovs-stt install  # or start the switch as: ovs-vswitchd unix:{rundir}/stt.sock",
        )


def _switch_arguments(rundir: Path) -> list[str] | None:
    """The command line of the ovs-vswitchd that uses `rundir`, if one does."""
    pids = [path.name.split(".")[1] for path in rundir.glob("ovs-vswitchd.*.ctl")]
    with contextlib.suppress(OSError):
        pids.append((rundir / "ovs-vswitchd.pid").read_text().strip())
    for pid in pids:
        with contextlib.suppress(OSError):
            arguments = Path("/proc", pid, "cmdline").read_text(errors="replace").split("\0")
            if "ovs-vswitchd" in arguments[0]:
                return arguments
    return None


def _check_mtus(bridge: str, interfaces: list[Row], links: Mapping[str, Link]) -> Iterator[Finding]:
    # The bridge's own port follows the smallest MTU by itself.
    present = [row for row in interfaces if row["name"] in links and row["name"] != bridge]
    tenants = [links[row["name"]] for row in present if row["type"] != "stt"]
    widest = max(tenants, key=lambda link: link.mtu, default=None)
    for tunnel in (links[row["name"]] for row in present if row["type"] == "stt"):
        if widest and widest.mtu > tunnel.mtu:
            yield Finding(
                Level.WARNING,
                "port_mtu",
                f"MTU mismatch on bridge {bridge}: {widest.name} has {widest.mtu} but {tunnel.name} has "
                f"{tunnel.mtu}, so the switch drops the longer frames.",
                f"ovs-vsctl set interface {tunnel.name} mtu_request={widest.mtu}",
            )


def _check_carrier_exposure(tables: Mapping[str, list[Row]], links: Mapping[str, Link]) -> Iterator[Finding]:
    """An address on a port makes its bridge depend on guard flows. A link-local one is seldom worth that."""
    exposed: list[str] = []
    for bridge, interfaces in _bridges(tables):
        devices = [links[row["name"]] for row in interfaces if row["name"] in links]
        if bridge["datapath_type"] == "netdev" and not any(link.addresses for link in devices):
            exposed += (link.name for link in devices if link.has_link_local)
    if exposed:
        settings = " ".join(shlex.quote(f"net/ipv6/conf/{name}/disable_ipv6=1") for name in sorted(exposed))
        yield Finding(
            Level.NOTE,
            "carrier_exposed",
            f"The host has link-local addresses on the switch ports {', '.join(sorted(exposed))}, so "
            "only guard flows keep tenants from sending into a flow port. Deleting those opens a gap until "
            "the daemon has put them back.",
            f"sysctl -w {settings}",
        )


def _check_userspace_tso(other_config: Mapping[str, str]) -> Finding:
    if other_config.get("userspace-tso-enable") != "true":
        return Finding(
            Level.NOTE,
            "userspace_tso_off",
            "The userspace datapath hands STT one packet at a time. Fixed ports are faster with its TSO.",
            "ovs-vsctl set Open_vSwitch . other_config:userspace-tso-enable=true"
            " && systemctl restart ovs-vswitchd",
        )
    # The sysctl is not visible in every network namespace, but a new socket shows its value.
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sample:
        size = sample.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
    if size >= _LEAST_BUFFER:
        return passed("The userspace datapath has TSO, and room for its frames.")
    return Finding(
        Level.WARNING,
        "small_buffers",
        f"Socket buffers are small: net.core.rmem_default is {size} bytes, so the userspace datapath "
        "drops TSO frames under load.",
        f"sysctl -w net.core.rmem_default={_ADVISED_BUFFER} && systemctl restart ovs-vswitchd",
    )


def _bridges(tables: Mapping[str, list[Row]]) -> Iterator[tuple[Row, list[Row]]]:
    rows = {row["_uuid"][1]: row for row in (*tables["Port"], *tables["Interface"])}

    def follow(references: list[Any]) -> list[Row]:
        # OVSDB writes a set of one as its only member.
        return [rows[uuid] for _, uuid in (references[1] if references[0] == "set" else [references])]

    for bridge in tables["Bridge"]:
        yield bridge, [row for port in follow(bridge["ports"]) for row in follow(port["interfaces"])]


def _read_database(rundir: Path) -> dict[str, list[Row]]:
    """Empty where no database answers."""
    error, stream = ovs.stream.Stream.open_block(
        ovs.stream.Stream.open(f"unix:{rundir}/db.sock"), _DATABASE_MILLISECONDS
    )
    if error:
        return {}
    selects = [{"op": "select", "table": name, "where": [], "columns": _COLUMNS[name]} for name in _COLUMNS]
    deadline = ovs.timeval.msec() + _DATABASE_MILLISECONDS
    with contextlib.closing(ovs.jsonrpc.Connection(stream)) as connection:
        connection.send(ovs.jsonrpc.Message.create_request("transact", ["Open_vSwitch", *selects]))
        error, reply = connection.recv()
        while error == errno.EAGAIN and ovs.timeval.msec() < deadline:
            poller = ovs.poller.Poller()
            connection.recv_wait(poller)
            poller.timer_wait_until(deadline)
            poller.block()
            error, reply = connection.recv()
    if error or not reply.result:
        return {}
    return {name: result["rows"] for name, result in zip(_COLUMNS, reply.result, strict=True)}
