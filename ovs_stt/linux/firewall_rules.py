"""Reads enough of the host's ruleset to tell the operator how to accept a TCP port."""

from __future__ import annotations

import contextlib
import os
import shlex
import struct
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from pyroute2.netlink import NETLINK_NETFILTER
from pyroute2.netlink.nfnetlink import NFNL_SUBSYS_NFTABLES

from ovs_stt.linux import nftables
from ovs_stt.linux.netlink import Netlink, find_attributes
from ovs_stt.protocol import Address

# From linux/netfilter/nfnetlink.h and nf_tables.h. A message starts with its family.
_HEADER: Final = struct.Struct("=B3x")
_GET_CHAIN: Final = NFNL_SUBSYS_NFTABLES << 8 | 4
_GET_GENERATION: Final = NFNL_SUBSYS_NFTABLES << 8 | 16
_GENERATION_ID: Final = 1
_TABLE, _NAME, _HOOK, _TYPE = 1, 3, 4, 7
_HOOK_NUMBER: Final = 1
_INPUT_HOOK: Final = (1).to_bytes(4)
_FAMILIES: Final = {1: "inet", 2: "ip", 10: "ip6"}
# Not at the hook, but a sign that ufw owns the chain INPUT.
_UFW_CHAINS: Final = ("ufw-user-input", "ufw6-user-input")


class Chain(NamedTuple):
    family: str
    table: str
    name: str


def generation() -> int:
    """Changes with every change to the nftables ruleset. 0 on a kernel without nftables."""
    with contextlib.suppress(OSError), contextlib.closing(Netlink(NETLINK_NETFILTER)) as netlink:
        reply = netlink.request(_GET_GENERATION, _HEADER.pack(0))[0]
        return int.from_bytes(reply.attributes(_HEADER.size, [_GENERATION_ID])[_GENERATION_ID])
    return 0


def input_chains() -> list[Chain]:
    """The nftables chains that filter input, other than ours. Those of iptables-legacy do not show."""
    chains = []
    with contextlib.suppress(OSError), contextlib.closing(Netlink(NETLINK_NETFILTER)) as netlink:
        for raw in netlink.dump(_GET_CHAIN, _HEADER.pack(0)):
            found = raw.attributes(_HEADER.size, (_TABLE, _NAME, _HOOK, _TYPE))
            table, name, kind = (
                os.fsdecode(found.get(each, b"").rstrip(b"\0")) for each in (_TABLE, _NAME, _TYPE)
            )
            hook = find_attributes(found.get(_HOOK, b""), [_HOOK_NUMBER]).get(_HOOK_NUMBER)
            family = _FAMILIES.get(raw.peek(_HEADER)[0])
            filters_input = (hook, kind) == (_INPUT_HOOK, "filter") and table != nftables.TABLE
            if family and (filters_input or name in _UFW_CHAINS):
                chains.append(Chain(family, table, name))
    return chains


def command_to_accept(chains: Sequence[Chain], sender: Address, dst_port: int) -> str:
    """A shell command, for the tool that owns each chain. A packet must pass them all."""
    return " && ".join(dict.fromkeys(_commands(chains, sender, dst_port)))


def _commands(chains: Sequence[Chain], sender: Address, dst_port: int) -> Iterator[str]:
    family, iptables = ("ip", "iptables") if sender.version == 4 else ("ip6", "ip6tables")
    chains = [chain for chain in chains if chain.family in ("inet", family)]
    has_ufw = any(chain.name in _UFW_CHAINS for chain in chains)
    for chain in chains or [Chain(family, "filter", "INPUT")]:
        if chain.table == "firewalld":
            source = f"family=ipv{sender.version} source address={sender}"
            rule = f"rule {source} port port={dst_port} protocol=tcp accept"
            yield f"firewall-cmd --permanent --add-rich-rule='{rule}' && firewall-cmd --reload"
        elif has_ufw and (chain.family, chain.table) == (family, "filter"):
            yield f"ufw prepend allow proto tcp from {sender} to any port {dst_port}"
        elif chain.name == "INPUT" and chain.family == family:
            table = "" if chain.table == "filter" else f" -t {shlex.quote(chain.table)}"
            yield f"{iptables}{table} -I INPUT -s {sender} -p tcp --dport {dst_port} -j ACCEPT"
        else:
            yield f"nft insert rule {shlex.join(chain)} {family} saddr {sender} tcp dport {dst_port} accept"
