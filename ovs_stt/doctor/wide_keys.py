"""Reports on the test frames that the daemon sends along the path of wide keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from ovs_stt.doctor.finding import Finding, Level, Report, passed
from ovs_stt.doctor.underlay import filter_selector, ingress_filters
from ovs_stt.engine.status import KeyProblem
from ovs_stt.linux import mirred

_LOOPBACK: Final = 1
_PLACES: Final = {"tun_id": "tun_id", "option": "the wide-key option"}


def check_wide_keys(report: Report) -> Iterator[Finding]:
    targets = report["wide_keys"]
    broken = [target for target in targets if not target["works"]]
    if broken:
        cause = broken[0]["problem"] or "no test frame has come through the helper bridge and lo"
        others = f" and {len(broken) - 1} more" if broken[1:] else ""
        yield Finding(
            Level.ERROR,
            "wide_keys_dropped",
            f"Frames with wide keys do not reach {broken[0]['device']}{others}: {cause}.",
            _fix(broken[0]["problem_code"]),
        )
    elif targets:
        places = " and ".join(sorted({_PLACES[target["form"]] for target in targets}))
        yield passed(f"A test frame with a wide key reached the switch whole, in {places}.")


def _fix(problem: str | None) -> str:
    if problem == KeyProblem.LOOPBACK_DOWN:
        return "ip link set lo up"
    if problem == KeyProblem.NO_FILTERS:
        return "modprobe -a cls_fw act_bpf act_mirred && tc qdisc show dev lo"
    ahead = [
        each
        for each in ingress_filters(_LOOPBACK)
        if each.priority < mirred.PRIORITY and not mirred.is_ours(each)
    ]
    if ahead and not problem:
        return (
            f"tc filter del dev lo ingress {filter_selector(ahead[0])}"
            f"  # another program's; add it again with a pref above {mirred.PRIORITY}"
        )
    return "systemctl restart ovs-vswitchd  # first look in its log for the cause"
