"""`ovs-stt controller --trace` agrees with where frames go."""

import json

from tests.controller.site import BROADCAST, WITH_STATUS, make_frame, new_mac
from tests.support import wait_until


def trace(site, one, other):
    return json.loads(site.controller.fetch(f"/trace?port={one}&port={other}")[1])


def failure(site, one, other):
    report = trace(site, one, other)
    assert not report["can_talk"]
    return f"{report['steps'][-1]['step']}: {report['reason']}"


def test_ports_that_can_talk_and_no_tenant_sees_the_probes(site):
    with site.watching() as received:
        result = site.hosts["a"].stt("controller", "--trace", "a/blue0", "b/blue0")
        assert received(b"ovs-stt trace".ljust(46, b"\0")) == {}
    assert "frames arrive under key 0x1122334455667788 from b to a" in result.stdout
    assert result.stdout.endswith("a/blue0 and b/blue0 can talk.\n")


def test_faults_of_membership(site):
    result = site.hosts["a"].stt("controller", "--trace", "a/red0", "b/blue0", check=False)
    assert result.returncode == 1
    assert "a/red0 is in red, but b/blue0 is in blue" in result.stdout
    site.hosts["a"].add_tenant("rde1")
    blue1 = site.hosts["a"].add_tenant("blue1")
    assert failure(site, "a/red0", "bb/red0") == "membership: the file has no host 'bb'; did you mean 'b'?"
    assert failure(site, "a/red0", "b/red").endswith("has no port 'red'; did you mean 'red0'?")
    assert failure(site, "a/rde1", "b/red0") == "membership: a/rde1 is in no network"
    assert trace(site, "a/blue0", "a/blue1")["can_talk"]
    blue1.ip("link set dev eth0 down")
    wait_until(lambda: trace(site, "a/blue0", "a/blue1")["reason"] == "the link of a/blue1 is down")


def test_faults_of_port_security(site):
    secured = "port_security: true, ports: [{port: a/red0, mac: '02:00:00:00:00:77'}, b/red0"
    site.reload(WITH_STATUS.replace("ports: [a/red0, b/red0", secured))
    assert "port security: host b: port red0 may send nothing" in failure(site, "b/red0", "a/red0")
    site.expect("a-red0", make_frame(new_mac(), BROADCAST), [])
    wait_until(lambda: "host a: port red0 has sent frames from a MAC" in failure(site, "a/red0", "b/red0"))


def test_a_flow_that_takes_the_traffic_first(site):
    switch = site.hosts["b"].switch
    switch.ofctl("add-flow", "br0", "cookie=0x77,priority=45000,in_port=stt0,tun_id=100,actions=drop")
    try:
        site.purge_datapaths()
        site.expect("a-red0", make_frame(new_mac(), BROADCAST), ["c-red0"])
        assert "flows: host b: a flow in table 0 with priority 45000" in failure(site, "a/red0", "b/red0")
        assert trace(site, "a/blue0", "b/blue0")["can_talk"]
    finally:
        switch.ofctl("del-flows", "br0", "cookie=0x77/-1")


def test_a_tunnel_that_is_blocked_one_way(site):
    a, b, _ = site.lab.hosts
    rule = ("to", a.address, "blackhole", "ipproto", "tcp", "dport", "7471")
    b.run("ip", "rule", "add", *rule)
    try:
        assert failure(site, "a/red0", "b/red0").startswith(
            "tunnel: nothing arrives under key 0x64 from b to a"
        )
    finally:
        b.run("ip", "rule", "del", *rule)
