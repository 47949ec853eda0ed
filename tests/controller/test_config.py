"""The file: what it reads as, and how it is refused."""

import codecs
import json
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovs_stt.cli.main import main
from ovs_stt_controller.config import ConfigError, Learning, parse_config
from tests.controller.simulation import Simulation
from tests.controller.site import FILE

pytestmark = pytest.mark.unit


def parse(old="", new=""):
    assert old in FILE
    return parse_config(FILE.replace(old, new, 1).encode())


def test_the_example():
    config = parse()
    assert str(config.listen) == "192.0.2.1:6653"
    assert [(host.dpid, host.address, host.stt_port) for host in config.hosts.values()] == [
        (number, ip_address(f"192.0.2.{number}"), "stt0") for number in (1, 2, 3)
    ]
    assert [(network.name, network.key, network.hosts) for network in config.networks.values()] == [
        ("red", 100, ("a", "b", "c")),
        ("blue", 0x1122334455667788, ("a", "b", "c")),
    ]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.replace("\n", "\r").encode(),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        ("# r\xe9seaux\n" + FILE).encode("cp1252"),
        f"---\n{FILE}---\n".encode(),
        FILE.rstrip().encode(),
        FILE.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        FILE.replace("100", '"100"').replace('["*/blue*"]', "'*/blue*'").encode(),
    ],
    ids=["bom", "crlf", "cr", "utf-16", "cp1252", "markers", "no-newline", "nbsp", "quotes"],
)
def test_files_as_people_save_them(data):
    assert parse_config(data) == parse()


@pytest.mark.parametrize(
    ("text", "dpid"),
    [
        ("10", 10),
        ("0x10", 16),
        ('"0000000000000010"', 16),
        ("0000000000000010", 16),
        ("dpid:1000000000000010", 0x1000000000000010),
        ("00001e6100000047", 0x1E6100000047),
        ("0000AABBCCDDEEFF", 0xAABBCCDDEEFF),
        ("00:00:00:00:00:00:01:30", 0x130),
    ],
)
def test_dpids(text, dpid):
    assert parse("dpid: 1", f"dpid: {text}").hosts["a"].dpid == dpid


@pytest.mark.parametrize(
    ("line", "endpoint"),
    [
        ("", "127.0.0.1:6653"),
        ("listen: 7000", "127.0.0.1:7000"),
        ("listen: 0.0.0.0", "0.0.0.0:6653"),
        ('listen: "[2001:db8::1]:7000"', "[2001:db8::1]:7000"),
    ],
)
def test_listen_is_loopback_unless_given(line, endpoint):
    assert str(parse("listen: 192.0.2.1:6653", line).listen) == endpoint


def test_names_that_yaml_would_guess_at_stay_text():
    config = parse_config(
        b"hosts: {no: {dpid: 1, address: 192.0.2.1, stt_port: 1:30}, 010: {dpid: 2, address: 192.0.2.2}}\n"
        b"networks: {off: {key: 1, ports: [no/on, 010/1e3]}, false: {key: 2, ports: []}}"
    )
    assert list(config.hosts) == ["no", "010"]
    assert list(config.networks) == ["off", "false"]
    assert config.hosts["no"].stt_port == "1:30"


