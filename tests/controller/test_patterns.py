"""Ranges of numbers, aliases and other things that people type."""

import fnmatch
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovs_stt_controller.config import ConfigError, parse_config
from ovs_stt_controller.config.patterns import PatternSet, read_pattern
from tests.controller.site import FILE

pytestmark = pytest.mark.unit

SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def parse(old, new):
    assert old in FILE
    return parse_config(FILE.replace(old, new, 1).encode())


def taken(config, names, host="a"):
    return [name for name in names if config.port_index.find(host, name)]


@pytest.mark.parametrize(
    "spelling",
    [
        *("[10-20]", "[10..20]", "[10...20]", "[10:20]", "[10~20]", "[10 - 20]", "[10 to 20]", "[20-10]"),
        *("[10\N{EN DASH}20]", "{10..20}", "{10-20}", "(10-20)", "<10-20>", "[10-14,15,16-20]"),
    ],
)
def test_a_range_means_its_numbers(spelling):
    config = parse("a/red0", f'"a/tap{spelling}"')
    assert taken(config, [f"tap{n}" for n in range(300)]) == [f"tap{n}" for n in range(10, 21)]
    assert config.warnings == ()


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        ("tap[01-12]", "tap01 tap09 tap12", "tap1 tap00 tap13 tap012"),
        ("tap[1:3]", "tap1 tap2 tap3", "tap: tap4"),
        ("tap[10:20:5]", "tap10 tap15 tap20", "tap1 tap11"),
        ("tap[!10-20]", "tap9 tap21 tap100", "tap10 tap15 tapx"),
        ("vm[10-20]*", "vm10 vm15-eth0", "vm100 vm1-eth0"),
        ("*[10-20]", "vm10 a5b15", "vm110"),
        ("r[1-10]p[0-3]", "r10p3 r2p0", "r0p0 r1p4"),
    ],
)
def test_ranges_with_more_to_them(pattern, matching, others):
    assert taken(parse("a/red0", f'"a/{pattern}"'), f"{matching} {others}".split()) == matching.split()


@pytest.mark.parametrize("pattern", ["tap[0-3]", "tap[0-37-9]", "tap[12]", "tap[!0-3]", "t[a-p]p[0-9a-f]*"])
def test_sets_of_characters_keep_their_meaning(pattern):
    config, names = parse("a/red0", f'"a/{pattern}"'), [f"tap{n:x}" for n in range(300)]
    assert taken(config, names) == fnmatch.filter(names, pattern)
    assert config.warnings == ()


@SEEDED
@given(st.integers(0, 1200), st.integers(10, 1200), st.sampled_from([0, 5]))
def test_any_range_matches_just_its_numbers(one, other, width):
    pattern = read_pattern(f"p[{one:0{width}}-{other:0{width}}]")
    names = {f"p{number:0{digits}}" for number in range(1300) for digits in (0, 2, 5)}
    first, last = sorted([one, other])
    assert set(filter(pattern.matches, names)) == {f"p{n:0{width}}" for n in range(first, last + 1)}


@SEEDED
@given(st.sets(st.text("ab*?[]!", min_size=1, max_size=6)), st.text("ab[]", min_size=1, max_size=4))
def test_the_index_finds_what_trying_every_pattern_would(patterns, name):
    assert patterns.intersection(PatternSet(patterns).find(name)) == {
        p for p in patterns if fnmatch.fnmatchcase(name, p)
    }


@pytest.mark.parametrize(
    ("red", "blue", "warning"),
    [
        ("h1/tap[10-20]", "h1/tap15", "h1/tap15 of network blue is also h1/tap[10-20]"),
        ("h[21-30]/tap", "h1/vm", "no host matches 'h[21-30]'"),
        ("h[1-20]/tap", "h1/vm", "cannot join host h2 (IPv4) and host h15 (IPv6)"),
        ("h[10-20]/tunnel", "h1/vm", "is the STT port of host h15"),
        ("h1/fourteen-chars[10-20]", "h1/vm", ""),
    ],
)
def test_a_fault_that_involves_a_range_is_only_a_warning(red, blue, warning):
    config = parse_config(
        b"hosts:\n  h1: {dpid: 1, address: 192.0.2.1}\n  h2: {dpid: 2, address: 192.0.2.2}\n"
        b"  h15: {dpid: 3, address: '2001:db8::3', stt_port: tunnel}\n"
        + f"networks:\n  red: {{key: 1, ports: '{red}'}}\n  blue: {{key: 2, ports: '{blue}'}}".encode()
    )
    assert warning in "\n".join(config.warnings)
    assert len({config.hosts[host].address.version for host in config.networks["red"].hosts}) <= 1


