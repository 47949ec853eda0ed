"""Runs every check."""

from __future__ import annotations

import os
import time
from pathlib import Path

from ovs_stt.daemon.client import NoAnswerError, NoDaemonError, fetch_report
from ovs_stt.doctor import underlay, wide_keys
from ovs_stt.doctor.accelerator import check_accelerator, with_accelerators_drops
from ovs_stt.doctor.database import read_database
from ovs_stt.doctor.drops import add_drops
from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.doctor.firewall import check_firewall
from ovs_stt.doctor.forecast import forecast
from ovs_stt.doctor.peers import check_peers, find_peers
from ovs_stt.doctor.ports import check_ports
from ovs_stt.doctor.strays import check_strays
from ovs_stt.doctor.switch import check_switch
from ovs_stt.doctor.tunnel_offloads import check_tunnel_offloads
from ovs_stt.doctor.userspace import check_userspace
from ovs_stt.engine import claim
from ovs_stt.engine.spec import Address
from ovs_stt.errors import FaultCode, SttError


def examine(rundir: Path, peer: Address | None, watch_seconds: float) -> list[Finding]:
    try:
        before = fetch_report(rundir)
    except NoDaemonError:
        missing = _missing_daemon(rundir)
        return [missing, *(forecast() if missing.id == "no_daemon" else ())]
    except NoAnswerError as error:
        return [Finding(Level.ERROR, "daemon_fault", f"T{str(error)[1:]}.", "systemctl restart ovs-stt")]
    watch_end = time.monotonic() + watch_seconds
    _require_daemons_namespace(before["pid"])
    if not before["serves_ports"]:
        findings = [*_check_daemon(before), *check_accelerator(before, peer)]
        time.sleep(watch_seconds)
        return add_drops(findings, *map(with_accelerators_drops, (before, fetch_report(rundir))))

    links, database = underlay.read_links(), read_database(rundir)
    own_addresses = underlay.own_addresses(links)
    peers = find_peers(rundir, before, own_addresses, peer)
    in_use = {found.path["device"] for found in peers if found.path["device"]}
    devices = in_use or underlay.with_addresses(before["underlays"], links)
    findings = [
        *_check_daemon(before),
        *check_switch(rundir, before, database, links),
        *check_userspace(rundir, before, database),
        *wide_keys.check_wide_keys(before),
        *check_ports(before, own_addresses),
        *underlay.check_devices(devices, before, links),
        *check_tunnel_offloads(),
        *check_peers(rundir, peers, links),
        *check_accelerator(before, peer),
    ]

    # The counters never go back to zero, so only a rise shows that something is still wrong.
    time.sleep(max(0.0, watch_end - time.monotonic()))
    after = fetch_report(rundir)
    findings += check_firewall(after)
    unreached = {found.peer for found in findings if found.peer and found.level is Level.ERROR}
    # Without its flow port, every frame for a bridge is a stray, and a port for each key is no remedy.
    if all(found.id != "stt_port_missing" for found in findings):
        findings += check_strays(before, after, database, peer, unreached)
    return add_drops(findings, *map(with_accelerators_drops, (before, after)))


def _check_daemon(report: Report) -> list[Finding]:
    # Where a test frame has failed, `check_wide_keys` says more, and so does `check_firewall`.
    explained = () if all(target["works"] for target in report["wide_keys"]) else (FaultCode.WIDE_KEYS,)
    faults = [
        _explain_fault(code, message)
        for code, message in zip(report["fault_codes"], report["faults"], strict=True)
        if code not in explained and code != FaultCode.FIREWALL
    ]
    return faults or [passed(f"The daemon is running (version {report['version']}, pid {report['pid']}).")]


def _explain_fault(code: str, message: str) -> Finding:
    name, fix = "daemon_fault", "systemctl restart ovs-stt  # unless the message names another remedy"
    if code == FaultCode.WIDE_TUN_ID:
        name, fix = "wide_tun_id", "ovs-ofctl --strict del-flows BRIDGE MATCH  # then add it with the option"
    return Finding(Level.ERROR, name, f"The daemon reports: {message}.", fix)


def _missing_daemon(rundir: Path) -> Finding:
    if (pid := claim.holder()) is None:
        message = f"No daemon is running in {rundir}. If one uses another directory, set OVS_RUNDIR."
        fix = "systemctl start ovs-stt  # or, without the unit: ovs-stt run"
        return Finding(Level.ERROR, "no_daemon", message, fix)
    message = (
        f"A daemon is running (pid {pid}), but it has no files in {rundir}. If it uses another directory, "
        "set OVS_RUNDIR. If its files were removed, restart it."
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