def test_a_network_may_differ_from_the_file_in_learning():
    config = parse("networks:\n  red:  {", "mac_age: 60\nnetworks:\n  red: {mac_age: 5, mac_limit: 9, ")
    assert [network.learning for network in config.networks.values()] == [
        Learning(mac_age=5, mac_limit=9, port_mac_limit=1024),
        Learning(mac_age=60, mac_limit=4096, port_mac_limit=1024),
    ]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("networks", "netwroks", 6, "unknown field 'netwroks' in the file; did you mean 'networks'?"),
        ("address: 192.0.2.2", "adress: 192.0.2.2", 4, "in host b; did you mean 'address'?"),
        ("dpid: 2", "DPID: 2", 4, "did you mean 'dpid'?"),
        ("dpid: 2", "dpid:2", 4, "put a space after the colon"),
        ("key: 100", "zzz: 100", 7, "the fields are key, ports, join, port_security, mac_age"),
        (", address: 192.0.2.3", "", 5, "host c needs the field 'address'"),
        ("dpid: 3", "connects_from: [10.0.0.3, host-c]", 5, "connects_from must be an IP address"),
        ("0x1122334455667788", "0x64", 8, "network blue repeats the key 0x64 of network red on line 7"),
        ("dpid: 3", "dpid: 0x1", 5, "host c repeats the dpid 0x1 of host a on line 3"),
        ("192.0.2.3", "192.0.2.2", 5, "repeats the address"),
        ("  c:", "  a:", 5, "'a' is repeated; the first is on line 3"),
        ("key: 100", "key: 100, key: 101", 7, "'key' is repeated"),
        ('"*/blue*"', "b/red0", 8, "b/red0 of network blue is also b/red0 of network red on line 7"),
        ('"*/blue*"', '"*/*"', 8, "on host a, */* of network blue is also a/red0"),
        ("a/red0", '"[ab]/bl*"', 8, "on host a, */blue* of network blue is also [ab]/bl*"),
        ('"*/blue*"', "{port: b/red0, vlan: 5}", 8, "only with a different `vlan` for each"),
        ("a/red0", "{port: a/t, vlan: 5}, {port: a/t, vlan: 6}", 7, "can be on a port only once"),
        ("a/red0", "{port: a/t, vlan: 4095}", 7, "vlan must be from 1 to 4094"),
        ("a/red0", "{port: a/t, mac: ff:ff:ff:ff:ff:ff}", 7, "mac must be a unicast address"),
        ("a/red0", "{port: a/t, ips: [10.0.0.5/24]}", 7, "write 10.0.0.5 for one address, or 10.0.0.0/24"),
        ("a/red0", "{port: a/t, ips: }", 7, "ips has no value"),
        ("key: 100", "key: 100, join: maybe", 7, "join must be true or false"),
        (", ports: [a/red0, b/red0, c/red0]", "", 7, "needs the field 'ports', or `join: true`"),
        ("dpid: 2", "ovsdb: ptcp:6640", 4, "ovsdb must be unix:PATH, tcp:IP:PORT or ssl:IP:PORT"),
        ("dpid: 2", "ovsdb: ssl:192.0.2.2:6640", 4, "needs the certificates of `tls`"),
        ("c/red0", "cc/red0", 7, "unknown host 'cc'; did you mean 'c'?"),
        ("*/blue", "rack*/blue", 8, "no host matches 'rack*'"),
        ("c/red0", "red0", 7, "HOST/PORT"),
        ("c/red0", "c/stt0", 7, "is the STT port of host c"),
        ("c/red0", "c/sixteen-letters0", 7, "15 characters"),
        ("a/red0, b", "a/red0 b", 7, "is not a port name"),
        ('"*/blue*"', "*/blue*", 8, "put quotes around"),
        ("key: 100", "key: 010", 7, "write 10 for decimal or 0x10 for hexadecimal"),
        ("key: 100", "key: no", 7, "must be a decimal number"),
        ("key: 100", "key: 1:30", 7, "must be a decimal number"),
        ("key: 100", "key: 1_000", 7, "must be a decimal number"),
        ("key: 100", "key: -1", 7, "must be a decimal number"),
        ("key: 100", "key: ", 7, "key has no value"),
        ("key: 100", "key: [1]", 7, "a single value"),
        ("key: 100", "key: !!int 100", 7, "tags"),
        ("key: 100", "key: 0x10000000000000000", 7, "from 0 to 0xffffffffffffffff"),
        ("dpid: 1", "dpid: 010", 3, "ambiguous"),
        ("dpid: 1", 'dpid: "1000000000000010"', 3, "write 0x1000000000000010 if Open vSwitch printed it"),
        ("192.0.2.3", "192.0.2.3/24", 5, "must be an IP address"),
        ("192.0.2.3", "224.0.0.1", 5, "unicast"),
        ("192.0.2.3", '"::1"', 5, "unicast"),
        ("192.0.2.3", "2001:db8::3", 7, "host b (IPv4) and host c (IPv6)"),
        (":6653", ":66530", 1, "from 1 to 65535"),
        ("192.0.2.1:6653", "tcp:192.0.2.1:6653", 1, "must look like 192.0.2.1:6653"),
        ("hosts:", "unlisted_ports: no\nhosts:", 2, "must be drop or ignore"),
        ("hosts:", "tls: {private_key: k, certificate: c}\nhosts:", 2, "needs the field 'ca_cert'"),
        ("  b:", "\tb:", 4, "use spaces, not tabs"),
        ("red0]}", "red0}", 7, "not valid YAML"),
        ("listen", "```yaml\nlisten", 1, "remove the Markdown fence"),
        ("red:", "r\0d:", 7, "not allowed"),
        ("networks:", "---\nnetworks:", 7, "a second YAML document"),
        pytest.param("100", "[" * 50 + "]" * 50, 7, "nested too deeply", id="deep"),
        pytest.param(FILE, "# nothing\n", 1, "the file is empty", id="empty"),
    ],
)
def test_an_error_names_the_line_and_the_cause(old, new, line, cause):
    with pytest.raises(ConfigError) as refusal:
        parse(old, new)
    assert cause in str(refusal.value)
    assert str(refusal.value).startswith(f"line {line}: ")


