"""The contenders in the lab. Each gets hosts and a link of its own, all built by the same code.

So the bare link and VXLAN never pass the engine's programs, and every generator runs in its host's
namespace, or in every contender of a row in a tenant's.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from ovs_stt.bench.calibration import Contender
from ovs_stt.bench.end import End, Route
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, STT, VXLAN
from ovs_stt.bench.tunnels import KEY, VXLAN_OVERHEAD, Vxlan, add_stt, bring_up
from ovs_stt.lab import Host, Lab, Namespace, require_tools

FLOW_PATH = "STT flow path"
CROWDED = "STT, many ports"
BYPASS = "STT local_bypass"
ON_ONE_CPU, ON_TWO_CPUS = "{}, 1 stream on 1 CPU", "{}, 8 streams on 2 CPUs"

MTU = 1500
FITTING_MTU = MTU - VXLAN_OVERHEAD
# A full-size tenant packet fits one packet of either tunnel.
COMMON_MTU = 1400
TUNNEL = "tunnel0"


@dataclass(frozen=True)
class Link:
    """What joins the two hosts. Rates are in bit/s."""

    profile: str = "wire"
    loss: float = 0.0
    bottleneck: int = 0
    sender_rate: int = 0
    # The qdiscs of parallel links, which the sender's packets take in turn.
    sprayed_over: tuple[str, ...] = ()

    def build(self, stack: ExitStack) -> Lab:
        middle = bool(self.loss or self.bottleneck or self.sprayed_over)
        lab = stack.enter_context(Lab(profile=self.profile, middle=middle))
        sender, receiver = lab.hosts
        if self.loss:
            lab.middle.set_loss(self.loss)
        if self.bottleneck:
            lab.middle.set_rate(self.bottleneck, receiver, queue_ms=5)
        if self.sprayed_over:
            lab.middle.spray(sender, receiver, *self.sprayed_over)
        if self.sender_rate:
            # The queue holds more than a socket may send: only a sender that is not held back fills it.
            tbf = f"tbf rate {self.sender_rate}bit burst 64kb limit 1mb"
            sender.run("tc", "qdisc", "add", "dev", sender.underlay, "root", *tbf.split())
        return lab


def cpus() -> tuple[int, int]:
    """Where every sender and every receiver runs."""
    allowed = sorted(os.sched_getaffinity(0))
    return allowed[0], allowed[min(1, len(allowed) - 1)]


def tenant_address(number: int) -> str:
    return f"198.51.100.{number}"


def route_between(sender: Namespace, receiver: Namespace, lab: Lab, address: str = "") -> Route:
    sender_cpu, receiver_cpu = cpus()
    return Route(
        End(sender, sender_cpu),
        End(receiver, receiver_cpu),
        address or tenant_address(2),
        plain_address=lab.hosts[-1].address,
        stt_hosts=[End(host) for host in lab.hosts if host.daemon.running],
        namespaces=(sender, receiver),
        hosts=dict(zip(lab.hosts, cpus(), strict=False)),
    )


def peer_of(host: Host, lab: Lab) -> Host:
    return next(other for other in lab.hosts if other is not host)


def bare(link: Link) -> Contender:
    def build(stack: ExitStack) -> Route:
        lab = link.build(stack)
        sender, receiver = lab.hosts
        return route_between(sender, receiver, lab, receiver.address)

    return Contender(BARE, {"": build})


def _tunnel(link: Link, add_device: Callable[[Host, Host], None], stack: ExitStack) -> Route:
    lab = link.build(stack)

    def set_up(host: Host) -> None:
        add_device(host, peer_of(host, lab))
        bring_up(host, TUNNEL, f"{tenant_address(host.number)}/24")

    lab.each(set_up)
    sender, receiver = lab.hosts
    return route_between(sender, receiver, lab)


def vxlan(link: Link, choices: list[Vxlan]) -> Contender:
    def add_device(choice: Vxlan, host: Host, peer: Host) -> None:
        choice.add(host, TUNNEL, peer.address)

    return Contender(VXLAN, {str(one): partial(_tunnel, link, partial(add_device, one)) for one in choices})


def accelerated_vxlan(link: Link, choices: list[Vxlan]) -> Contender:
    def add_device(choice: Vxlan, host: Host, peer: Host) -> None:
        choice.add(host, TUNNEL, peer.address)
        host.daemon.start("--accelerate", peer.address, "--no-relay")

    def build(choice: Vxlan, stack: ExitStack) -> Route:
        route = _tunnel(link, partial(add_device, choice), stack)
        why = partial(route.sender.why_left_alone, TUNNEL, route.plain_address, choice.port)
        return replace(route, stt_hosts=[], why_left_alone=why)

    return Contender(FAST_VXLAN, {str(one): partial(build, one) for one in choices}, follows=VXLAN)


def stt(link: Link, mtu: int = MTU) -> Contender:
    def add_device(host: Host, peer: Host) -> None:
        host.daemon.start()
        add_stt(host, TUNNEL, peer.address)
        host.ip(f"link set dev {TUNNEL} mtu {mtu}")

    return Contender(STT, {"" if mtu == MTU else f"MTU {mtu}": partial(_tunnel, link, add_device)})


def flow_path(link: Link) -> Contender:
    """A flow port backed by a device in metadata mode, steered by a route as OVS would by a flow."""

    def add_device(host: Host, peer: Host) -> None:
        host.daemon.start()
        host.stt("link", "add", TUNNEL, "external")
        host.ip(
            f"link set {TUNNEL} address {_mac(host)} mtu {MTU} up",
            f"route add {tenant_address(peer.number)} encap ip id {KEY} dst {peer.address} dev {TUNNEL}",
            # ARP has no route, and so no metadata.
            f"neighbour add {tenant_address(peer.number)} lladdr {_mac(peer)} dev {TUNNEL}",
        )

    return Contender(FLOW_PATH, {"": partial(_tunnel, link, add_device)})


def _mac(host: Host) -> str:
    return f"02:00:00:00:00:{host.number:02x}"


def crowded(link: Link, others: int) -> Contender:
    """The STT device, added after many others to the same peer."""

    def add_device(host: Host, peer: Host) -> None:
        require_tools("ovs-appctl")
        host.daemon.start()
        # The other ports must be there, not talk.
        host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
        links = "".join(f"other{key} remote {peer.address} key {key}\n" for key in range(1, others + 1))
        # This is `ovs-stt link add`, without the start of an interpreter for each port.
        host.run("xargs", "-L1", "ovs-appctl", "-t", "ovs-stt", "stt/link-add", input=links, timeout=600)
        host.ip(*(f"link set other{key} up" for key in range(1, others + 1)))
        add_stt(host, TUNNEL, peer.address)

    return Contender(CROWDED, {f"{others} other ports": partial(_tunnel, link, add_device)})


def on_one_cpu_and_two(contender: Contender) -> list[Contender]:
    """With one stream and both ends on one CPU; and with eight on two, over a link with a queue for each."""
    (build,) = contender.variants.values()

    def spread(streams: int, allowed: tuple[int, ...], stack: ExitStack) -> Route:
        route = build(stack)
        for host in route.hosts:
            host.run("ethtool", "--set-channels", host.underlay, "rx", len(allowed), "tx", len(allowed))
        sender, receiver = (End(namespace, *allowed) for namespace in route.namespaces)
        return replace(route, sender=sender, receiver=receiver, streams=streams)

    return [
        Contender(name.format(contender.name), {"": partial(spread, streams, allowed)}, can_steer=False)
        for name, streams, allowed in ((ON_ONE_CPU, 1, cpus()[:1]), (ON_TWO_CPUS, 8, cpus()))
    ]


def on_one_host() -> list[Contender]:
    """Two tenants of one host, joined by a veth, or by a tunnel between two of the host's addresses."""
    devices = ("left", "right")

    def build(add_devices: Callable[[Host], None], stack: ExitStack, bridged: bool = False) -> Route:
        lab = stack.enter_context(Lab(hosts=1))
        (host,) = lab.hosts
        add_devices(host)
        sender, receiver = tenants = [lab.add_namespace(device) for device in devices]
        for number, tenant in enumerate(tenants, 1):
            host.ip(f"link set {tenant.name} netns {tenant.netns}")
            if bridged:
                tenant.ip("link add br0 type bridge", f"link set {tenant.name} master br0 up")
            tenant.add_addresses("br0" if bridged else tenant.name, f"{tenant_address(number)}/24")
        return route_between(sender, receiver, lab)

    def add_veth(host: Host) -> None:
        host.ip("link add left type veth peer name right")

    def add_vxlans(choice: Vxlan, host: Host) -> None:
        # Two devices cannot listen for one VNI, so each sends with the other's.
        for device, own, other in (("left", 1, 2), ("right", 2, 1)):
            choice.add(host, device, host.address, key=own)
            every_frame = ("00:00:00:00:00:00", "dev", device, "dst", host.address)
            host.run("bridge", "fdb", "delete", *every_frame)
            host.run("bridge", "fdb", "append", *every_frame, "vni", other)

    def add_stts(bypass: bool, host: Host) -> None:
        addresses = (host.address, "192.0.2.2")
        host.add_addresses(host.underlay, f"{addresses[1]}/24")
        host.daemon.start()
        for device, local, remote in zip(devices, addresses, addresses[::-1], strict=True):
            add_stt(host, device, remote, "local", local, *(["local_bypass"] if bypass else []))

    # VXLAN has a local short cut of its own, on which no checksum is made. The receiver discards what
    # comes that way with the sender's route still attached, and a bridge takes the route off.
    vxlans = partial(build, partial(add_vxlans, Vxlan(False, MTU)), bridged=True)
    contender = partial(Contender, can_steer=False)
    return [
        contender(BARE, {"": partial(build, add_veth)}),
        contender(VXLAN, {"in a bridge": vxlans}),
        contender(STT, {"": partial(build, partial(add_stts, False))}),
        contender(BYPASS, {"": partial(build, partial(add_stts, True))}),
    ]
