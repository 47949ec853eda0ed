"""No emulated NIC has a table of tunnel ports, so the kernel's reply is built as its header describes it."""

import struct

import pytest

from ovs_stt.doctor.tunnel_offloads import judge_tables
from ovs_stt.linux.netlink import Raw, attribute
from ovs_stt.linux.tunnel_offloads import tables_in

pytestmark = pytest.mark.unit

NESTED = 0x8000
OURS, GENEVE, VXLAN = 61440, 6081, 4789


def table(size, *ports):
    entries = (attribute(1, port.to_bytes(2)) + attribute(2, bytes(4)) for port in ports)
    parts = attribute(1, struct.pack("=I", size)) + attribute(NESTED | 2, b"")
    return attribute(NESTED | 1, parts + b"".join(attribute(NESTED | 3, entry) for entry in entries))


@pytest.mark.parametrize(
    ("geneve_table", "real", "is_taken"),
    [
        (table(1, OURS), {GENEVE}, True),
        (table(1, OURS), set(), False),
        (table(1, GENEVE), {GENEVE}, False),
        (table(2, OURS, GENEVE), {GENEVE}, False),
        (table(1, GENEVE), {GENEVE, 6082}, False),
    ],
    ids=["taken", "no-real-tunnel", "real-came-first", "room-for-both", "not-our-doing"],
)
def test_a_backing_port_in_a_nics_last_place(geneve_table, real, is_taken):
    header = attribute(NESTED | 1, attribute(1, bytes(4)) + attribute(2, b"eth0\0"))
    reply = Raw(0, bytes(20) + header + attribute(NESTED | 2, table(1, VXLAN) + geneve_table))
    findings = list(judge_tables(tables_in(reply), {OURS}, real))
    assert [(each.message.split()[0], "genev_sys_61440" in each.fix) for each in findings] == [
        ("eth0", True)
    ] * is_taken
