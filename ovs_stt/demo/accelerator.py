"""The third scene: an ordinary Geneve tunnel, before and after the accelerator is turned on."""

from __future__ import annotations

import json
from typing import Any, Final

from ovs_stt.demo.stage import Stage
from ovs_stt.lab import Host, Lab, Tenant, require_tools, wait_until

NETWORK: Final = "192.0.2.0/24"
_TENANT_MTU: Final = 1450
_SECONDS: Final = 2
_TIMEOUT: Final = 30


def play(stage: Stage) -> None:
    require_tools("ping", "iperf3", "ovs-vswitchd", "ovs-dpctl")
    stage.heading("One setting makes Geneve use STT")
    with Lab() as lab:
        a, _ = lab.hosts
        if a.run("ovs-dpctl", "add-dp", "trial", check=False).returncode:
            stage.say(
                "This scene needs Open vSwitch's kernel datapath, which this kernel lacks. It is left out."
            )
            return
        a.run("ovs-dpctl", "del-dp", "trial")
        stage.say(
            "Hosts a and b use the kernel datapath and a plain Geneve port. Their link offloads TCP but"
            " not UDP tunnels, as a virtual machine's NIC does."
        )
        lab.each(lambda host: host.switch.start("system"))
        sender, receiver = (_connect(stage, host, peer) for host, peer in (lab.hosts, lab.hosts[::-1]))
        sender.run("ping", "-c", "1", "-w", _TIMEOUT, receiver.address)
        server = receiver.spawn("iperf3", "--server", "--forceflush")
        server.wait_for(lambda: "listening" in server.log_path.read_text(), "the start")
        before = _measure(stage, sender, receiver)

        stage.say("Now the setting. The ports and the flows stay as they are.")
        for host in lab.hosts:
            stage.run(host, "ovs-vsctl", "set", "open_vswitch", ".", f"other_config:stt-accelerate={NETWORK}")
        wait_until(
            lambda: all(_peer(host)["state"] == "accelerated" for host in lab.hosts), "the hosts to agree"
        )
        after = _measure(stage, sender, receiver)
        shown = a.stt("show").stdout
        stage.command(a.name, "ovs-stt", "show")
        stage.show("...\n" + shown[shown.index("accelerator:") :])
        counters = _peer(a)["counters"]
        stage.confirm(counters["tx_bytes"] > counters["fallback_bytes"], "the stream went as STT")
        stage.say(
            f"That is {after / before:.1f} times the speed. A veth passes frames uncut, flattering STT."
        )


def _connect(stage: Stage, host: Host, peer: Host) -> Tenant:
    host.switch.add_bridge("br0")
    stage.run(
        host,
        *("ovs-vsctl", "add-port", "br0", "gnv0", "--", "set", "interface", "gnv0", "type=geneve"),
        *(f"options:remote_ip={peer.address}", "options:key=100", "options:csum=true"),
    )
    return host.add_tenant("vm", f"198.51.100.{host.number}/24", mtu=_TENANT_MTU)


def _measure(stage: Stage, sender: Tenant, receiver: Tenant) -> float:
    done = stage.run(sender, "iperf3", "-c", receiver.address, "-t", _SECONDS, "--json", quiet=True)
    bits_per_second = float(json.loads(done.stdout)["end"]["sum_received"]["bits_per_second"])
    stage.show(f"{bits_per_second / 1e9:.2f} Gbit/s")
    return bits_per_second


def _peer(host: Host) -> dict[str, Any]:
    (peer,) = host.daemon.show()["accelerator"]["peers"]
    return dict(peer)
