"""Running `ovs-stt` as a user does, and a result made of known figures."""

import subprocess

from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result, Series
from ovs_stt.bench.rounds import BARE, STT, VXLAN
from ovs_stt.bench.settings import Settings
from ovs_stt.bench.targets import Judge
from ovs_stt.bench.workloads import WORKLOADS
from ovs_stt.lab import STT_COMMAND

MACHINE = {
    "cpu": "Model <1> & Co",
    "cores": 2,
    "kernel": "6.1.0",
    "nic": "eth0",
    "driver": "veth",
    "mtu": 1500,
    "rx_queues": 1,
    "tx_queues": 4,
}


def ovs_stt(*arguments):
    return subprocess.run([*STT_COMMAND, *map(str, arguments)], capture_output=True, text=True)


def row(name, bare, vxlan, stt, cpu=(1, 1, 1), slow_path_share=0.0):
    series = [
        Series(contender, [value], {"machine": [time]})
        for contender, value, time in zip((BARE, VXLAN, STT), (bare, vxlan, stt), cpu, strict=True)
    ]
    series[-1].slow_path_share = slow_path_share
    return Result(name, "some work", "Gbit/s", series, cpu_unit="ms/Gbit")


def judged(*rows):
    """A report of the rows, each with the targets that the benchmark sets for it."""
    for result in rows:
        name, _, profile = result.name.partition("-")
        (work,) = (work for work in WORKLOADS if work.name == name)
        result.targets = work.targets(Judge(result, profile))
    return Report("0.1.0", "2026-01-01T00:00:00+00:00", Settings(), {"lab": MACHINE}, 0.0, list(rows))
