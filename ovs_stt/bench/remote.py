"""The benchmark between two real hosts: one serves and receives, the other sends and reports."""

from __future__ import annotations

import os
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, TextIO

from ovs_stt.bench.calibration import Contender
from ovs_stt.bench.channel import Channel, ChannelError
from ovs_stt.bench.contenders import FITTING_MTU, MTU
from ovs_stt.bench.end import TRAFFIC_PORTS, Route
from ovs_stt.bench.real_host import ADDRESSES, DEVICES, VXLAN_PORTS, RealHost, this_host
from ovs_stt.bench.rounds import BARE, FAST_VXLAN, STT, VXLAN
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.traffic import RequestResponse
from ovs_stt.bench.tunnels import Vxlan
from ovs_stt.bench.workloads import WORKLOADS, Workload
from ovs_stt.errors import SttError

CONTROL_PORT = 7472
TOKEN_VARIABLE = "OVS_STT_BENCH_TOKEN"
PORTABLE = [workload.name for workload in WORKLOADS if workload.portable]

_SHORTEST_TOKEN = 8
_GREETING_SECONDS = 10
_CONNECT_SECONDS = 30
_UNUSED_SECONDS = 600
# Longer than the longest round, during which nothing is said.
_SILENCE_SECONDS = 900
_REQUESTS = (
    "describe_path",
    "serves_ports",
    "start_trial",
    "add_stt",
    "add_vxlan",
    "remove_tunnel",
    "start_sink",
    "stop_sink",
    "busy_seconds",
    "stt_counters",
)


def select(names: Sequence[str]) -> list[Workload]:
    workloads = {workload.name: workload for workload in WORKLOADS if workload.portable}
    for name in names:
        if name not in workloads:
            raise SttError(f"{name!r} is no row between two hosts; choose from {', '.join(workloads)}")
    return [workloads[name] for name in dict.fromkeys(names)]


def serve(address: str, log: TextIO) -> None:
    """Be the receiver of one run, for the first host that knows the secret."""
    token = _token() or secrets.token_urlsafe(16)
    try:
        listener = socket.create_server((address, CONTROL_PORT))
    except OSError as error:
        raise SttError(
            f"cannot listen on {address} port {CONTROL_PORT}: {os.strerror(error.errno or 0)};"
            " give --serve this host's own underlay address, and run only one at a time"
        ) from None
    with listener:
        # A secret that the user chose stays out of logs.
        shown = "..." if _token() else token
        print(
            f"On the other host run: {TOKEN_VARIABLE}={shown} ovs-stt bench --peer {address}",
            file=log,
            flush=True,
        )
        channel, peer = _admit(listener, token, log)
    with closing(channel), this_host(address, peer, receives=True) as host:
        print(f"Serving {peer}.", file=log, flush=True)
        while (request := channel.receive()) != "done":
            channel.send(_answer(host, request))


def _admit(listener: socket.socket, token: str, log: TextIO) -> tuple[Channel, str]:
    deadline = time.monotonic() + _UNUSED_SECONDS
    while (remaining := deadline - time.monotonic()) > 0:
        listener.settimeout(remaining)
        try:
            connection, (peer, _) = listener.accept()
        except TimeoutError:
            break
        connection.settimeout(_GREETING_SECONDS)
        try:
            channel = Channel(connection, token, serving=True)
            channel.receive()
            channel.send("welcome")
        except ChannelError as error:
            print(f"Refused {peer}: {error}.", file=log, flush=True)
            _hang_up(connection)
            continue
        connection.settimeout(_SILENCE_SECONDS)
        return channel, peer
    raise SttError(f"no host came within {_UNUSED_SECONDS} s; start again when the other one is ready")


def _hang_up(connection: socket.socket) -> None:
    # close() alone would wait for the channel's reader.
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _answer(host: RealHost, request: Any) -> dict[str, Any]:
    try:
        name, *arguments = request
        if name not in _REQUESTS:
            raise SttError(f"there is no request {name!r}")
        return {"result": getattr(host, name)(*arguments)}
    except SttError as error:
        return {"error": str(error)}
    except (TypeError, ValueError, KeyError):
        return {"error": "the request is malformed; run the same version of ovs-stt on both hosts"}


class _Served:
    """The `RealHost` at the other end of a channel."""

    def __init__(self, channel: Channel, address: str) -> None:
        self._channel = channel
        self._address = address

    def ask(self, *request: object) -> Any:
        self._channel.send(request)
        answer = self._channel.receive()
        if "error" in answer:
            raise SttError(f"on {self._address}: {answer['error']}")
        return answer["result"]

    def start_sink(self, kind: str, address: str, port: int, flows: int) -> None:
        self.ask("start_sink", kind, address, port, flows)

    def stop_sink(self, port: int) -> int:
        return int(self.ask("stop_sink", port))

    def busy_seconds(self) -> float:
        return float(self.ask("busy_seconds"))

    def stt_counters(self) -> dict[str, int]:
        return dict(self.ask("stt_counters"))


