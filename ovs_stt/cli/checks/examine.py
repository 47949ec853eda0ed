"""Runs every check."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ovs_stt.cli.checks import ports, underlay
from ovs_stt.cli.checks.finding import Finding, Level, passed
from ovs_stt.cli.checks.peers import check_peers, find_peers
from ovs_stt.cli.checks.switch import check_switch
from ovs_stt.cli.client import NoDaemonError, fetch_report
from ovs_stt.engine import claim
from ovs_stt.engine.spec import Address
from ovs_stt.errors import SttError


def examine(rundir: Path, peer: Address | None) -> Iterator[Finding]:
    try:
        before = fetch_report(rundir)
    except NoDaemonError:
        yield _missing_daemon(rundir)
        return
    _require_daemons_namespace(before["pid"])
    for fault in before["faults"]:
        yield Finding(Level.ERROR, "daemon_fault", f"In the daemon, {fault}.", "systemctl restart ovs-stt")
    if not before["faults"]:
        yield passed(f"The daemon is running (version {before['version']}, pid {before['pid']}).")

    links = underlay.read_links()
    peers = find_peers(rundir, before, peer)
    yield from check_switch(rundir, before, links)
    yield from ports.check_ports(before)
    in_use = {found.path["device"] for found in peers if found.path["device"]}
    yield from underlay.check_devices(in_use or underlay.with_addresses(before["underlays"], links), links)
    yield from check_peers(rundir, peers, links)
    # Last, so that the counters cover the time spent probing.
    yield from ports.check_drops(before, fetch_report(rundir), peer)


def _missing_daemon(rundir: Path) -> Finding:
    if (pid := claim.holder()) is None:
        message = f"No daemon is running in {rundir}. If one uses another directory, set OVS_RUNDIR."
        fix = "systemctl start ovs-stt  # or, without the unit: ovs-stt run"
        return Finding(Level.ERROR, "no_daemon", message, fix)
    message = (
        f"A daemon is running (pid {pid}), but has no files in {rundir}. Either they were removed, or it "
        "uses another directory: then set OVS_RUNDIR."
    )
    return Finding(Level.ERROR, "daemon_fault", message, "systemctl restart ovs-stt")


def _require_daemons_namespace(pid: int) -> None:
    try:
        same = os.path.samefile("/proc/self/ns/net", f"/proc/{pid}/ns/net")
    except OSError:  # The daemon has a PID namespace of its own.
        return
    if not same:
        raise SttError(
            f"the daemon is in another network namespace: run `nsenter --net -t {pid} ovs-stt doctor`"
        )
