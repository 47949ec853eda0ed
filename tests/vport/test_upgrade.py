"""An upgrade from version 0.1.0, one host at a time, under traffic."""

from pathlib import Path

import pytest

from tests.support import BOTH_DATAPATHS, ping, released, report, wait_until
from tests.support.network import (
    WIDE_KEY,
    Network,
    await_switch,
    blocked_ports,
    connect_both_kinds,
    join,
    ofports,
    set_flows,
    without_loss,
)


def upgrade(host):
    before, rows, blocked = report(host), ofports(host), blocked_ports(host)
    assert str(released.FOLDER) in Path(f"/proc/{host.daemon.pid}/environ").read_text()
    log_before = host.switch.vswitchd.log()
    host.daemon.stop()
    host.daemon.start()
    await_switch(host)

    after = report(host)
    assert (ofports(host), after["faults"]) == (rows, [])
    assert set(blocked_ports(host)) >= set(blocked)
    for old, new in zip(before["ports"], after["ports"], strict=True):
        assert new | {"counters": None, "path": None} == old | {"counters": None, "path": None}
        assert (new["path"] or {}).items() >= (old["path"] or {}).items()
        assert all(new["counters"][name] >= count for name, count in old["counters"].items())
        assert old["counters"]["rx_packets"] > 0
    for group in ("counters", "drops"):
        assert all(after[group][name] >= count for name, count in before[group].items())
    log = host.switch.vswitchd.log().removeprefix(log_before)
    assert "stt.sock" not in log
    assert "deleted interface" not in log


def is_upgraded(host):
    """On the userspace datapath, a port with a fixed peer then has a secret address in the peer's place."""
    return host.switch.datapath == "system" or "remote_ip=fe" in host.switch.appctl("dpif/show")


@pytest.mark.usefixtures("released_version")
@pytest.mark.timeout(600)
@pytest.mark.parametrize("datapath", BOTH_DATAPATHS)
def test_an_upgrade_loses_no_ping_port_or_counter(make_lab, datapath):
    lab = make_lab()
    for host in lab.hosts:
        host.daemon.start(env={"PYTHONPATH": str(released.FOLDER)})
    a, b = connect_both_kinds(Network(lab, datapath))
    # On the userspace datapath, these made the released version add guard flows and turn IPv6 off.
    a.add_addresses("br0", "10.9.0.1/24")
    a.ip("link add vm0 type veth peer name vm1")
    a.switch.add_port("br0", "vm0")
    for host, peer in ((a, b), (b, a)):
        ends = f"set_field:{host.address}->tun_src,set_field:{peer.address}->tun_dst,"
        wide_key = f"set_field:0xffffff->tun_id,set_field:{WIDE_KEY:#x}->tun_metadata0,"
        from_peer = f"tun_src={peer.address},tun_dst={host.address}"
        host.switch.add_stt_port(name="stt2", remote_ip=peer.address, in_key=2, out_key="flow")
        host.add_tenant("green", f"198.51.100.{host.number}/24")
        set_flows(
            host,
            *join("red"),
            f"in_port=blue,actions={ends}{wide_key}stt1",
            f"in_port=stt1,{from_peer},tun_id=0xffffff,tun_metadata0={WIDE_KEY:#x},actions=blue",
            "in_port=green,actions=set_field:2->tun_id,stt2",
            f"in_port=stt2,tun_src={peer.address},actions=green",
        )
        host.stt("link", "add", "plain", "remote", peer.address, "key", "9")
        host.add_addresses("plain", f"203.0.113.{host.number}/24")
    routes = [(one, other, other.address) for one, other in zip(a.tenants, b.tenants, strict=True)]
    routes.append((a, b, "203.0.113.2"))
    for client, _, address in routes:
        ping(client, address)

    def guards():
        disabled = a.run("cat", "/proc/sys/net/ipv6/conf/vm0/disable_ipv6").stdout != "0\n"
        return disabled, "actions=drop" in a.switch.ofctl("dump-flows", "br0")

    assert guards() == (datapath == "netdev",) * 2
    with without_loss(*routes, interval=0.02):
        upgrade(a)
        upgrade(b)
        for host in (a, b):
            wait_until(lambda: is_upgraded(host), "the flow ports' new form")  # noqa: B023
        wait_until(lambda: guards() == (False, False), "the guards to go")
    a.switch.add_stt_port(name="fresh", remote_ip=b.address, key=3)
