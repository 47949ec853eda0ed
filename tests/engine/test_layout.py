"""Python and C agree on every field of the tables.

Each case gives each field a value of its own, once by the field's name in C and once through the daemon's
code. The compiler lays out the first, and the bytes must be the same.
"""

import shutil
import subprocess
import sysconfig
from ipaddress import ip_address, ip_network

import pytest

from ovs_stt.engine.bpf.build import SOURCES
from ovs_stt.engine.spec import FLOW, INHERIT, GeneveBacking, PortSpec
from ovs_stt.engine.status import PortCounters
from ovs_stt.engine.tables import layout
from ovs_stt.engine.tables.port_tables import Endpoint, Port
from ovs_stt.engine.underlay.paths import PathEntry

pytestmark = pytest.mark.unit

REMOTE, LOCAL, THIRD, FOURTH = map(ip_address, ("2001:db8::1", "2001:db8::2", "192.0.2.3", "2001:db8::4"))


def address(value):
    packed = ip_address(f"::ffff:{value}" if value.version == 4 else value).packed
    words = (f"bpf_htonl({int.from_bytes(packed[start : start + 4])})" for start in range(0, 16, 4))
    return f"{{ .words = {{ {', '.join(words)} }} }}"


def fields(values):
    return ", ".join(f".{name} = {value}" for name, value in values.items())


def numbered(names):
    return {name: number for number, name in enumerate(names, 1)}


ENDS = {"remote": address(REMOTE), "local": address(LOCAL)}
PATH_KEY = fields(ENDS | {"mark": 5, "dst_port": "bpf_htons(6)"})
BACKING = GeneveBacking("c_sys", 11, "02:00:00:00:00:0c", THIRD, FOURTH)
PORT = PortSpec("p", "ovs", BACKING, REMOTE, LOCAL, FLOW, 7, 6, 8, INHERIT, mark=5, local_bypass=True)
TUNNEL = {"ends": f"{{ {PATH_KEY} }}", "key": "__builtin_bswap64(7)", "slot": 9, "tos": 8}
TUNNEL["flags"] = "INHERIT_TTL | DONT_FRAGMENT | SET_MARK | LOCAL_BYPASS"
SETTINGS = numbered(layout.Settings._fields)
PORT_COUNTERS = numbered(vars(PortCounters()))
TRAFFIC = numbered(
    f"{way}.{what}" for way in ("received", "sent") for what in ("packets", "bytes", "last_ns")
)

CASES = {
    "path_key": (PATH_KEY, layout.PathKey(REMOTE, LOCAL, 5, 6).pack()),
    "port": (
        fields(
            {"tunnel": f"{{ {fields(TUNNEL)} }}", "ifindex": 13, "mtu": 14, "mac": "{ 2, 0, 0, 0, 0, 12 }"}
            | {
                "udp_port": "bpf_htons(11)",
                "attachment": "GENEVE_BACKING",
                "flags": "PORT_DOWN | KEEP_DESTINATION",
            }
            | {"switch_ipv4": address(THIRD), "switch_ipv6": address(FOURTH)}
        ),
        Port(PORT, 9, Endpoint(ifindex=13, mtu=14)).packed,
    ),
    "match": (
        fields(
            ENDS | {"key": "__builtin_bswap64(7)", "dst_port": "bpf_htons(6)", "rank": "ANY_KEY | LOCAL_ANY"}
        ),
        layout.Match(REMOTE, LOCAL, 7, 6, layout.Rank.ANY_KEY | layout.Rank.LOCAL_ANY).pack(),
    ),
    "path": (
        fields(
            {
                "source": address(LOCAL),
                "next_hop": address(THIRD),
                "ifindex": 2,
                "mtu": 3,
                "is_local": 1,
                "refusal": 4,
            }
        ),
        PathEntry(source=LOCAL, next_hop=THIRD, ifindex=2, mtu=3, is_local=True, refusal=4).pack(),
    ),
    "sender_key": (fields(ENDS | {"ifindex": 3}), layout.SenderKey(REMOTE, LOCAL, 3).pack()),
    "sender": (".refusal = 3", layout.SENDER.pack(3)),
    "tx_port_key": (".ifindex = 1, .udp_port = 2", layout.TX_PORT_KEY.pack(1, 2)),
    "prefix": (f".length = 128, {address(THIRD)[1:-1]}", layout.pack_prefix(ip_network(THIRD))),
    "reported_mtu": (".until = 1, .mtu = 2", layout.REPORTED_MTU.pack(1, 2)),
    "settings": (fields(SETTINGS), layout.Settings(**SETTINGS).pack()),
    "port_counters": (fields(PORT_COUNTERS), layout.PORT_COUNTERS.pack(*PORT_COUNTERS.values())),
    "peer_counters": (fields(TRAFFIC), layout.PEER_COUNTERS.pack(*TRAFFIC.values())),
    "totals": (
        ".counters[1] = 1, .drops[2] = 2",
        layout.TOTALS.pack(0, 1, *bytes(layout.COUNTER_SLOTS), 2, *bytes(61)),
    ),
}
C_NAMES = {"DOWN": "PORT_DOWN", "TUNNEL": "DEVICE_IS_TUNNEL", "VETH": "DEVICE_IS_VETH"}


def compile_with_the_engine(text):
    headers = f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"
    command = [
        shutil.which("clang"),
        "-target",
        "bpf",
        "-O2",
        "-ffreestanding",
        "-g",
        "-I.",
        "-idirafter",
        headers,
    ]
    source = f'#include "ports/upcall.h"\n{text}'.encode()
    return subprocess.check_output([*command, "-c", "-xc", "-", "-o", "-"], input=source, cwd=SOURCES)


@pytest.fixture(scope="module")
def compiled():
    return compile_with_the_engine(
        "".join(
            f"struct {{ char start[32]; struct {name} value; char end[8]; }} an_{name} = "
            f'{{ "<{name}>", {{ {text} }}, "</end>" }};'
            for name, (text, _) in CASES.items()
        )
    )


@pytest.mark.parametrize("name", CASES)
def test_each_field_has_the_same_place_in_c_and_python(compiled, name):
    start = compiled.index(f"<{name}>".encode()) + 32
    assert compiled[start : compiled.index(b"</end>", start)] == CASES[name][1]


def test_flags_have_the_same_values_in_c_and_python():
    members = [*layout.TunnelFlag, *layout.PortFlag, *layout.DeviceFlag, *layout.Rank]
    claims = [f"{C_NAMES.get(member.name, member.name)} == {member.value}" for member in members]
    assert compile_with_the_engine("".join(f'_Static_assert({claim}, "{claim}");' for claim in claims))