class Pair:
    """The two hosts, as the sender sees them."""

    def __init__(self, here: RealHost, there: _Served, address: str) -> None:
        self._here, self._there, self._address = here, there, address
        # These fail if a daemon does not run, before anything is made.
        self._serve_ports = all([here.serves_ports(), there.ask("serves_ports")])
        self.machines = {"sender": here.describe_path(), "receiver": there.ask("describe_path")}
        # The workloads name their MTUs for an underlay of 1500.
        self._extra_mtu = min(machine["mtu"] for machine in self.machines.values()) - MTU
        here.start_trial()
        there.ask("start_trial")
        self._vxlan_port = self._find_vxlan_port()

    def contenders(self, workload: Workload) -> list[Contender]:
        choices = [Vxlan(one.udpcsum, one.mtu + self._extra_mtu, self._vxlan_port) for one in workload.vxlan]
        contender = partial(Contender, can_steer=False, one_at_a_time=True)
        return [
            contender(BARE, {"": lambda _: Route(self._here, self._there, self._address, apart=True)}),
            contender(VXLAN, {str(one): partial(self._vxlan, "vxlan", one) for one in choices}),
            contender(FAST_VXLAN, {str(one): partial(self._accelerated, one) for one in choices}),
            # A daemon that only accelerates has no STT devices.
            *([contender(STT, {"": self._stt})] if self._serve_ports else []),
        ]

    def _find_vxlan_port(self) -> int:
        """Tried with traffic, since a userspace switch takes a port's packets without holding its socket."""
        failures = []
        for port in VXLAN_PORTS:
            try:
                with ExitStack() as stack:
                    route = self._vxlan("vxlan", Vxlan(True, FITTING_MTU + self._extra_mtu, port), stack)
                    RequestResponse().measure(route, Settings(seconds=0.01))
                return port
            except ChannelError:
                raise
            except SttError as error:
                failures.append(f"on UDP {port}, {error}")
        raise SttError(
            f"VXLAN does not pass between the hosts; open one of these ports, and TCP {TRAFFIC_PORTS[0]}:"
            f" {'; '.join(failures)}"
        )

    def _vxlan(self, kind: str, choice: Vxlan, stack: ExitStack) -> Route:
        route = self._tunnel(kind, stack)
        self._here.add_vxlan(kind, choice.udpcsum, choice.mtu, choice.port)
        self._there.ask("add_vxlan", kind, choice.udpcsum, choice.mtu, choice.port)
        return route

    def _accelerated(self, choice: Vxlan, stack: ExitStack) -> Route:
        route = self._vxlan("accelerated", choice, stack)
        route.why_left_alone = partial(
            self._here.why_left_alone, DEVICES["accelerated"], self._address, choice.port
        )
        # A report brings the daemon up to date with the new device.
        self._here.stt_counters()
        self._there.stt_counters()
        return route

    def _stt(self, stack: ExitStack) -> Route:
        route = self._tunnel("stt", stack)
        self._here.add_stt()
        self._there.ask("add_stt")
        route.stt_hosts = [self._here, self._there]
        return route

    def _tunnel(self, kind: str, stack: ExitStack) -> Route:
        stack.callback(self._here.remove_tunnel, kind)
        stack.callback(self._there.ask, "remove_tunnel", kind)
        return Route(self._here, self._there, ADDRESSES[kind][1], apart=True)


@contextmanager
def connect(address: str) -> Iterator[Pair]:
    token = _token()
    if not token:
        raise SttError(
            f"set {TOKEN_VARIABLE} to the secret of `ovs-stt bench --serve {address}` on that host"
        )
    with _dial(address) as connection:
        try:
            channel = Channel(connection, token, serving=False)
            channel.send("hello")
            channel.receive()
        except ChannelError as error:
            raise SttError(
                f"{address} refused: {error}; set the same {TOKEN_VARIABLE} on both hosts"
            ) from None
        with closing(channel), this_host(connection.getsockname()[0], address, receives=False) as host:
            yield Pair(host, _Served(channel, address), address)
            # The figures stand even if the other host has gone by now.
            with suppress(ChannelError):
                channel.send("done")


def _dial(address: str) -> socket.socket:
    """Keeps trying for a while, so that a script may start both hosts at once."""
    deadline = time.monotonic() + _CONNECT_SECONDS
    while True:
        try:
            connection = socket.create_connection((address, CONTROL_PORT), _GREETING_SECONDS)
        except OSError as error:
            if time.monotonic() > deadline:
                raise SttError(
                    f"cannot reach {address} port {CONTROL_PORT}: {error.strerror or error};"
                    f" run `ovs-stt bench --serve {address}` there, and open the port"
                ) from None
            time.sleep(0.2)
        else:
            connection.settimeout(_SILENCE_SECONDS)
            return connection


def _token() -> str:
    token = os.environ.get(TOKEN_VARIABLE, "")
    if 0 < len(token) < _SHORTEST_TOKEN:
        raise SttError(f"{TOKEN_VARIABLE} is too easy to guess; use at least {_SHORTEST_TOKEN} characters")
    return token
