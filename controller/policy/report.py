"""The file and the state of the switches, as plain data for JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final

from ..config import Address, Attachment, Config, Host, Network
from ..openflow.messages import LOCAL_PORT
from .plan import is_tunnel_port
from .port_security import RULES, Offence
from .shadows import Shadow
from .site import HostState, Site
from .switch import Switch

FORMAT: Final = 1

Report = dict[str, Any]


def format_mac(mac: int) -> str:
    return mac.to_bytes(6).hex(":")


def _format_dpid(dpid: int | None) -> str | None:
    # 64-bit values are text, because many JSON readers round large numbers.
    return None if dpid is None else f"{dpid:016x}"


def describe_config(config: Config) -> Report:
    return {
        "format": FORMAT,
        "listen": str(config.listen),
        "status": str(config.status) if config.status else None,
        "warnings": list(config.warnings),
        "tls": config.tls is not None,
        "unlisted_ports": "drop" if config.drop_unlisted_ports else "ignore",
        "hosts": [_describe_host(host) for host in config.hosts.values()],
        "networks": [_describe_network(network) for network in config.networks.values()],
    }


def describe_state(site: Site, reload_error: str | None) -> Report:
    states = list(site.states())
    return {
        "format": FORMAT,
        "reload_error": reload_error,
        "file_digest": f"{site.file_digest:012x}",
        "warnings": list(site.config.warnings),
        "switches": [_describe_switch(site, state) for state in states],
        "networks": [_describe_network(network) for network in site.config.networks.values()],
        "learned": [entry for state in states if state.switch for entry in _learned(site, state.switch)],
    }


def describe_inventory(site: Site) -> Report:
    """What a preview of another file needs."""
    return {
        "format": FORMAT,
        "file_digest": f"{site.file_digest:012x}",
        "file": describe_config(site.config),
        "switches": [
            {
                "host": host.name if host else None,
                "dpid": _format_dpid(dpid),
                "ports": list(switch.ports.items()),
                "labels": list(switch.labels.items()),
                "members": _describe_ports(switch),
            }
            for host, dpid, switch, _ in site.states()
            if switch
        ],
    }


def _describe_host(host: Host) -> Report:
    return {
        "name": host.name,
        "dpid": _format_dpid(host.dpid),
        "address": str(host.address),
        "stt_port": host.stt_port,
        "ovsdb": host.ovsdb,
        "connects_from": list(map(str, host.connects_from)),
    }


def _describe_network(network: Network) -> Report:
    return {
        "name": network.name,
        "key": hex(network.key),
        "hosts": list(network.hosts),
        "ports": [_describe_entry(entry) for entry in network.attachments],
        "join": network.join,
        "port_security": network.port_security,
        **vars(network.learning),
    }


def _describe_entry(entry: Attachment) -> Report:
    described: Report = {"port": entry.text, "vlan": entry.vlan}
    if entry.macs:
        described["mac"] = list(map(format_mac, entry.macs))
    if entry.ips is not None:
        described["ips"] = list(map(str, entry.ips))
    return described


def _describe_switch(site: Site, state: HostState) -> Report:
    host, switch = state.host, state.switch
    return {
        "host": host.name if host else None,
        "dpid": _format_dpid(state.dpid),
        "connected": switch is not None and switch.is_answering,
        "in_sync": switch is not None and switch.in_sync,
        "database_connected": site.databases.state(host) if host else None,
        "stt_port_missing": bool(host and switch and host.stt_port not in switch.ports.values()),
        "flows": switch.flows.count if switch else 0,
        "flows_added": switch.flows.added if switch else 0,
        "flows_removed": switch.flows.removed if switch else 0,
        "tunnels": switch.tunnels.count if switch else 0,
        "tunnels_down": site.peers_down(switch) if switch else [],
        "ports": _describe_ports(switch) if switch else [],
        "unassigned_ports": _unassigned_ports(switch) if switch else [],
        "shadowing_flows": [_describe_shadow(switch, each) for each in switch.shadows] if switch else [],
        "problems": [problem.text for problem in state.problems],
        "problem_kinds": [problem.kind.value for problem in state.problems],
    }


def _unassigned_ports(switch: Switch) -> list[str]:
    host = switch.plan.host
    taken = {LOCAL_PORT, *(port.number for network in switch.plan.networks for port in network.ports)}
    others = (name for number, name in switch.ports.items() if number not in taken)
    return sorted(name for name in others if host and not is_tunnel_port(host, name))


def _describe_shadow(switch: Switch, shadow: Shadow) -> Report:
    return {
        "table": shadow.table,
        "priority": shadow.priority,
        "cookie": hex(shadow.cookie),
        "ports": sorted(switch.ports[number] for number in shadow.ports if number in switch.ports),
    }


def _describe_ports(switch: Switch) -> list[Report]:
    described = []
    for network in switch.plan.networks:
        for port in network.ports:
            entry: Report = {"name": port.name, "network": network.name, "vlan": port.vlan}
            if port.sources:
                counts = switch.violations.counts
                entry["mac"] = list(map(format_mac, port.sources.macs))
                entry["violations"] = {
                    rule: counts.get(Offence(network.name, port.name, rule), 0) for rule in RULES
                }
            described.append(entry)
    return described


def _learned(site: Site, switch: Switch) -> Iterator[Report]:
    """Leaves out what the switch would not use: entries whose location has left the network."""
    host = switch.plan.host
    places: dict[tuple[int, int | Address], Report] = {}
    for network in switch.plan.networks if host and switch.learned else ():
        for port in network.ports:
            places[network.key, port.number] = {"network": network.name, "port": port.name, "peer": None}
        for peer in network.peers:
            places[network.key, peer] = {
                "network": network.name,
                "port": None,
                "peer": site.host_names.get(peer),
            }
    for key, mac, location in switch.learned:
        if host and (place := places.get((key, location))):
            yield {"host": host.name, "mac": mac, **place}
