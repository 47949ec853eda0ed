"""The first scene: an ordinary VXLAN device, before and after the accelerator is started."""

from __future__ import annotations

import json
from typing import Final

from ovs_stt.demo.stage import Stage
from ovs_stt.lab import Host, Lab, require_tools

NETWORK: Final = "192.0.2.0/24"
_RECEIVER: Final = "198.51.100.2"
_SECONDS: Final = 2
_TIMEOUT: Final = 30


def play(stage: Stage) -> None:
    require_tools("ping", "iperf3")
    stage.heading("One command makes a VXLAN tunnel faster")
    with Lab() as lab:
        a, b = lab.hosts
        stage.say(
            f"Hosts a ({a.address}) and b ({b.address}) are network namespaces. Their link offloads TCP but"
            " not UDP tunnels, as a virtual machine's NIC does. Each has a plain VXLAN device."
        )
        for host, peer in (a, b), (b, a):
            tunnel = "type", "vxlan", "id", 42, "remote", peer.address, "dstport", 4789
            stage.run(host, "ip", "link", "add", "vxlan0", "mtu", 1450, "up", *tunnel)
            stage.run(host, "ip", "address", "add", f"198.51.100.{host.number}/24", "dev", "vxlan0")
        a.run("ping", "-c", "1", "-w", _TIMEOUT, _RECEIVER)
        server = b.spawn("iperf3", "--server", "--forceflush")
        server.wait_for(lambda: "listening" in server.log_path.read_text(), "the start")
        before = _measure(stage, a)

        stage.say("Now the accelerator. The tunnel, its routes and its firewall rules stay as they are.")
        stage.command("a,b", "ovs-stt", "run", "--accelerate", NETWORK)
        lab.each(lambda host: host.daemon.start("--accelerate", NETWORK))
        after = _measure(stage, a)
        stage.run(a, "ovs-stt", "show")
        (peer_status,) = a.daemon.show()["accelerator"]["peers"]
        counters = peer_status["counters"]
        stage.confirm(counters["tx_bytes"] > counters["fallback_bytes"], "the stream went as STT")
        stage.say(
            f"That is {after / before:.1f} times the speed. A veth passes frames uncut, flattering STT."
        )


def _measure(stage: Stage, sender: Host) -> float:
    done = stage.run(sender, "iperf3", "-c", _RECEIVER, "-t", _SECONDS, "--json", quiet=True)
    bits_per_second = float(json.loads(done.stdout)["end"]["sum_received"]["bits_per_second"])
    stage.show(f"{bits_per_second / 1e9:.2f} Gbit/s")
    return bits_per_second
