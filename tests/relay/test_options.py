import ctypes
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovs_stt.engine.spec import FLOW, INHERIT, Device, PortSpec
from ovs_stt.errors import SttError
from ovs_stt.relay.options import parse_options

pytestmark = pytest.mark.unit

PEER = "192.0.2.2"
seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def parse(**options):
    return parse_options("stt0", {"remote_ip": PEER, **options})


def test_defaults():
    assert parse().spec == PortSpec("stt0", "ovs", Device("stt0"), ip_address(PEER))


def test_no_options_mean_a_flow_port():
    spec = parse_options("stt0", {}).spec
    assert (spec.remote, spec.local, spec.in_key, spec.out_key) == (FLOW, None, FLOW, FLOW)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"key": "0x1122334455667788"}, {"in_key": 0x1122334455667788, "out_key": 0x1122334455667788}),
        ({"key": "010"}, {"in_key": 8}),
        ({"key": " +0XfF"}, {"in_key": 255}),
        ({"key": "-1"}, {"in_key": 2**64 - 1}),
        ({"key": "18446744073709551615"}, {"in_key": 2**64 - 1}),
        ({"key": "1", "in_key": "flow"}, {"in_key": FLOW, "out_key": 1}),
        ({"out_key": "2"}, {"in_key": 0, "out_key": 2}),
        ({"remote_ip": "2001:DB8::2"}, {"remote": ip_address("2001:db8::2")}),
        ({"remote_ip": "::ffff:192.0.2.9"}, {"remote": ip_address("192.0.2.9")}),
        ({"remote_ip": "flow", "local_ip": "flow"}, {"remote": FLOW, "local": FLOW, "in_key": 0}),
        ({"local_ip": "192.0.2.1"}, {"local": ip_address("192.0.2.1")}),
        ({"local_ip": "0.0.0.0"}, {"local": None}),
        ({"dst_port": "08000"}, {"dst_port": 8000}),
        ({"tos": "0xb8", "ttl": "010"}, {"tos": 0xB8, "ttl": 10}),
        ({"tos": "inherit", "ttl": "inherit"}, {"tos": INHERIT, "ttl": INHERIT}),
        ({"ttl": "0"}, {"ttl": 64}),
        ({"df_default": "false", "csum": "true"}, {"dont_fragment": False}),
        ({"egress_pkt_mark": "0"}, {"mark": 0}),
        ({"egress_pkt_mark": "4294967295"}, {"mark": 2**32 - 1}),
        ({"packet_type": "ptap"}, {"ptap": True}),
        ({"packet_type": "legacy_l2", "local_bypass": "true"}, {"ptap": False, "local_bypass": True}),
    ],
)
def test_spellings(options, expected):
    parsed = parse(**options)
    assert {field: getattr(parsed.spec, field) for field in expected} == expected
    assert parsed.warnings == ()


@pytest.mark.parametrize(
    ("option", "text", "field", "value"),
    [
        ("local_ip", "host-a", "local", None),
        ("tos", "3", "tos", 0),
        ("tos", "256", "tos", 0),
        ("ttl", "many", "ttl", 64),
        ("ttl", "300", "ttl", 44),
        ("df_default", "False", "dont_fragment", True),
        ("egress_pkt_mark", "0x10", "mark", 0),
        ("local_bypass", "yes", "local_bypass", False),
        ("seq", "true", "in_key", 0),
    ],
)
def test_what_the_switch_only_warns_of(option, text, field, value):
    parsed = parse(**{option: text})
    assert getattr(parsed.spec, field) == value
    assert len(parsed.warnings) == 1
    assert option in parsed.warnings[0].lower()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"key": text}, "'key'") for text in ("", "red", "08", "0x", "12ab", "1_0", "\u0661", str(2**64))),
        ({"key": "1", "out_key": "Flow"}, "'out_key'"),
        *(({"remote_ip": text}, "'remote_ip'") for text in ("", "peer", "192.0.2.02", "::", "fe80::1%eth0")),
        ({"remote_ip": "233.252.0.1"}, "multicast remote_ip=233.252.0.1 not allowed"),
        ({"local_ip": "flow"}, "requires 'remote_ip=flow'"),
        ({"local_ip": "2001:db8::1"}, "same address family"),
        *(({"dst_port": text}, "'dst_port'") for text in ("0", "65536", "0x10", "stt")),
        ({"packet_type": "legacy_l3"}, "cannot carry L3"),
        ({"packet_type": "l2"}, "unknown packet_type 'l2'"),
        *(({option: "secret"}, "clear text") for option in ("psk", "remote_cert", "remote_name")),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(SttError, match=r"^stt0: ") as refusal:
        parse(**options)
    assert cause in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_options_without_a_peer_are_refused():
    with pytest.raises(SttError, match="requires valid 'remote_ip'"):
        parse_options("stt0", {"key": "1"})


@seeded
@given(st.text("0123456789abfxX+- ", max_size=22) | st.integers(-(2**65), 2**65).map(hex))
def test_an_accepted_key_is_what_the_c_library_reads(text):
    strtoull = ctypes.CDLL(None).strtoull
    strtoull.restype = ctypes.c_uint64
    try:
        key = parse(key=text).spec.in_key
    except SttError as refusal:
        assert "'key'" in str(refusal)
    else:
        assert key == strtoull(text.encode(), None, 0)


NAMES = ["remote_ip", "local_ip", "key", "in_key", "out_key", "dst_port", "tos", "ttl", "egress_pkt_mark"]
VALUES = st.one_of(
    st.text(),
    st.integers().map(str),
    st.ip_addresses().map(str),
    st.sampled_from(["flow", "inherit", "\0", "9" * 5000]),
)


@seeded
@given(st.dictionaries(st.sampled_from(NAMES) | st.text(), VALUES))
def test_any_options_give_a_valid_port_or_a_refusal(options):
    try:
        spec = parse(**options).spec
    except SttError as refusal:
        assert len(str(refusal)) < 1000
        return
    assert all(key is FLOW or 0 <= key < 2**64 for key in (spec.in_key, spec.out_key))
    assert 0 < spec.dst_port < 65536
    assert spec.tos is INHERIT or spec.tos in range(0, 256, 4)
    assert spec.ttl is INHERIT or 0 < spec.ttl < 256
    assert spec.mark is None or 0 <= spec.mark < 2**32
