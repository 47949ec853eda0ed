"""Checks of the way to each peer."""

from __future__ import annotations

import ipaddress
import json
import math
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final

from ovs_stt.daemon.client import call, fetch_report
from ovs_stt.doctor.finding import Finding, Level, Port, Report, passed
from ovs_stt.doctor.port_commands import add_port, change_port
from ovs_stt.doctor.ports import lacks_local_address
from ovs_stt.doctor.probe import PROBE_SECONDS, Kind, Probe, Prober, Replies
from ovs_stt.doctor.underlay import Link, own_addresses
from ovs_stt.engine.spec import DEFAULT_DST_PORT, Address
from ovs_stt.engine.status import PathProblem

MAX_PROBED_PEERS: Final = 16
RECENT_SECONDS: Final = 120

_MAX_OTHER_SOURCES: Final = 8
# A frame sent this long after the last one received is not the tail of that exchange.
_ANSWER_SECONDS: Final = 0.5
_COMMON_MTUS: Final = (9000, 8900, 4000, 1600, 1500, 1492, 1480, 1460, 1450, 1420, 1400, 1300, 1280, 576)
_LARGEST_MTU: Final = 65000
_PING, _SYN, _STT = Probe(Kind.PING), Probe(Kind.SYN), Probe(Kind.STT)


@dataclass(frozen=True)
class Traffic:
    """The seconds since the last frame from a peer, and to it."""

    rx_idle: float = math.inf
    tx_idle: float = math.inf

    @property
    def unanswered(self) -> bool:
        return self.rx_idle > max(self.tx_idle + _ANSWER_SECONDS, PROBE_SECONDS)

    @property
    def works(self) -> bool:
        return self.rx_idle < RECENT_SECONDS and not self.unanswered


@dataclass(frozen=True)
class Peer:
    path: Mapping[str, Any]
    dst_port: int
    traffic: Traffic
    # Those that send to it along this path. Empty for a peer that only the command line names.
    ports: list[Port] = field(default_factory=list)

    def prober(self, local: str | None = None) -> Prober:
        source, remote = map(ipaddress.ip_address, (local or self.path["local"], self.path["remote"]))
        return Prober(source, remote, self.dst_port, self.ports[0]["mark"] if self.ports else None)


def find_peers(rundir: Path, report: Report, addresses: Collection[str], only: Address | None) -> list[Peer]:
    traffic = _read_traffic(report)
    peers: dict[tuple[str, str, int], Peer] = {}

    def add(path: Mapping[str, Any], dst_port: int, *ports: Port) -> None:
        peer = Peer(path, dst_port, traffic.get(path["remote"], Traffic()))
        peers.setdefault((path["remote"], path["local"], dst_port), peer).ports.extend(ports)

    # The others have a finding of their own.
    usable = [port for port in report["ports"] if not lacks_local_address(port, addresses)]
    for port in usable:
        if port["path"] and (only is None or port["remote"] == str(only)):
            add(port["path"], port["dst_port"], port)

    named = {port["remote"] for port in report["ports"]}
    if only is None:
        # Flows may have stopped naming a peer long ago, for instance because its address was wrong.
        recent = {remote for remote in traffic if traffic[remote].tx_idle < RECENT_SECONDS}
        paths = [path for path in report["paths"] if path["remote"] in recent - named]
    else:
        paths = [] if str(only) in named else [json.loads(call(rundir, "stt/path", str(only)))]
    flow_ports = [port for port in usable if port["remote"] == "flow"]
    for path in paths:
        for port in flow_ports:
            add(path, port["dst_port"], port)
        if only and not flow_ports:
            add(path, DEFAULT_DST_PORT)
    return list(peers.values())


def _read_traffic(report: Report) -> dict[str, Traffic]:
    return {
        peer["remote"]: Traffic(
            *(math.inf if peer[way] is None else peer[way] for way in ("rx_idle", "tx_idle"))
        )
        for peer in report["peers"]
    }


def check_peers(rundir: Path, peers: Sequence[Peer], links: Mapping[str, Link]) -> Iterator[Finding]:
    addresses = own_addresses(links)
    distant = []
    for peer in peers:
        if finding := _check_route(peer):
            yield replace(finding, peer=peer.path["remote"])
        elif peer.path["remote"] in addresses or peer.path["device"] == "lo":
            yield passed(f"Peer {peer.path['remote']} is this host.")
        else:
            distant.append(peer)
    # Where not all can be probed, the suspects come first.
    distant.sort(key=lambda peer: (not peer.traffic.unanswered, peer.traffic.works))
    with ThreadPoolExecutor(MAX_PROBED_PEERS) as pool:
        findings = pool.map(lambda peer: _probe(rundir, peer, links), distant[:MAX_PROBED_PEERS])
        for peer, finding in zip(distant, findings, strict=False):
            yield replace(finding, peer=peer.path["remote"])
    if len(distant) > MAX_PROBED_PEERS:
        message = (
            f"Only {MAX_PROBED_PEERS} of {len(distant)} peers were probed, starting with those that do not "
            "answer our traffic. Name any other peer to probe it."
        )
        yield Finding(Level.NOTE, "not_probed", message, "ovs-stt doctor PEER")


