"""The rows that count instructions, and the manual's figures."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ovs_stt.bench import counted as names
from ovs_stt.bench.counted import COUNTED_ROWS
from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result, Series
from ovs_stt.bench.rounds import BARE
from ovs_stt.bench.table import as_text
from tests.bench.support import judged, ovs_stt, row
from tools import figures


def verdicts(name, values):
    (counted,) = (one for one in COUNTED_ROWS if one.name == name)
    result = Result(name, "", "", [Series(contender, [value]) for contender, value in values.items()])
    return {one.subject: one.verdict for one in counted.targets(result)}


@pytest.mark.unit
def test_fewer_instructions_are_better_and_each_nic_has_its_own_targets():
    overhead = {BARE: 1, names.FLOW: 1.1}
    assert verdicts("count-fast-e1000", overhead) == {"STT flow port / bare link": "missed"}
    assert verdicts("count-fast-virtio", overhead) == {"STT flow port / bare link": "met"}
    gain = {names.OVN_GENEVE: 4, names.OVN_FAST: 2}
    assert verdicts("count-tcp-e1000", gain) == {"OVN, Geneve / OVN, accelerated": "met"}
    assert verdicts("count-tcp-virtio", gain) == {"OVN, Geneve / OVN, accelerated": "missed"}


@pytest.mark.unit
@pytest.mark.parametrize("work", ["rr", "answer-4k", "nginx-2k", "udp", "gso", "tap"])
def test_a_port_may_cost_no_more_than_geneve_and_the_accelerator_little_more(work):
    costs = {names.GENEVE: 100, names.FLOW: 101, names.FAST_GENEVE: 105}
    assert list(verdicts(f"count-{work}-virtio", costs).values()) == ["missed", "met"]


@pytest.mark.unit
def test_each_kind_of_port_needs_half_the_rate_of_hosts_with_no_switch():
    rates = {names.HOSTS: 6, names.FIXED: 3.1, names.FLOW: 2.9, names.LINK: 4}
    assert list(verdicts("count-rate-13-vmxnet3", rates).values()) == ["met", "missed", "met"]


@pytest.mark.unit
def test_the_manual_shows_the_figures_of_its_data_file():
    for path, text in figures.drawn(Report.load(figures.DATA_FILE)).items():
        assert path.read_text() == text, f"{path.name} is out of date; run scripts/figures"


@pytest.mark.unit
def test_a_new_row_replaces_only_its_namesake():
    old = judged(row("tcp1-tso", 20, 4, 16), row("tcp1-wire", 8, 7, 7))
    rows = figures.merged(old, judged(row("tcp1-wire", 9, 7, 8))).rows
    assert [(one.name, one.of(BARE).median) for one in rows] == [("tcp1-tso", 20), ("tcp1-wire", 9)]


@pytest.mark.unit
def test_a_new_count_replaces_only_its_contender_and_is_judged_with_the_others():
    def counts(*series):
        return replace(judged(), rows=[Result("count-udp-virtio", "", "", list(series))])

    old = counts(Series(names.GENEVE, [40]), Series(names.FLOW, [44]))
    (merged,) = figures.merged(old, counts(Series(names.FLOW, [36]))).rows
    assert [one.median for one in merged.series] == [40, 36]
    assert [(one.value, one.verdict) for one in merged.targets] == [(0.9, "met")]


@pytest.mark.unit
def test_a_result_of_the_released_version_loads():
    report = Report.load(Path(__file__).parents[1] / "bench/released_result.json")
    assert [series.contender for series in report.rows[0].series] == [BARE, "VXLAN", "STT"]
    assert "STT / VXLAN" in as_text(report)


@pytest.mark.optin
@pytest.mark.timeout(3600)
def test_counts_repeat_and_show_what_a_tunnel_costs(tmp_path):
    rows = ("count-tcp-virtio", "count-ping-virtio")
    done = ovs_stt("bench", *rows, "--only=bare,geneve,flow", "--rounds=5", "--profile", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    bulk, ping = json.loads(done.stdout)["rows"]
    bare, geneve, stt = (series["median"] for series in bulk["series"])
    assert 0.5 < bare < stt < geneve / 2
    assert all(series["spread"] < 0.02 for series in ping["series"])
    assert "bpf_prog_" in (tmp_path / "count-tcp-virtio-flow.txt").read_text()
