"""The second scene: one STT port on each of two switches, and what goes through it."""

from __future__ import annotations

import json
import os
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ovs_stt.bench import rows, table
from ovs_stt.bench.contenders import FITTING_MTU
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import divide
from ovs_stt.bench.rounds import BARE, STT, VXLAN
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.tunnels import vxlan_choices
from ovs_stt.bench.workloads import TSO_AND_BESIDE, WORKLOADS
from ovs_stt.demo.stage import Stage
from ovs_stt.errors import SttError
from ovs_stt.lab import Host, Lab, Tenant, require_tools
from ovs_stt.linux.sockets import ETH_P_ALL

KEY = "0x1122334455667788"
FILE_MEGABYTES = 20
_STT_PORT = 7471
_TIMEOUT = 30


def play(stage: Stage) -> None:
    require_tools("ping", "iperf3", "ovs-vswitchd")
    stage.heading("An STT tunnel between two switches")
    with Lab() as lab:
        a, b = lab.hosts
        stage.say(
            f"Hosts a ({a.address}) and b ({b.address}) are network namespaces joined by a veth."
            " Each runs a stock Open vSwitch, with the daemon beside it."
        )
        lab.each(lambda host: host.switch.start(tso=True))
        stage.command("a,b", "ovs-stt", "run")
        sender, receiver = _connect(stage, a, b), _connect(stage, b, a)

        stage.say(f"The tenants, {sender.address} and {receiver.address}, now share an Ethernet.")
        stage.run(sender, "ping", "-c", "3", "-i", "0.2", "-w", _TIMEOUT, receiver.address)
        _transfer_file(stage, sender, receiver)
        _decode_segment(stage, sender, receiver)
        stage.say("The daemon counts what passed.")
        stage.run(a, "ovs-stt", "show")
    _compare_speed(stage)


def _connect(stage: Stage, host: Host, peer: Host) -> Tenant:
    tenant = host.add_tenant("vm", f"198.51.100.{host.number}/24", bridge=None)
    stage.run(host, "ovs-vsctl", "add-br", "br0", "--", "set", "bridge", "br0", "datapath_type=netdev")
    stage.run(host, "ovs-vsctl", "add-port", "br0", tenant.port)
    added = stage.run(
        host,
        *("ovs-vsctl", "add-port", "br0", "stt0", "--", "set", "interface", "stt0", "type=stt"),
        *(f"options:remote_ip={peer.address}", f"options:key={KEY}"),
    )
    # ovs-vsctl exits with 0 even when the switch refuses a port, but it complains.
    stage.confirm("Error" not in added.stderr, f"the switch on {host.name} has an STT port")
    return tenant


def _transfer_file(stage: Stage, sender: Tenant, receiver: Tenant) -> None:
    stage.say(f"{sender.name} sends {receiver.name} a file of {FILE_MEGABYTES} MB over TCP.")
    original, copy = sender.directory / "file", receiver.directory / "file"
    original.write_bytes(os.urandom(FILE_MEGABYTES * 1_000_000))
    with receiver.socket() as listener, sender.socket() as client, ThreadPoolExecutor(1) as pool:
        listener.settimeout(_TIMEOUT)
        client.settimeout(_TIMEOUT)
        listener.bind((receiver.address, 0))
        listener.listen()
        try:
            client.connect(listener.getsockname())
            receiving = pool.submit(_save, listener, copy)
            with original.open("rb") as source:
                client.sendfile(source)
            client.shutdown(socket.SHUT_WR)
            receiving.result()
        except OSError as error:
            raise SttError(f"the demo stopped, because the file did not get through: {error}") from None
    sent = stage.run(sender, "sha256sum", original).stdout.split()[0]
    received = stage.run(receiver, "sha256sum", copy).stdout.split()[0]
    if sent != received:
        pairs = zip(original.read_bytes(), copy.read_bytes(), strict=False)
        intact = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        stage.show(f"{copy.stat().st_size} bytes arrived, and the first {intact} of them are right.")
    stage.confirm(sent == received, "the hashes are equal")


def _save(listener: socket.socket, path: Path) -> None:
    connection, _ = listener.accept()
    connection.settimeout(_TIMEOUT)
    with connection, path.open("wb") as target:
        while data := connection.recv(1 << 20):
            target.write(data)


def _decode_segment(stage: Stage, sender: Tenant, receiver: Tenant) -> None:
    stage.say("On the wire it looks like TCP, which is why a NIC cuts and merges it. Here is one more ping.")
    host = receiver.host
    with host.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
        tap.bind((host.underlay, ETH_P_ALL))
        tap.settimeout(_TIMEOUT)
        sender.run("ping", "-c", "1", "-w", _TIMEOUT, receiver.address)
        while not _is_stt_ping(packet := tap.recv(65535)):
            pass
    path = host.directory / "wire.pcap"
    file_header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
    path.write_bytes(file_header + struct.pack("<IIII", 0, 0, len(packet), len(packet)) + packet)
    stage.run(host, "ovs-stt", "decode", path)
    (frame,) = json.loads(host.stt("decode", "--json", path).stdout)["frames"]
    stage.confirm(frame["key"] == KEY, "the segment carries all 64 bits of the key")


def _is_stt_ping(packet: bytes) -> bool:
    """Outer Ethernet, IPv4 and TCP take 54 bytes, STT 18, and the inner Ethernet 14."""
    return (
        packet[12:14] == packet[84:86] == b"\x08\x00"
        and packet[36:38] == _STT_PORT.to_bytes(2)
        and packet[95] == socket.IPPROTO_ICMP
    )


def _compare_speed(stage: Stage) -> None:
    stage.heading("Throughput beside VXLAN")
    stage.say(
        "One TCP stream through kernel devices, in three short rounds. On `tso` the link offloads TCP"
        " but not UDP tunnels, which flatters STT; `wire` and `split` carry real 1500-byte packets."
    )
    (work,) = (replace(work, vxlan=vxlan_choices(FITTING_MTU)) for work in WORKLOADS if work.name == "tcp1")
    chosen = [rows.TrafficRow(work, profile) for profile in TSO_AND_BESIDE]
    settings = Settings(seconds=0.1, rounds=3, trials=2)
    results = rows.run_rows(chosen, settings, Progress(len(chosen), sys.stderr))
    lines = [f"{'Gbit/s':8}{BARE:>10}{VXLAN:>8}{STT:>8}{'STT / VXLAN':>14}"]
    for result in results:
        if result.error:
            raise SttError(f"the demo stopped while measuring {result.name}: {result.error}")
        medians = {series.contender: series.median for series in result.series}
        bare, vxlan, stt = (table.number(medians[name]) for name in (BARE, VXLAN, STT))
        lines.append(
            f"{result.name.partition('-')[2]:8}{bare:>10}{vxlan:>8}{stt:>8}"
            f"{divide(medians[STT], medians[VXLAN]) or 0:>14.2f}"
        )
    stage.show("\n".join(lines))
    stage.say("`ovs-stt bench` measures for longer, and more.")
