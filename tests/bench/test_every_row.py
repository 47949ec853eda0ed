"""Each kind of row runs through the real command and the real tunnels. No speed is asserted."""

import json

import pytest

from ovs_stt.bench.rows import ALL_ROWS
from tests.bench.support import ovs_stt

# One run serves every test here, and counts against the first.
pytestmark = pytest.mark.timeout(600)

TUNNELS = ["bare link", "VXLAN", "STT"]
# The rows left out differ from one of these only in a number or in the profile.
CONTENDERS = {
    "tcp1-tso": TUNNELS,
    "accelerator-modern": ["bare link", "VXLAN", "VXLAN, accelerated"],
    "queues-wire": [
        f"{name}, {work}"
        for name in ("bare link", "STT")
        for work in ("1 stream on 1 CPU", "8 streams on 2 CPUs")
    ],
    "rr200-wire": TUNNELS,
    "udp1472-wire": TUNNELS,
    "fairness-wire": TUNNELS,
    "flow-tso": ["STT", "STT flow path"],
    "ovs-tso": ["bare link", "VXLAN", "OVS VXLAN port", "STT"],
    "bypass-rr": [*TUNNELS, "STT local_bypass"],
    "crowded-wire": [*TUNNELS, "STT, many ports"],
}
SCALE = ["ports-many", "ports-one-more", "ports-memory", "ports-idle"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "result.json"
    brief = ("--alone", "--rounds", 1, "--seconds", 0.05, "--ports", 5)
    done = ovs_stt("bench", *CONTENDERS, "ports", *brief, "--json", "--output", path)
    assert done.returncode == 0, done.stderr
    assert done.stdout == path.read_text()
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def rows(result):
    return {row["name"]: row for row in result["rows"]}


@pytest.mark.parametrize("name", CONTENDERS)
def test_every_contender_carries_traffic(rows, name):
    assert [series["contender"] for series in rows[name]["series"]] == CONTENDERS[name]
    assert all(series["median"] > 0 and series["commands"] for series in rows[name]["series"])
    assert rows[name]["targets"] and all(target["value"] is not None for target in rows[name]["targets"])


@pytest.mark.parametrize("name", CONTENDERS)
def test_the_engine_saw_the_segments_of_the_stt_contenders_alone(rows, name):
    for series in rows[name]["series"]:
        sends_segments = series["contender"].startswith("STT") and "bypass" not in series["contender"]
        assert (series["slow_path_share"] is not None) == sends_segments, series["contender"]


def test_a_row_says_why_the_accelerator_stood_aside(rows):
    assert "offloads the tunnel" in rows["accelerator-modern"]["series"][2]["left_alone_because"]


def test_the_accelerator_is_measured_at_the_settings_that_suit_vxlan_best(rows):
    _, plain, accelerated = rows["accelerator-modern"]["series"]
    assert (accelerated["settings"], accelerated["calibration"]) == (plain["settings"], {})


def test_vxlan_runs_at_the_best_of_its_four_settings(rows):
    vxlan = rows["tcp1-tso"]["series"][1]
    assert len(vxlan["calibration"]) == 4 and all(vxlan["calibration"].values())
    assert vxlan["calibration"][vxlan["settings"]] == max(vxlan["calibration"].values())


def test_the_machine_and_its_cpu_time_are_reported(result, rows):
    assert result["machines"]["lab"]["driver"] == "veth"
    assert all(set(series["median_cpu"]) == {"machine"} for series in rows["tcp1-tso"]["series"])


def test_the_scale_rows_are_measured(rows):
    assert all(target["value"] is not None for name in SCALE for target in rows[name]["targets"])
    assert [len(rows[name]["targets"]) for name in SCALE] == [1, 3, 1, 0]
    # A Python process: this would show a wrong unit.
    assert 5 < rows["ports-memory"]["series"][0]["median"] < 1000


def test_list_names_every_row():
    listed = [line.split()[0] for line in ovs_stt("bench", "--list").stdout.splitlines()]
    assert listed == [row.name for row in ALL_ROWS]
