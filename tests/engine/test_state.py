"""What the daemon and the eBPF programs must agree on, and what one daemon leaves for the next."""

import re
from ipaddress import ip_address
from pathlib import Path

import pytest

from ovs_stt import engine
from ovs_stt.engine.spec import FLOW, INHERIT, Device, GeneveBacking, MetadataBacking, PortSpec
from ovs_stt.engine.tables import records
from ovs_stt.engine.tables.drops import COUNTERS, DROP_REASONS
from ovs_stt.errors import SttError
from ovs_stt.protocol import DropReason

pytestmark = pytest.mark.unit

FORMAT_1_TAIL = (
    '"dst_port":7471,"tos":0,"ttl":64,"dont_fragment":true,"mark":null,"local_bypass":false,"ptap":false}'
)
FORMAT_1_RECORDS = {
    '{"name":"stt1","owner":"link","attachment":{"name":"stt1","offloads":true,"switch_only":false,'
    '"kind":"device"},"remote":"192.0.2.2","local":null,"in_key":18446744073709551615,"out_key":1,'
    + FORMAT_1_TAIL: PortSpec("stt1", "link", Device("stt1"), ip_address("192.0.2.2"), None, 2**64 - 1, 1),
    '{"name":"flow","owner":"ovs","attachment":{"name":"genev_sys_61000","create":false,"kind":"metadata"},'
    '"remote":"flow","local":"flow","in_key":"flow","out_key":"flow",' + FORMAT_1_TAIL: PortSpec(
        "flow", "ovs", MetadataBacking("genev_sys_61000"), FLOW, FLOW, FLOW, FLOW
    ),
    '{"name":"p","owner":"ovs","attachment":{"name":"c_sys","udp_port":61000,"switch_mac":"02:00:00:00:00:01",'
    '"switch_ipv4":"192.0.2.9","switch_ipv6":"2001:db8::9","keep_destination":true,"kind":"geneve"},'
    '"remote":"2001:db8::2","local":"2001:db8::1","in_key":"flow","out_key":0,"dst_port":9,"tos":"inherit",'
    '"ttl":"inherit","dont_fragment":false,"mark":5,"local_bypass":true,"ptap":true}': PortSpec(
        "p",
        "ovs",
        GeneveBacking(
            "c_sys", 61000, "02:00:00:00:00:01", ip_address("192.0.2.9"), ip_address("2001:db8::9")
        ),
        *(ip_address("2001:db8::2"), ip_address("2001:db8::1"), FLOW, 0),
        *(9, INHERIT, INHERIT, False, 5, True, True),
    ),
}


def c_enum(name):
    source = (Path(engine.__file__).parent / "bpf" / "common" / "counters.h").read_text()
    body = re.search(rf"enum {name} {{(.*?)}}", source, re.DOTALL)[1]
    return [member.lower() for member in re.findall(r"(\w+),", body) if not member.isdigit()]


def test_counters_have_the_same_order_in_c_and_python():
    assert c_enum("counter") == list(COUNTERS)
    assert [name.replace("_is_", "_") for name in c_enum("drop_reason")] == ["not_dropped", *DROP_REASONS]


def test_every_drop_of_the_slow_path_has_a_counter():
    assert {reason.value for reason in DropReason} - DROP_REASONS.keys() == {"frame_too_long"}


@pytest.mark.parametrize(("record", "spec"), FORMAT_1_RECORDS.items(), ids=["device", "metadata", "geneve"])
def test_records_of_format_1_are_read_whole(record, spec):
    assert records.decode(record.encode().ljust(1024, b"\0")) == spec
    assert records.decode(records.encode(spec)) == spec


def test_a_record_with_an_unknown_field_is_refused_by_name():
    record = next(iter(FORMAT_1_RECORDS)).replace('"ptap"', '"colour":1,"ptap"')
    with pytest.raises(SttError, match=r"'colour'.*ovs-stt cleanup"):
        records.decode(record.encode())
