"""The words of `link add`."""

from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovs_stt.daemon.link_spec import parse_link
from ovs_stt.engine.spec import FLOW, INHERIT, Device, MetadataBacking, PortSpec
from ovs_stt.errors import SttError

pytestmark = pytest.mark.unit

PEER = ip_address("192.0.2.2")


def parse(text):
    return parse_link("stt1", text.split())


def test_defaults():
    assert parse("remote 192.0.2.2 key 1") == PortSpec(
        "stt1", "link", Device("stt1"), PEER, in_key=1, out_key=1
    )


def test_keywords_in_any_order():
    spec = parse("tos 0x28 local_bypass ttl inherit key 5 dstport 8000 local 2001:db8::1 remote 2001:db8::2")
    assert (spec.tos, spec.ttl, spec.dst_port, spec.local_bypass) == (0x28, INHERIT, 8000, True)
    assert (str(spec.local), str(spec.remote)) == ("2001:db8::1", "2001:db8::2")


def test_external():
    backing = MetadataBacking("stt1", create=True)
    assert parse("external dstport 8000") == PortSpec(
        "stt1", "link", backing, FLOW, in_key=FLOW, out_key=FLOW, dst_port=8000
    )


@pytest.mark.parametrize(
    ("words", "on"),
    [
        ("local_bypass", True),
        ("local_bypass true", True),
        ("local_bypass=true", True),
        ("options:local_bypass=true", True),
        ("local_bypass false", False),
        ("options:local_bypass=false", False),
    ],
)
def test_local_bypass(words, on):
    assert parse(f"remote 192.0.2.2 {words} key 1").local_bypass is on
    assert parse(f"remote 192.0.2.2 key 1 {words}").local_bypass is on


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**64 - 1), st.sampled_from(["{}", "{:#x}", "0{:o}"]))
def test_keys_are_never_cut(key, spelling):
    spec = parse(f"remote 192.0.2.2 key {spelling.format(key)}")
    assert spec.in_key == spec.out_key == key


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        (
            "key",
            ["", "red", "1x", "-1", "08", "1_0", "1.0", "0x", "0x10000000000000000", str(2**64), "\u0661"],
        ),
        ("remote", ["", "peer.example", "192.0.2", "192.0.2.2/24", "224.0.0.1", "0.0.0.0"]),
        ("local", ["", "192.0.2.256"]),
        ("dstport", ["0", "65536", "http", "80x"]),
        ("ttl", ["", "0", "00", "256", "-1", "ten"]),
        ("tos", ["", "1", "256", "low"]),
        ("local_bypass", ["", "yes"]),
    ],
)
def test_garbage_is_refused(keyword, values):
    for value in values:
        words = {"remote": "192.0.2.2", "key": "1", keyword: value}
        with pytest.raises(SttError, match=f"bad {keyword} .*: give "):
            parse_link("stt1", [f"{word}={text}" for word, text in words.items()])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "'remote' is missing"),
        ("remote 192.0.2.2", "'key' is missing"),
        ("remote 192.0.2.2 key", "'key' needs a value"),
        ("remote 192.0.2.2 key 1 key 2", "'key' is given twice"),
        ("remote 192.0.2.2 key flow", "NAME external"),
        ("remot 192.0.2.2 key 1", "did you mean 'remote'"),
        ("remote 192.0.2.2 key 1 psk secret", "the keywords are remote, local"),
        ("remote 192.0.2.2 key 1 local 2001:db8::1", "both be IPv4, or both IPv6"),
        ("external key 1", "leave out 'key'"),
        ("external=false", "takes no value"),
    ],
)
def test_bad_grammar_is_explained(words, complaint):
    with pytest.raises(SttError, match=complaint):
        parse(words)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(["remote", "key", "ttl", "local", "external", "192.0.2.2", "1"]) | st.text()))
def test_any_words_give_a_port_or_a_message(words):
    try:
        spec = parse_link("stt1", words)
    except SttError as error:
        assert "\n" not in str(error)
    else:
        assert (spec.remote is FLOW) == ("external" in words)
