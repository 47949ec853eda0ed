"""The third scene: two tenants with the same addresses, on three hosts and the controller."""

from __future__ import annotations

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Final

from ovs_stt.demo.stage import Stage
from ovs_stt.lab import Host, Lab, Namespace, Tenant, require_tools
from ovs_stt.lab.controller import STATUS_PORT, Controller
from ovs_stt.linux.sockets import ETH_P_ALL

FILE: Final = """\
listen: 192.0.2.1:6653
hosts:
  a: {address: 192.0.2.1}
  b: {address: 192.0.2.2}
  c: {address: 192.0.2.3}
networks:
  red:  {key: 100, ports: [a/red0, b/red0, c/red0]}
  blue: {key: 0x1122334455667788, ports: ["*/blue*"]}
"""
_COLOURS: Final = ("red", "blue")
_TIMEOUT: Final = 30
# Fills the pings, so that they can be told from other frames.
_PATTERN: Final = b"STT!"


def play(stage: Stage) -> None:
    require_tools("ping", "ovs-vswitchd")
    stage.heading("Two tenants on three hosts")
    with Lab(hosts=3) as lab:
        a, _, c = lab.hosts
        stage.say(
            "Hosts a, b and c each have a red and a blue tenant, and both colours use the addresses"
            " 198.51.100.1 to .3. One file describes it all."
        )
        stage.show(FILE)
        red, blue = zip(*lab.each(_build_host), strict=True)
        controller = Controller(a)
        controller.path.write_text(FILE)
        stage.command(a.name, "ovs-stt", "controller", controller.path)
        controller.start()
        for host in lab.hosts:
            stage.command(host.name, "ovs-stt", "join", a.address, "--bridge", "br0")
            stage.show(host.stt("join", a.address, "--bridge", "br0").stdout)
        controller.process.wait_for(
            lambda: all(switch["in_sync"] for switch in controller.status()["switches"]), "the flows"
        )

        for own, other in ((red, blue), (blue, red)):
            _show_isolation(stage, own, other)

        stage.say("The switches have learned where the addresses are, so unicast passes the third host by.")
        with _watch([c]) as seen:
            _ping(stage, red[0], red[1])
        stage.confirm(not seen, "none of it reached c")
        stage.show(_learned_table(controller, a))

        stage.say(
            "The switches do the learning themselves. With the controller stopped, new pairs still meet."
        )
        controller.stop()
        _ping(stage, blue[1], blue[2])
        stage.confirm(not controller.running, "that needed no controller")


def _build_host(host: Host) -> list[Tenant]:
    host.switch.start()
    host.switch.add_bridge("br0", "fail_mode=secure")
    return [host.add_tenant(f"{colour}0", f"198.51.100.{host.number}/24") for colour in _COLOURS]


def _show_isolation(stage: Stage, own: Sequence[Tenant], other: Sequence[Tenant]) -> None:
    stage.say(f"{own[0].name} pings {own[1].address}, while all six tenants listen.")
    with _watch([*own, *other]) as seen:
        _ping(stage, own[0], own[1])
    stage.confirm(seen == {own[0], own[1]}, f"{own[1].name} answered, and {other[1].name} saw nothing")


def _ping(stage: Stage, source: Tenant, target: Tenant) -> None:
    options = ("-q", "-c", 3, "-i", "0.1", "-w", _TIMEOUT, "-p", _PATTERN.hex())
    output = stage.run(source, "ping", *options, target.address, quiet=True).stdout
    stage.show("\n".join(output.splitlines()[-2:]))


@contextmanager
def _watch(places: Sequence[Namespace]) -> Iterator[set[Namespace]]:
    """Once the block has ended, the set holds the places whose eth0 carried one of the pings."""
    seen: set[Namespace] = set()
    with ExitStack() as stack:
        taps = {
            place: stack.enter_context(place.socket(socket.AF_PACKET, socket.SOCK_RAW)) for place in places
        }
        for tap in taps.values():
            tap.bind(("eth0", ETH_P_ALL))
        yield seen
        for place, tap in taps.items():
            with suppress(BlockingIOError):
                while _PATTERN * 4 not in tap.recv(65535, socket.MSG_DONTWAIT):
                    pass
                seen.add(place)


def _learned_table(controller: Controller, host: Host) -> str:
    rows = [f"What {host.name} has learned, from http://127.0.0.1:{STATUS_PORT}/status:"]
    for entry in controller.status()["learned"]:
        if entry["host"] == host.name:
            place = f"port {entry['port']}" if entry["port"] else f"host {entry['peer']}"
            rows.append(f"{entry['network']:6}{entry['mac']}  {place}")
    return "\n".join(rows)
