"""Many ports on one switch: how long they take through the relay, and what the daemon then costs."""

from __future__ import annotations

import os
import resource
import signal
import time
from contextlib import ExitStack
from pathlib import Path

from ovs_stt.bench import machine
from ovs_stt.bench.calibration import in_turn
from ovs_stt.bench.progress import Progress
from ovs_stt.bench.results import Result, Series, Target
from ovs_stt.bench.settings import Settings
from ovs_stt.errors import SttError
from ovs_stt.lab import Host, Lab

DIRECT, RELAYED, FIXED = "system, no relay", "system, relay", "stt, relay"
FIRST_FLOW, FLOW = "first stt flow, relay", "stt flow, relay"
MOST_TRANSACTIONS = 3
MOST_MEGABYTES = 100
# "No CPU", with room for a watchdog's timer.
_TIMEOUT = 300
# The relay does not keep `ovs-vsctl` waiting for an overloaded engine. The ports then follow later.
_ENGINE_IS_LATE = "engine is not answering"


def measure(settings: Settings, progress: Progress) -> list[Result]:
    count = settings.ports
    # The switch needs a socket for each port. Its start scripts raise this limit too.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    many = Result("ports-many", f"{count} ports in one transaction", "s", [Series(DIRECT), Series(FIXED)])
    rounds = min(settings.rounds, MOST_TRANSACTIONS)
    for number in range(rounds):
        # Each round has new switches; the last one's serve the other two rows.
        with ExitStack() as stack:
            hosts = {}
            for series in many.series[:: -1 if number % 2 else 1]:
                progress.step(f"round {number + 1} of {rounds}, {series.contender}", number / rounds)
                host = hosts[series.contender] = _start_switch(stack, relay=series.contender == FIXED)
                if series.contender == DIRECT:
                    _add_veths(host, [f"port{index}" for index in range(count)])
                ports = {f"port{index}": _columns(series.contender, index + 1) for index in range(count)}
                machine.settle(settings.ports / 300)
                series.samples.append(time_adding(host, ports))
            if number == rounds - 1:
                others = [
                    _one_more(hosts[DIRECT], hosts[FIXED], settings, progress),
                    *_daemon_cost(hosts[FIXED], settings, progress),
                ]
            # Closing those sockets takes many seconds, which the switches can spend side by side.
            for host in hosts.values():
                os.kill(host.switch.vswitchd.pid, signal.SIGKILL)
    many.targets = [Target(f"{FIXED} / {DIRECT}", many.ratio(FIXED, DIRECT), at_most=3)]
    return [many, *others]


def _start_switch(stack: ExitStack, relay: bool) -> Host:
    (host,) = stack.enter_context(Lab(hosts=1)).hosts
    # New devices would greet their links, and the bridge would flood each greeting to every port.
    host.sysctl({"net.ipv6.conf.default.disable_ipv6": 1})
    host.switch.start(relay=relay)
    host.switch.add_bridge()
    return host


def _add_veths(host: Host, names: list[str]) -> None:
    host.ip(
        *(f"link add {name} up type veth peer name {name}-peer" for name in names),
        *(f"link set {name}-peer up" for name in names),
    )


def _columns(contender: str, key: int) -> list[str]:
    if contender in (DIRECT, RELAYED):
        return []
    remote = "192.0.2.2" if contender == FIXED else "flow"
    return ["type=stt", f"options:remote_ip={remote}", f"options:key={key}"]


def time_adding(host: Host, ports: dict[str, list[str]]) -> float:
    """Seconds until every port has its ofport, which is normally when `ovs-vsctl` returns."""
    # `ovs-vsctl` rebuilds its list of ports at each add-port that follows a set, so the sets come last.
    words = [word for name in ports for word in ("--", "add-port", "br0", name)]
    for name, columns in ports.items():
        words += ["--", "set", "interface", name, *columns] if columns else []
    started = time.monotonic()
    host.run("ovs-vsctl", *words, timeout=_TIMEOUT)
    while True:
        seconds = time.monotonic() - started
        ready = host.switch.vsctl("--bare", "--columns=name", "find", "interface", "ofport>0").split()
        missing = sorted(ports.keys() - ready)
        if not missing:
            return seconds
        error = host.switch.vsctl("--if-exists", "get", "interface", missing[0], "error")
        if seconds > _TIMEOUT or not (error == "[]" or _ENGINE_IS_LATE in error):
            raise SttError(f"the switch did not take {len(missing)} of the ports; {missing[0]}: {error}")
        time.sleep(0.5)


def _one_more(direct: Host, relayed: Host, settings: Settings, progress: Progress) -> Result:
    title = f"one more port beside {settings.ports}"
    baseline, system, fixed, flow, first_flow = map(Series, (DIRECT, RELAYED, FIXED, FLOW, FIRST_FLOW))
    result = Result("ports-one-more", title, "ms", [baseline, system, fixed, flow, first_flow])
    for host in (direct, relayed):
        _add_veths(host, ["extra"])

    def add(series: Series, name: str, key: int) -> None:
        machine.settle(settings.ports / 1000)
        progress.step(f"one more port: {series.contender}", 0.9)
        host = direct if series.contender == DIRECT else relayed
        series.samples.append(1000 * time_adding(host, {name: _columns(series.contender, key)}))

    for series in in_turn([baseline, system, fixed, flow], settings.rounds):
        names = ["extra" if series in (baseline, system) else "extra-stt"]
        if series is flow:
            # On the userspace datapath, a host's first flow port also builds the helper bridge.
            names.append("first-flow")
            add(first_flow, names[1], settings.ports + 2)
        add(series, names[0], settings.ports + 1)
        host = direct if series is baseline else relayed
        host.switch.vsctl(*(word for name in names for word in ("--", "del-port", name)))
    result.targets = [
        Target(f"{contender} / {DIRECT}", result.ratio(contender, DIRECT), at_most=2)
        for contender in (RELAYED, FIXED, FLOW)
    ]
    return result


def _daemon_cost(host: Host, settings: Settings, progress: Progress) -> list[Result]:
    progress.step("watching the idle daemon", 0.95)
    machine.settle(settings.ports / 300)
    process = Path("/proc", str(host.daemon.pid))
    # With the defaults this spans two of the switch's five-second updates of its statistics.
    seconds = min(settings.seconds * settings.rounds * 4, 60)
    before = machine.process_seconds(host.daemon.pid)
    time.sleep(seconds)
    idle = 100 * (machine.process_seconds(host.daemon.pid) - before) / seconds
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    now, peak = (int(status[name].split()[0]) * 1024 / 1e6 for name in ("VmRSS", "VmHWM"))
    return [
        Result(
            "ports-memory",
            f"the daemon's resident memory with {settings.ports} ports",
            "MB",
            [Series("now", [now]), Series("peak", [peak])],
            [Target("peak, MB", peak, at_most=MOST_MEGABYTES)],
        ),
        Result(
            "ports-idle",
            f"the daemon's CPU time over {seconds:g} idle seconds with {settings.ports} ports",
            "% of a core",
            [Series("daemon", [idle])],
        ),
    ]
