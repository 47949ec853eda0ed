"""Our entries in the switch's own tables of routes and neighbours, which only its control socket reaches."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Set
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.client import RefusedError, connect_to_switch
from ovs_stt.vport.userspace.devices import GATEWAY_IPV4, GATEWAY_IPV6, GATEWAY_MAC, HELPER_BRIDGE

# Only backing ports have this mark, so only they follow our routes. OVS reads it as a signed number.
ROUTE_MARK: Final = 0x73747401
# No route has this one.
UNROUTED_MARK: Final = ROUTE_MARK + 1
NEIGHBOURS: Final = tuple((HELPER_BRIDGE, str(each), GATEWAY_MAC) for each in (GATEWAY_IPV4, GATEWAY_IPV6))

Route = tuple[IPv4Network | IPv6Network, int]

_TIMEOUT: Final = 30.0
_OUR_ROUTE: Final = re.compile(rf"^User: (\S+)(?: MARK (\d+))? dev {HELPER_BRIDGE} ", re.MULTILINE)
_ANY_IPV4: Final = IPv4Network("0.0.0.0/0")
_ANY_IPV6: Final = IPv6Network("::/0")


def wanted_routes(steering: bool, host_ipv6: Set[IPv6Network]) -> frozenset[Route]:
    """Marked ports need only default routes. Unmarked ones compete with the host's routes.

    The switch ranks a route by its prefix length, plus 32 if it is a user's. So two halves beat every
    IPv4 route of the host, while each IPv6 route needs a twin.
    """
    routes: set[Route] = {(_ANY_IPV4, ROUTE_MARK), (_ANY_IPV6, ROUTE_MARK)}
    if steering:
        routes.update((half, 0) for half in _ANY_IPV4.subnets())
        routes.update((prefix, 0) for prefix in (_ANY_IPV6, *host_ipv6))
    return frozenset(routes)


class SwitchControl:
    def __init__(self, rundir: Path, pid: int) -> None:
        self._client = connect_to_switch(rundir, pid, _TIMEOUT)

    def close(self) -> None:
        self._client.close()

    def _call(self, command: str, *arguments: object) -> str:
        words = [command, *map(str, arguments)]
        try:
            return str(self._client.call(*words))
        except RefusedError as error:
            raise RefusedError(f"ovs-vswitchd refused `{' '.join(words)}`: {error}") from None
        except OSError:
            raise SttError(f"ovs-vswitchd did not answer `{command}`; see its log") from None

    def set_routes(self, routes: Set[Route]) -> None:
        for prefix, mark in _OUR_ROUTE.findall(self._call("ovs/route/show")):
            if (ip_network(prefix), int(mark or 0)) not in routes:
                self._call("ovs/route/del", prefix, f"pkt_mark={mark or 0}")
        # All are added again, since deleting any route makes the switch stop unwrapping on its device.
        for prefix, mark in routes:
            gateway = GATEWAY_IPV4 if prefix.version == 4 else GATEWAY_IPV6
            self._add_route(prefix, HELPER_BRIDGE, gateway, f"pkt_mark={mark}")

    def prefer_main_table(self, wanted: bool) -> None:
        """From OVS 3.7 on, the host's rules on the source address would lead past our unmarked routes."""
        # Older switches have no rules, and refuse these commands.
        with contextlib.suppress(RefusedError):
            for family in ((), ("-6",)):
                present = "User: 1: from all lookup main" in self._call("ovs/route/rule/show", *family)
                if present != wanted:
                    command = "ovs/route/rule/add" if wanted else "ovs/route/rule/del"
                    self._call(command, *family, "from=all", "prio=1", "table=main")

    def _add_route(self, *arguments: object) -> None:
        # The switch may not yet have heard of the bridge's new address.
        for pause in (0.01, 0.05, 0.2, 1.0):
            with contextlib.suppress(RefusedError):
                self._call("ovs/route/add", *arguments)
                return
            time.sleep(pause)
        self._call("ovs/route/add", *arguments)

    def set_gateways(self) -> None:
        for neighbour in NEIGHBOURS:
            self._call("tnl/neigh/set", *neighbour)
