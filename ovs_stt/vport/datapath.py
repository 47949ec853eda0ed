"""What the planner asks of the support for one of the switch's datapaths.

A port whose flows choose the peer or the key is shown to the switch as a Geneve port, its backing port.
How frames get from there to the engine differs between `kernel` and `userspace`.
"""

from __future__ import annotations

import abc
import errno
import itertools
import socket
from collections.abc import Iterable, Mapping, Set
from typing import Final

from ovs_stt.engine.spec import FLOW, Attachment, PortSpec
from ovs_stt.errors import Fault, SttError
from ovs_stt.relay.plan import HiddenBridge, Request, ShownType, Wanted

# Above the ports that Linux hands out to clients.
BACKING_UDP_PORTS: Final = range(61440, 65536)


def backing_type(spec: PortSpec, udp_port: int, **more_options: str) -> ShownType:
    """The engine applies every fixed option and picks the receiving port; a backing port passes the rest."""
    options = {
        "dst_port": str(udp_port),
        "remote_ip": "flow" if spec.remote is FLOW else str(spec.remote),
        "in_key": "flow",
        "out_key": "flow" if spec.out_key is FLOW else "0",
    }
    if spec.local is FLOW:
        options["local_ip"] = "flow"
    if spec.ptap:
        options["packet_type"] = "ptap"
    return ShownType("geneve", tuple((options | more_options).items()))


def _is_free(udp_port: int) -> bool:
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(("", udp_port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return False
    return True


class UdpPorts:
    """Hands out private UDP ports. The planner blocks all that a pass has claimed."""

    def __init__(self) -> None:
        self.claimed: set[int] = set()
        self._tunnel_ports: Set[int] = frozenset()
        self._in_use: Set[int] = frozenset()
        # Going round keeps a number out of use for long after its port has gone.
        self._candidates = itertools.cycle(BACKING_UDP_PORTS)

    def begin_pass(self, tunnel_ports: Set[int], in_use: Set[int]) -> None:
        self.claimed, self._tunnel_ports, self._in_use = set(), tunnel_ports, in_use

    def claim(self, preferred: int | None = None) -> int:
        """The preferred port, unless one of the switch's own tunnels has it, or else an unused one."""
        if preferred and preferred not in self._tunnel_ports:
            self.claimed.add(preferred)
            return preferred
        for port in itertools.islice(self._candidates, len(BACKING_UDP_PORTS)):
            taken = port in self.claimed or port in self._in_use or port in self._tunnel_ports
            if not taken and _is_free(port):
                return self.claim(port)
        raise SttError(f"no UDP port from {BACKING_UDP_PORTS[0]} up is free for its backing port")


class DatapathSupport(abc.ABC):
    """Each pass of the planner calls the methods from `notice` to `faults` in this order.

    They run in one worker thread, and may block. An exception becomes a fault, and the pass is repeated.
    `ports` are the engine's ports that this datapath backs.
    """

    # Whether a backing port would be unsafe until `configure` has succeeded.
    must_configure_first = False
    # The monotonic time at which a pass is due even though nothing has happened.
    next_pass: float | None = None

    @abc.abstractmethod
    def udp_port(self, spec: PortSpec) -> int | None:
        """Of the port's backing port. None if this datapath does not back it."""

    def notice(self) -> None:  # noqa: B027
        """Reads all that waits on `descriptors`, without blocking."""

    @abc.abstractmethod
    def attachments(
        self, wanted: Wanted, previous: Mapping[str, PortSpec], udp_ports: UdpPorts
    ) -> Mapping[str, Attachment | SttError]:
        """For each wanted port on this datapath that needs a backing port. The engine gets them next."""

    def configure(self, request: Request, ports: Mapping[str, PortSpec]) -> bool:
        """Sets the switch and the host up. False if the switch has yet to make a hidden bridge."""
        return True

    @abc.abstractmethod
    def shown_type(self, spec: PortSpec) -> ShownType | None:
        """None while the switch must not see the port yet."""

    def hidden_bridges(self, ports: Mapping[str, PortSpec]) -> Iterable[HiddenBridge]:
        return ()

    def tidy(self, request: Request, ports: Mapping[str, PortSpec]) -> None:  # noqa: B027
        """Removes what is no longer needed. Called only once the switch has applied the present plan."""

    def faults(self) -> Iterable[Fault]:
        return ()

    def descriptors(self) -> Iterable[int]:
        """A pass follows when one of these is readable."""
        return ()

    def has_traces(self) -> bool:
        """Whether anything is on the host, apart from the UDP block, that `tidy` or `remove` would take."""
        return False

    def close(self) -> None:  # noqa: B027
        """Leaves everything forwarding."""