def _check_route(peer: Peer) -> Finding | None:
    remote, problem, device = (peer.path[name] for name in ("remote", "problem", "device"))
    code, local = peer.path["problem_code"], peer.path["local"]
    if code == PathProblem.LOCAL_IP_MISSING:
        return Finding(
            Level.ERROR,
            "local_ip_missing",
            f"Nothing is sent to {remote}: a flow sets the source {local}, which is not this host's address.",
            f"ip address add {local} dev DEV  # or correct the flow's tun_src",
        )
    if code == PathProblem.IPSEC_POLICY:
        return Finding(
            Level.ERROR,
            "ipsec_policy",
            f"Nothing is sent to {remote}: {problem}.",
            f"ip xfrm policy add dst {remote} proto tcp dport {peer.dst_port} dir out priority 0"
            "  # sends STT in clear text; or run it over WireGuard",
        )
    message = f"Nothing is sent to {remote}: {problem}."
    if code == PathProblem.NOT_UNDERLAY:
        fix = f"ip route replace {remote} dev DEV  # one that --underlay names"
        return Finding(Level.ERROR, "not_underlay", message, fix)
    if code == PathProblem.ROUTING_LOOP:
        return Finding(Level.ERROR, "routing_loop", message, f"ip route replace {remote} via GATEWAY")
    if code:
        return Finding(Level.ERROR, "no_route", message, f"ip route replace {remote} via GATEWAY")
    if not peer.path["carrier_up"]:
        message = f"The route to {remote} uses {device}, which has no link."
        fix = f"ip link set {shlex.quote(device)} up  # and check its cable and the other end"
        return Finding(Level.ERROR, "no_carrier", message, fix)
    return None


def _probe(rundir: Path, peer: Peer, links: Mapping[str, Link]) -> Finding:
    prober = peer.prober()
    replies = prober.ask([_PING, _SYN, _STT])
    finding = (
        _judge_replies(peer, replies)
        or _try_other_sources(peer, links)
        or _judge_silence(rundir, peer, replies)
    )
    if finding.level is Level.ERROR or not {_PING, _STT} & replies.echoed:
        return finding
    return (
        _check_outward_mtu(rundir, peer, prober, Kind.STT if _STT in replies.echoed else Kind.PING)
        or (_PING in replies.echoed and _check_inward_mtu(peer, prober, links[peer.path["device"]].mtu))
        or finding
    )


def _judge_replies(peer: Peer, replies: Replies) -> Finding | None:
    """None if the peer's TCP port was silent."""
    remote, port = peer.path["remote"], peer.dst_port
    if _STT in replies.echoed:
        # Probes carry no key, and one-way traffic is no fault.
        hint = " It has sent nothing since our last frames. If it should have, run the doctor there too."
        message = f"Peer {remote} answers on STT port {port}, through {peer.path['device']}."
        return passed(message + hint * peer.traffic.unanswered)
    if Kind.STT in replies.reset:
        ours = peer.ports[0] if peer.ports else {"owner": "link", "out_key": "KEY"}
        return Finding(
            Level.ERROR,
            "peer_not_listening",
            f"{remote} answers STT with a TCP reset: it has no STT port on TCP port {port}. If it has "
            "one, check that both ends have the same dst_port, and that its daemon runs.",
            f"{add_port(ours['owner'], peer.path['local'], ours['out_key'], port)}  # on {remote}",
        )
    if _STT in replies.unsent:
        message = f"This host's firewall stops the probe to {remote}. It does not stop STT itself."
        fix = f"nft insert rule inet filter output tcp dport {port} accept  # only to let the probe out"
        return Finding(Level.NOTE, "not_probed", message, fix)
    if replies.reached(_SYN):
        return Finding(
            Level.ERROR,
            "stateful_firewall",
            f"A stateful firewall on the path to {remote} drops STT as invalid TCP. A SYN to port {port} is "
            "answered, but the same probe with STT's flags is not.",
            _open_firewall(peer),
        )
    return None


