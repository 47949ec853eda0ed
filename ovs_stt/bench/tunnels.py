"""The tunnel devices under test, made by the commands that a user would type."""

from __future__ import annotations

from dataclasses import dataclass

from ovs_stt.bench.end import Shell
from ovs_stt.lab import STT_COMMAND

VXLAN_OVERHEAD = 50
VXLAN_PORT = 4789
# Unusual enough not to meet a real host's own tunnels.
KEY = 0xBE7C4


@dataclass(frozen=True)
class Vxlan:
    """One choice of VXLAN's settings."""

    udpcsum: bool
    mtu: int
    port: int = VXLAN_PORT

    def __str__(self) -> str:
        port = f", UDP {self.port}" if self.port != VXLAN_PORT else ""
        return f"{'udpcsum' if self.udpcsum else 'noudpcsum'}, MTU {self.mtu}{port}"

    def add(self, shell: Shell, name: str, remote: str, key: int = KEY) -> None:
        # With one peer there is nothing to learn, and not learning saves VXLAN a lookup.
        shell.run(
            *("ip", "link", "add", name, "mtu", self.mtu, "type", "vxlan", "id", key, "remote", remote),
            *("dstport", self.port, "nolearning", "udpcsum" if self.udpcsum else "noudpcsum"),
        )


def vxlan_choices(*mtus: int) -> list[Vxlan]:
    return [Vxlan(udpcsum, mtu) for mtu in mtus for udpcsum in (True, False)]


def add_stt(shell: Shell, name: str, remote: str, *options: str) -> None:
    shell.run(*STT_COMMAND, "link", "add", name, "remote", remote, "key", KEY, *options)


def bring_up(shell: Shell, name: str, address_with_prefix: str) -> None:
    shell.run("ip", "address", "add", address_with_prefix, "dev", name)
    shell.run("ip", "link", "set", name, "up")