def test_a_network_too_large_for_one_broadcast_is_refused():
    hosts = "".join(f"  h{n}: {{dpid: {n}, address: 2001:db8::{n}}}\n" for n in range(1, 502))
    with pytest.raises(ConfigError, match="line 504: network all has 501 hosts; the limit is 500"):
        parse_config(f"hosts:\n{hosts}networks:\n  all: {{key: 1, ports: '*/vm*'}}".encode())


_PIECES = [
    *(bytes([byte]) for byte in b"[]{}:,*&!|>?-#'\"\\/%\n\t 0x\0\xff"),
    *(b"&x ", b"*x", b"<<: ", b"---\n", b"- ", b"? ", b"[z-a]", b"\xc2\xb2", b"\xe2\x80\xa8", b"9" * 5000),
    *(
        b'"\\ud800"',
        b'"\\0"',
        b"{port: a/t, vlan: 1}",
        b"\ntls: ",
        b"\nstatus: ",
        b"2001:db8::1",
        b"mac_age: 1,",
    ),
]
_EDITS = st.tuples(
    st.integers(0, len(FILE)), st.integers(0, 12), st.sampled_from(_PIECES) | st.binary(max_size=4)
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.lists(_EDITS, min_size=1, max_size=3))
def test_a_damaged_file_is_refused_with_a_line_or_gives_flows(edits):
    data = FILE.encode()
    for start, length, piece in edits:
        data = data[:start] + piece + data[start + length :]
    try:
        config = parse_config(data)
    except ConfigError as error:
        assert 1 <= error.line <= len(data.decode(errors="replace").splitlines()) + 1
        assert "\n" not in str(error)
        return
    simulation = Simulation(config)
    for dpid in config.hosts_by_dpid:
        assert simulation.connect(dpid, {1: "stt0", 2: "red0", 3: "blue0"}).in_sync


def test_check_shows_how_the_file_is_read(tmp_path, capsys):
    path = tmp_path / "networks.yaml"
    path.write_text(FILE)
    assert main(["controller", "--check", str(path)]) == 0
    assert "host c: dpid 0000000000000003, address 192.0.2.3" in capsys.readouterr().out
    assert main(["controller", "--check", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["networks"][1]["key"] == "0x1122334455667788"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FILE.replace("key", "kye", 1), "networks.yaml, line 7: unknown field 'kye'"),
        (FILE + "tls: {private_key: k, certificate: c, ca_cert: a}", "cannot read private_key"),
        (FILE + "tls: {private_key: &f networks.yaml, certificate: *f, ca_cert: *f}", "in PEM form"),
        (None, "No such file"),
    ],
    ids=["field", "no-key", "not-pem", "no-file"],
)
def test_check_fails_with_one_line(tmp_path, capsys, text, cause):
    path = tmp_path / "networks.yaml"
    if text:
        path.write_text(text)
    assert main(["controller", "--check", str(path)]) == 1
    output = capsys.readouterr()
    (message,) = output.err.splitlines()
    assert cause in message
    assert output.out == ""


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("document.MAX_VALUES", "names and values"),
        ("networks.MAX_ENTRIES", "ports and patterns on all its hosts"),
        ("networks.MAX_PATTERNS", "different patterns"),
    ],
)
def test_a_file_over_a_limit_is_refused(monkeypatch, limit, cause):
    monkeypatch.setattr(f"ovs_stt_controller.config.{limit}", 1)
    with pytest.raises(ConfigError, match=f"over 1 {cause}"):
        parse("a/red0", '"a/r*"')
