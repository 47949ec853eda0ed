"""The table, the JSON and the chart, and what the command says to bad input."""

import json
from xml.etree import ElementTree

import pytest

from ovs_stt.bench.report import Report
from ovs_stt.bench.results import Result, Series
from ovs_stt.bench.rounds import FAST_VXLAN
from ovs_stt.bench.table import as_markdown, as_text, number
from tests.bench.support import MACHINE, judged, ovs_stt, row

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def report():
    return judged(row("tcp1-tso", 20, 8, 16, cpu=(50, 200, 60)), row("tcp1-wire", 8, 8, 7.8))


@pytest.fixture
def saved(report, tmp_path):
    path = tmp_path / "result.json"
    path.write_text(report.to_json())
    return path


def test_json_reads_back_and_holds_the_derived_figures(report, saved):
    assert Report.load(saved) == report
    document = json.loads(saved.read_text())
    stt = document["rows"][0]["series"][2]
    assert document["format"] == 1
    assert (stt["median"], stt["ratio_to_bare"], stt["ratio_to_vxlan"]) == (16, 0.8, 2)
    assert document["rows"][0]["targets"][0]["verdict"] == "missed"


def test_a_field_that_a_result_lacks_gets_its_default(report, saved):
    document = json.loads(saved.read_text())
    del document["settings"]["trials"], document["rows"][0]["error"]
    del document["rows"][0]["series"][0]["commands"], document["rows"][0]["targets"][0]["met_because"]
    saved.write_text(json.dumps(document))
    assert Report.load(saved) == report


def test_the_table_shows_figures_ratios_and_verdicts(saved):
    done = ovs_stt("bench", "--load", saved)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 0
    assert "2 cores" in lines[1] and "eth0 (veth), MTU 1500, 1 rx and 4 tx queues" in lines[1]
    assert "STT 16.0 Gbit/s 0.80 2.00 60.0 ms/Gbit slow path 0%" in lines
    assert "MISSED: STT / VXLAN = 2.000, at least 3" in lines
    assert "met (0.97 of the bare link): STT / VXLAN = 0.975, at least 1" in lines
    assert lines[-1] == "Targets: 3 met, 1 missed."


def test_markdown_and_chart(saved, tmp_path):
    chart = tmp_path / "chart.svg"
    lines = ovs_stt("bench", "--load", saved, "--markdown", "--chart", chart).stdout.splitlines()
    assert "|  | STT | 16.0 Gbit/s |  | 0.80 | 2.00 | 60.0 ms/Gbit | slow path 0% |" in lines
    assert "| `tcp1-tso` | STT / VXLAN | 2.000 | at least 3 | MISSED |" in lines
    _background, *bars = (float(bar.get("width")) for bar in ElementTree.parse(chart).iter(f"{SVG}rect"))
    assert [20 * bar / bars[0] for bar in bars] == pytest.approx([20, 16, 8, 8, 7.8, 8], abs=0.01)


def test_a_failed_row_and_a_busy_machine_are_reported(report, saved):
    report.rows.append(Result("rr1-wire", "some work", "", error="STT: no answer"))
    report.background_load = 1.2
    saved.write_text(report.to_json())
    done = ovs_stt("bench", "--load", saved)
    assert done.returncode == 1
    assert "failed: STT: no answer" in done.stdout and "Other work kept 1.2 cores busy" in done.stdout


@pytest.mark.parametrize(
    ("accelerated", "words"),
    [
        (Series(FAST_VXLAN, [24], {"sender": [50]}), "is 3.0 times as fast and needs 75% less CPU time"),
        (Series(FAST_VXLAN, [8.1], {"sender": [100]}), "is about as fast and needs 50% less CPU time"),
        (Series(FAST_VXLAN, [6], {"sender": [300]}), "is 25% slower and needs 50% more CPU time"),
        (Series(FAST_VXLAN, [9], left_alone_because="IPsec protects its traffic"), "You gain nothing"),
    ],
)
def test_a_run_between_two_hosts_ends_with_the_gain(report, accelerated, words):
    report.rows[0].series.append(accelerated)
    assert as_text(report).splitlines()[-1].startswith("Targets")
    report.machines = {"sender": MACHINE, "receiver": MACHINE}
    assert words in as_text(report).splitlines()[-1] == as_markdown(report).splitlines()[-1]


def test_numbers_keep_three_digits():
    values = (0, 0.0123, 0.5, 9.999, 16.04, 99.99, 12345.6)
    assert [number(value) for value in values] == ["0", "0.012", "0.50", "10.0", "16.0", "100", "12346"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("tcp1-wyre", "did you mean tcp1-wire?"),
        ("tcp1 --all", "do not go with --all"),
        ("--rounds 0", "not a whole number from 1"),
        ("--seconds nan", "not a number from"),
        ("--congestion nonesuch", "no congestion control 'nonesuch'"),
        ("--output {folder}/missing/x.json", "cannot write"),
        ("rr1 --chart {folder}/x.svg", "add tcp1"),
        ("count-ping --only flwo", "no contender 'flwo'"),
        ("tcp1 --only flow", "are for counted rows"),
        ("count --daemon-from {folder}", "no checkout with a built engine"),
        ("--peer somewhere", "not an IPv4 address"),
        ("loss1 --peer 192.0.2.2", "no row between two hosts"),
        ("--load {folder}/junk", "is no benchmark result"),
        ("--load {folder}/newer", "has format 2"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, complaint, tmp_path):
    (tmp_path / "junk").write_text('{"format": 1, "rows": [3]}')
    (tmp_path / "newer").write_text('{"format": 2}')
    done = ovs_stt("bench", *arguments.format(folder=tmp_path).split())
    assert done.returncode and not done.stdout
    assert complaint in done.stderr and "Traceback" not in done.stderr