def test_many_adjacent_ranges_are_matched_without_a_search():
    hosts = {"1" * 40: "192.0.2.8", "1" * 40 + "x": "192.0.2.9"}
    lines = "".join(f"  {name}: {{address: {address}}}\n" for name, address in hosts.items())
    config = parse("networks:\n", f"{lines}networks:\n  far: {{key: 7, ports: '{'[1-1000]' * 20}/vm'}}\n")
    assert config.networks["far"].hosts == ("1" * 40,)


def test_merge_keys():
    config = parse(
        "networks:\n  red:  {",
        "x-quick: &quick {mac_age: 5, key: 7}\nx-small: &small {mac_age: 6, mac_limit: 9}\n"
        "networks:\n  red: {<<: [*quick, *small], ",
    )
    red = config.networks["red"]
    assert (red.key, red.learning.mac_age, red.learning.mac_limit) == (100, 5, 9)


@pytest.mark.parametrize("word", ["off", "Off", "false", "no"])
def test_status_and_tls_can_be_off(word):
    config = parse("hosts:", f"status: {word}\ntls: {word}\nhosts:")
    assert (config.status, config.tls) == (None, None)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("a/red0", "a/tap[10-20]"),
        ("a/red0", "a/tap{10..20}"),
        ("a/red0", "[ab]/red0"),
        ("a/red0", "{port: a/tap[0-3], vlan: 5}"),
        ("192.0.2.1:6653", "[2001:db8::1]:6653"),
        ("192.0.2.1:6653", "[2001:db8::1]"),
    ],
)
def test_unquoted_brackets_get_a_hint(old, new):
    with pytest.raises(ConfigError, match="put quotes around a value that holds brackets"):
        parse(old, new)


@pytest.mark.parametrize("first", ["[a/x, a/x]", "x" * 100_000], ids=["many", "long"])
def test_aliases_cannot_blow_a_file_up(first):
    levels = "".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 10))
    with pytest.raises(ConfigError, match="aliases add more than 16 MB"):
        parse("hosts:", f"x-0: &a0 {first}\n{levels}hosts:")


@pytest.mark.parametrize("old", ["100", "192.0.2.2", "a/red0", "red0", "192.0.2.1:6653", "dpid", "c/"])
@pytest.mark.parametrize("value", ["x" * 900, "x " * 450], ids=["word", "words"])
def test_an_error_quotes_only_the_start_of_a_long_value(old, value):
    with pytest.raises(ConfigError) as refusal:
        parse(old, value)
    assert len(str(refusal.value)) < 220


@pytest.mark.parametrize("entry", ["{{port: '*/trunk', vlan: {n}}}", "'*/*-n{n}'", "'*/vm{n}-*'"])
def test_reading_takes_steps_in_proportion_to_the_networks(entry):
    def count_calls(networks):
        text = "hosts:\n" + "".join(f"  h{n}: {{dpid: {n}, address: 192.0.2.{n}}}\n" for n in range(1, 21))
        text += "networks:\n" + "".join(
            f"  n{n}: {{key: {n}, ports: [{entry.format(n=n)}]}}\n" for n in range(1, networks + 1)
        )
        calls = 0

        def count(*_):
            nonlocal calls
            calls += 1

        read_pattern.cache_clear()
        sys.setprofile(count)
        try:
            parse_config(text.encode())
        finally:
            sys.setprofile(None)
        return calls

    assert count_calls(200) < 6 * count_calls(50)
