"""From version 0.1.0: its file, and the flows that it leaves on the switches."""

import json
from pathlib import Path

import pytest

from ovs_stt_controller.config import load_config
from ovs_stt_controller.policy.report import describe_config
from tests.controller.site import BROADCAST, make_frame, new_mac, steady_ping
from tests.support import ping, released, wait_until


@pytest.mark.unit
def test_a_file_of_the_released_version_means_what_it_meant():
    path = Path(__file__).with_name("released_networks.yaml")
    now = describe_config(load_config(path))
    assert [warning.partition(": ")[2] for warning in now.pop("warnings")] == [
        "no host matches 'rack[21-30]'"
    ]
    assert [host.pop("connects_from") for host in now["hosts"]] == [[]] * 4
    assert now == json.loads(path.with_suffix(".json").read_text())


@pytest.mark.usefixtures("released_version")
def test_an_upgrade_of_the_controller_loses_no_ping_and_no_learned_address(site):
    site.controller.stop()
    site.lab.each(lambda host: host.switch.ofctl("del-flows", "br0"))
    site.controller.start(env={"PYTHONPATH": str(released.FOLDER)})
    site.wait_until_in_sync()
    assert "unassigned_ports" not in site.switch_status("a"), "this is not the released version"
    mac = new_mac()
    site.expect("c-blue0", make_frame(mac, BROADCAST), ["a-blue0", "b-blue0"])
    ping(site["a-blue0"], "198.51.100.2")
    ping(site["b-red0"], "198.51.100.3")
    with steady_ping(site["a-blue0"], "198.51.100.2"), steady_ping(site["b-red0"], "198.51.100.3"):
        site.controller.stop()
        site.controller.start()
        wait_until(lambda: all(switch["in_sync"] for switch in site.controller.status()["switches"]))
    assert [switch["flows_removed"] for switch in site.controller.status()["switches"]] == [0, 0, 0]
    site.expect("a-blue0", make_frame(new_mac(), mac), ["c-blue0"])
