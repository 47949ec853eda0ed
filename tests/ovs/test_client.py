"""The JSON-RPC client, against Open vSwitch's own programs."""

import pytest

from ovs_stt.errors import SttError
from ovs_stt.ovs.client import Client, RefusedError, connect_to_switch, request
from ovs_stt.ovs.values import mapping, members, uuids


def test_the_database_and_a_switch_with_its_own_control_socket(make_lab):
    (host,) = make_lab(hosts=1).hosts
    database = host.rundir / "db.sock"
    assert request(database, "list_dbs") is None
    host.switch.database.start()
    with pytest.raises(SttError, match="control socket"):
        connect_to_switch(host.rundir)
    host.spawn("ovs-vswitchd", f"unix:{database}", f"--unixctl={host.directory}/elsewhere")
    host.switch.add_bridge("br0", "external_ids:owner=red")

    with Client(database) as client:
        with pytest.raises(RefusedError, match="unknown database"):
            client.call("get_schema", "missing")
        (result,) = client.call("transact", "Open_vSwitch", {"op": "select", "table": "Bridge", "where": []})
    (row,) = result["rows"]
    assert uuids(row["ports"]) == [host.switch.vsctl("get", "port", "br0", "_uuid")]
    assert (members(row["controller"]), mapping(row["external_ids"])) == ([], {"owner": "red"})

    with connect_to_switch(host.rundir) as switch:
        assert "br0" in switch.call("ofproto/list")
        with pytest.raises(RefusedError, match="not a valid command"):
            switch.call("nonsense")
