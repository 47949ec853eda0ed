"""Which port receives a frame, clashes, and changes to live ports, on both datapaths."""

import pytest

from ovs_stt.errors import SttError
from tests.support import ping, report, wait_until
from tests.support.network import (
    WIDE_KEY,
    column,
    devices,
    join,
    port_commands,
    probe_frame,
    probe_from,
    received_by,
    send_stt,
    set_flows,
    set_options,
)


@pytest.mark.kernel_datapath
def test_every_rank(network):
    a, b, _ = network.hosts
    ranks = [
        {"in_key": key, "remote_ip": remote} | ({"local_ip": local} if local else {})
        for key in (5, "flow")
        for remote in (b.address, "flow")
        for local in (a.address, None, "flow")
        if (remote, local) != (b.address, "flow")
    ]
    assert len(ranks) == 10
    # Within a rank, legacy_l2 beats ptap.
    ranks.insert(1, ranks[0] | {"packet_type": "ptap"})
    names = [f"rank{number}" for number in range(len(ranks))]
    # In an order that neither their age nor their names explain.
    ports = sorted(zip(names, ranks, strict=True), key=lambda port: port[0][::-1], reverse=True)
    a.switch.vsctl(*(word for name, options in ports for word in port_commands(name, **options)))
    set_flows(
        a, *(f"in_port={name},actions=mod_dl_src:02:00:00:00:00:{n:02x},red" for n, name in enumerate(names))
    )
    for number, name in enumerate(names):
        frame = probe_frame(f"{name}:")
        assert received_by(a.red, lambda: send_stt(b, a.address, frame, key=5), f"{name}:")[11] == number  # noqa: B023
        a.switch.vsctl("del-port", name)


def test_a_clash_fails_the_newcomer(network):
    a, b, _ = network.hosts
    network.connect(a, b)
    a.switch.add_bridge("br1")
    with pytest.raises(SttError, match=r"another: .*stt0"):
        a.switch.add_stt_port("br1", "another", remote_ip=b.address, in_key=WIDE_KEY, out_key="flow")
    set_options(a, "another", remote_ip=b.address, key=1)
    assert column(a, "another", "error") == "[]"
    set_options(a, "another", remote_ip=b.address, key=WIDE_KEY)
    assert "stt0" in column(a, "another", "error")
    assert column(a, "another", "ofport") == "-1"
    assert [port["name"] for port in report(a)["ports"]] == ["stt0"]
    ping(a.red, b.red.address)


def test_a_port_clashes_with_a_device(network):
    a, b, _ = network.hosts
    a.stt("link", "add", "plain", "remote", b.address, "key", "4")
    try:
        with pytest.raises(SttError, match="plain"):
            a.switch.add_stt_port(remote_ip=b.address, key=4)
        with pytest.raises(SttError, match="plain"):
            a.switch.add_stt_port(name="plain", remote_ip=b.address, key=5)
        assert [(port["owner"], port["in_key"]) for port in report(a)["ports"]] == [("link", "0x4")]
        a.switch.vsctl("del-port", "plain")
    finally:
        a.stt("link", "del", "plain")


def test_two_ports_swap_keys(network):
    a, b, _ = network.hosts
    a.switch.vsctl(
        *port_commands("stt1", remote_ip=b.address, key=1), *port_commands("stt2", remote_ip=b.address, key=2)
    )
    set_flows(a, *join("red", "stt1"), *join("blue", "stt2"))
    a.switch.vsctl(
        "set", "interface", "stt1", "options:key=2", "--", "set", "interface", "stt2", "options:key=1"
    )
    assert (probe_from(a.red, "red").key, probe_from(a.blue, "blue").key) == (2, 1)


def test_a_live_port_changes_kind_and_type_and_keeps_its_ofport(network):
    a, b, _ = network.hosts
    before = devices(a)
    network.connect(a, b, key=0)
    ofport = column(a, "stt0", "ofport")
    fixed, flow = {"remote_ip": b.address}, {"remote_ip": b.address, "key": "flow"}
    steps = [("stt", flow), ("stt", fixed), ("internal", {}), ("stt", fixed), ("vxlan", fixed), ("stt", flow)]
    for type, options in [*steps, ("geneve", fixed)]:
        set_options(a, "stt0", f"type={type}", **options)
        assert a.switch.vsctl("get", "interface", "stt0", "ofport", "error").split() == [ofport, "[]"], type
        if type == "stt":
            ping(a.red, b.red.address)
        else:
            assert report(a)["ports"] == []
    a.switch.vsctl("del-port", "stt0")
    # The real Geneve port's device is the switch's to remove.
    assert devices(a) - {"genev_sys_6081"} == before


def test_a_port_that_clashed_with_a_link_device_works_when_that_goes(network):
    a, b, _ = network.hosts
    a.stt("link", "add", "rival", "remote", b.address, "key", "5")
    try:
        a.switch.vsctl(*port_commands("stt0", remote_ip=b.address, key=5), check=False)
        assert "rival" in column(a, "stt0", "error")
    finally:
        a.stt("link", "del", "rival")
    wait_until(lambda: column(a, "stt0", "error") == "[]", "the port")
    set_flows(a, *join("red"))
    assert probe_from(a.red).key == 5