def _try_other_sources(peer: Peer, links: Mapping[str, Link]) -> Finding | None:
    """A peer answers only the addresses that its ports name, so an answer shows which of ours that is."""
    remote, local = peer.path["remote"], peer.path["local"]
    nearest_first = sorted(links.values(), key=lambda link: link.name != peer.path["device"])
    others = [
        address
        for link in nearest_first
        for address in sorted(link.addresses)
        if address != local and (":" in address) == (":" in remote)
    ][:_MAX_OTHER_SOURCES]
    if not peer.ports or not others:
        return None
    with ThreadPoolExecutor(len(others)) as pool:
        answers = list(pool.map(lambda address: peer.prober(address).ask([_STT]).echoed, others))
    expected = next((address for address, echoed in zip(others, answers, strict=True) if echoed), None)
    if expected is None:
        return None
    return Finding(
        Level.ERROR,
        "wrong_local_ip",
        f"This host sends to {remote} from {local}, but that peer accepts STT only from our address "
        f"{expected}. Set local_ip here, or name {local} on the peer.",
        " && ".join(change_port(port, local_ip=expected) for port in peer.ports),
    )


def _judge_silence(rundir: Path, peer: Peer, replies: Replies) -> Finding:
    """Other implementations ignore probes, so only their traffic can show that the path works."""
    remote, port = peer.path["remote"], peer.dst_port
    traffic = _read_traffic(fetch_report(rundir)).get(remote, Traffic())
    if traffic.works:
        message = (
            f"{remote} answers no probe, but its last frame arrived {traffic.rx_idle:.0f} s ago. It probably "
            "runs another STT, such as Open vSwitch's old module. Otherwise, run `ovs-stt doctor` there."
        )
        return Finding(Level.NOTE, "peer_silent", message)
    if _PING not in replies.echoed:
        return Finding(
            Level.ERROR,
            "peer_unreachable",
            f"{remote} answers neither ping nor STT. It is down, firewalled, or not the right address."
            + (f" Port {peer.ports[0]['name']} sends to it." if peer.ports else ""),
            f"traceroute -n {remote}  # shows where the path ends",
        )
    heard = "nothing lately" if math.isinf(traffic.rx_idle) else f"nothing for {traffic.rx_idle:.0f} s"
    return Finding(
        Level.ERROR,
        "peer_silent",
        f"{remote} answers ping, but no probe on TCP port {port}, and it has sent {heard}. Either a firewall "
        f"on the way or on the peer blocks that port, or the peer has no port for {peer.path['local']}: "
        "run `ovs-stt doctor` there. "
        "If it runs another STT, which ignores probes, send traffic through the tunnel and check again.",
        _open_firewall(peer),
    )


def _open_firewall(peer: Peer) -> str:
    iptables = "ip6tables" if ":" in peer.path["remote"] else "iptables"
    # First in the chain, and so ahead of a rule that drops invalid packets.
    return f"{iptables} -I FORWARD -p tcp --dport {peer.dst_port} -j ACCEPT  # on the firewall"


def _check_outward_mtu(rundir: Path, peer: Peer, prober: Prober, kind: Kind) -> Finding | None:
    remote, mtu = peer.path["remote"], min(peer.path["mtu"], _LARGEST_MTU)
    if prober.ask([Probe(kind, mtu)]).echoed:
        return None
    # The probe may have drawn an ICMP "too big", which the engine follows.
    learned = json.loads(call(rundir, "stt/path", remote, peer.path["local"]))["mtu"]
    echoed = prober.ask([Probe(kind, size) for size in (learned, *_COMMON_MTUS) if size < mtu]).echoed
    passes = max((probe.size for probe in echoed), default=0)
    # With no answer at any size, the cause is loss or a rate limit, and not the MTU.
    if passes in (0, learned):
        return None
    return Finding(
        Level.ERROR,
        "path_mtu",
        f"On the way to {remote}, packets of {passes} bytes pass, but those of {mtu} vanish without an ICMP "
        "message. Ping works, but transfers stall.",
        f"ip link set {shlex.quote(peer.path['device'])} mtu {passes}"
        f"  # or raise it to {mtu} on the peer and the path",
    )


def _check_inward_mtu(peer: Peer, prober: Prober, mtu: int) -> Finding | None:
    """Draws an answer that is too long for us, unless the peer or a router cuts it."""
    if mtu > _LARGEST_MTU:
        return None
    control = Probe(Kind.SPLIT_PING, mtu)
    if prober.ask([control, Probe(Kind.SPLIT_PING, mtu + 64)]).echoed != {control}:
        return None
    remote, device = peer.path["remote"], peer.path["device"]
    return Finding(
        Level.ERROR,
        "path_mtu",
        f"{remote} sends longer packets than the {mtu} bytes that {device} takes. Ping works, but "
        "transfers stall.",
        f"ip link set DEV mtu {mtu}  # on {remote}; or raise it on {device}",
    )
