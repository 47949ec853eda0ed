"""The reports, for people."""

from __future__ import annotations

from collections.abc import Iterator

from .policy.preview import describe_entry
from .policy.problems import name_some
from .policy.report import Report


def config_lines(report: Report) -> Iterator[str]:
    yield f"listen {'ssl' if report['tls'] else 'tcp'}:{report['listen']}"
    if report["status"]:
        yield f"status http://{report['status']}/status"
    for host in report["hosts"]:
        dpid = host["dpid"] or ("from the database" if host["ovsdb"] else "any")
        database = f", database {host['ovsdb']}" if host["ovsdb"] else ""
        tunnel = f"address {host['address']}, STT port {host['stt_port']}"
        sources = f", connects from {' or '.join(host['connects_from'])}" if host["connects_from"] else ""
        yield f"host {host['name']}: dpid {dpid}, {tunnel}{database}{sources}"
    for network in report["networks"]:
        ports = [*map(describe_entry, network["ports"]), *(["any with its label"] if network["join"] else [])]
        key = f"{int(network['key'], 16)} ({network['key']})"
        security = ", port security" if network["port_security"] else ""
        yield f"network {network['name']}: key {key}{security}, ports {', '.join(ports) or 'none'}"
    yield from _warnings(report)
    yield "The file is valid."


def is_healthy(report: Report) -> bool:
    return not report["reload_error"] and not any(switch["problems"] for switch in report["switches"])


def status_lines(report: Report) -> Iterator[str]:
    hosts = [["HOST", "DPID", "STATE", "DATABASE", "TUNNELS UP", "PORTS", "FLOWS", "PROBLEMS"]]
    ports: dict[str, list[tuple[str, Report]]] = {network["name"]: [] for network in report["networks"]}
    for switch in report["switches"]:
        is_connected = switch["connected"]
        tunnels = f"{switch['tunnels'] - len(switch['tunnels_down'])} of {switch['tunnels']}"
        hosts.append(
            [
                switch["host"] or "-",
                switch["dpid"] or "-",
                "in sync" if switch["in_sync"] else "not in sync" if is_connected else "not connected",
                {True: "connected", False: "lost", None: "-"}[switch["database_connected"]],
                *(
                    str(cell) if is_connected else "-"
                    for cell in (tunnels, len(switch["ports"]), switch["flows"])
                ),
                str(len(switch["problems"])),
            ]
        )
        for port in switch["ports"]:
            ports.setdefault(port["network"], []).append((switch["host"], port))
    networks = [["NETWORK", "KEY", "HOSTS", "PORTS", "VIOLATIONS"]]
    for network in report["networks"]:
        own = ports[network["name"]]
        violations = sum(sum(port.get("violations", {}).values()) for _, port in own)
        counts = [len({host for host, _ in own}), len(own), violations if network["port_security"] else "-"]
        networks.append([network["name"], network["key"], *map(str, counts)])
    yield from (*_table(hosts), "", *_table(networks), "")
    yield from _warnings(report)
    if report["reload_error"]:
        yield f"the last reload was refused: {report['reload_error']}"
    for switch in report["switches"]:
        name = f"host {switch['host']}" if switch["host"] else f"switch {switch['dpid']}"
        yield from (f"{name}: {line}" for line in (*dict.fromkeys(_notes(switch)), *switch["problems"]))
    if is_healthy(report):
        yield "No problems."


def _notes(switch: Report) -> Iterator[str]:
    """What may be meant, and so is no problem. A controller that has yet to be restarted reports neither."""
    if ports := switch.get("unassigned_ports"):
        yield f"note: in no network: {', '.join(ports)}"
    for flow in switch.get("shadowing_flows", ()):
        ports = f" for {name_some(flow['ports'])}" if flow["ports"] else ""
        yield (
            f"note: another's flow (table {flow['table']}, priority {flow['priority']}, "
            f"cookie {flow['cookie']}) shadows the controller's{ports}"
        )


def trace_lines(report: Report) -> Iterator[str]:
    yield from _table(
        [["ok" if step["ok"] else "FAILED", step["step"], step["text"]] for step in report["steps"]]
    )
    yield f"{' and '.join(report['ports'])} {'can' if report['can_talk'] else 'cannot'} talk."


def preview_lines(report: Report) -> Iterator[str]:
    yield from report["changes"]
    for port in report["ports"]:
        vlan = f" (VLAN {port['vlan']})" if port["vlan"] else ""
        yield f"port {port['host']}/{port['port']} {port['action']} {port['network']}{vlan}"
    yield from (f"afterwards, {problem}" for problem in report["problems"])
    yield from _warnings(report)
    if report["not_connected"]:
        yield f"The ports of these hosts are not known: {name_some(report['not_connected'])}"
    if report["refusal"]:
        yield f"A reload would be refused: {report['refusal']}."
    elif not report["changes"] and not report["ports"]:
        yield "A reload would change nothing."


def _warnings(report: Report) -> Iterator[str]:
    return (f"warning: {warning}" for warning in report["warnings"])


def _table(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
