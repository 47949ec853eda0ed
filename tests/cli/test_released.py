"""A program or script that was written against version 0.1.0 still works."""

import importlib.util
import json
from ipaddress import ip_address
from pathlib import Path

import pytest

from ovs_stt import doctor
from ovs_stt.daemon import logs
from ovs_stt.daemon.commands import Commands
from ovs_stt.daemon.metrics import Metrics
from ovs_stt.daemon.report import build_report
from ovs_stt.engine.status import EngineStatus, PathStatus, PortCounters, PortStatus, Stray
from ovs_stt.engine.tables.drops import COUNTERS, DROP_REASONS
from ovs_stt.relay.options import parse_options
from ovs_stt.vport import Adapter
from tests.cli.surface import surface

pytestmark = pytest.mark.unit

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())
PEER = ip_address("192.0.2.2")
PATH_FIELDS = "remote local device carrier_up mtu problem"
PORT_COUNTERS = "rx_packets rx_bytes rx_dropped tx_packets tx_bytes tx_dropped"
FINDINGS = """
    daemon_fault error foreign_filter ipsec_policy no_allow_list no_carrier no_daemon
    no_route no_tso not_listening not_probed note offloads_off path_mtu peer_not_allowed peer_not_listening
    peer_silent peer_unreachable port_down port_mtu port_refused relay_bypassed small_buffers
    stateful_firewall switch_disconnected switch_down unknown_key userspace_tso_off warning wrong_device
"""


def lacking(names, present):
    return [name for name in names.split() if name not in present]


def takes_the_same_calls(old, new):
    """A leading star marks a keyword-only parameter, whose place is free. Additions must be optional."""
    positional = [each for each in old if not each.startswith("*")]
    # A parameter may gain a default.
    kept = [each if each in old else each.partition("=")[0] for each in new]
    return (
        kept[: len(positional)] == positional
        and set(old) <= set(kept)
        and all("=" in each for each in set(new) - set(old))
    )


def is_kept(old, new):
    return takes_the_same_calls(old, new) if isinstance(old, list) else old in (None, new)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (["a", "b=1", "*c=2"], True),
        (["a=0", "b=1", "d=3", "*e=4", "*c=2"], True),
        (["a", "d=3", "b=1", "*c=2"], False),
        (["a", "b=2", "*c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*c=2", "*d"], False),
    ],
)
def test_a_changed_signature_is_noticed(new, expected):
    assert takes_the_same_calls(["a", "b=1", "*c=2"], new) == expected


def test_names_signatures_options_and_stored_bytes():
    now = surface()
    broken = {
        name: (old, now.get(name, "gone"))
        for name, old in RELEASED.items()
        if name not in now or not is_kept(old, now[name])
    }
    assert broken == {}


@pytest.mark.parametrize(
    "name",
    ["ovs_stt.__main__", "ovs_stt.cli.main", "ovs_stt_controller.app", "ovs_stt_controller.prepare_ryu"],
)
def test_modules_that_the_manual_and_the_units_name(name):
    assert importlib.util.find_spec(name)


def test_control_commands_and_log_modules():
    commands = "list-commands version exit vlog/list vlog/set "
    commands += "stt/show stt/show-json stt/link-add stt/link-del stt/path"
    assert lacking(commands, Commands(None, dict, list, print).table) == []
    assert lacking("cli engine vport", logs.list_levels().split()) == []


def test_port_options():
    options = {
        "remote_ip": "192.0.2.2",
        "local_ip": "192.0.2.1",
        "key": "1",
        "in_key": "2",
        "out_key": "3",
        "dst_port": "9",
        "tos": "4",
        "ttl": "5",
        "df_default": "false",
        "csum": "true",
        "egress_pkt_mark": "6",
        "packet_type": "ptap",
        "local_bypass": "true",
    }
    assert parse_options("stt0", options).warnings == ()


def test_findings():
    source = "".join(path.read_text() for path in Path(doctor.__file__).parent.glob("*.py"))
    assert [name for name in FINDINGS.split() if f'"{name}"' not in source] == []


@pytest.fixture
def report(tmp_path):
    path = PathStatus(PEER)
    port = PortStatus(parse_options("stt0", {"remote_ip": str(PEER)}).spec, PortCounters(), path, True)
    counts = dict.fromkeys(COUNTERS, 0), dict.fromkeys(DROP_REASONS, 0)
    status = EngineStatus([port], [path], [], [], *counts, [Stray(PEER, PEER, 7471, 1, 1)])
    return json.loads(json.dumps(build_report(status, Adapter(None, tmp_path).status(), [])))


def test_json_fields(report):
    (port,) = report["ports"]
    assert report["format"] == 1
    for fields, holder in (
        ("version pid faults underlays allow ports paths counters drops strays ovs", report),
        ("database_connected switch_connected errors", report["ovs"]),
        ("remote local dst_port key frames", report["strays"][0]),
        ("name device owner kind attached remote local in_key out_key dst_port tos ttl", port),
        ("dont_fragment local_bypass mark", port),
        (PORT_COUNTERS, port["counters"]),
        (PATH_FIELDS, port["path"]),
        (PATH_FIELDS, report["paths"][0]),
    ):
        assert lacking(fields, holder) == []


def test_metrics(report):
    page = Metrics(lambda: report)._scrape(b"GET /metrics HTTP/1.0\r\n\r\n").decode()
    series = {line.partition(" ")[0] for line in page.splitlines()}
    totals = "rx_segments tx_segments tx_tso_frames slow_path_segments peer_lookups bypassed_frames"
    expected = {
        *(f'ovs_stt_port_{name}_total{{port="stt0"}}' for name in PORT_COUNTERS.split()),
        *(f"ovs_stt_{name}_total" for name in totals.split()),
        *(f"ovs_stt_{name}" for name in ("ports", "ports_in_error", "healthy", "switch_connected")),
        'ovs_stt_port_up{port="stt0"}',
        'ovs_stt_drops_total{reason="no_port"}',
        f'ovs_stt_build_info{{version="{report["version"]}"}}',
        "process_resident_memory_bytes",
    }
    assert expected - series == set()
