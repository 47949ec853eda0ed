"""Python and C agree on every field of the tables.

Each case gives each field a value of its own, once by the field's name in C and once through the daemon's
code. The compiler lays out the first. Python must write the same bytes, or read the same values from them.
"""

import functools
import re
import shutil
import subprocess
import sysconfig
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

import pytest

from ovs_stt.engine import key_path, slow_path
from ovs_stt.engine.accelerator import layout as accelerator
from ovs_stt.engine.accelerator.status import Peer
from ovs_stt.engine.bpf.build import SOURCES
from ovs_stt.engine.spec import (
    FLOW,
    INHERIT,
    WIDE_KEY_ID,
    WIDE_KEY_OPTION,
    Device,
    GeneveBacking,
    MetadataBacking,
    PortSpec,
)
from ovs_stt.engine.status import PortCounters
from ovs_stt.engine.tables import layout, port_tables
from ovs_stt.engine.tables.drops import COUNTERS, DROP_CODES
from ovs_stt.engine.tables.port_tables import Endpoint, Port
from ovs_stt.engine.underlay.listeners import LISTENER_MARK
from ovs_stt.engine.underlay.paths import PathEntry
from ovs_stt.protocol import OverlayKind

pytestmark = pytest.mark.unit

REMOTE, LOCAL, THIRD, FOURTH = map(ip_address, ("2001:db8::1", "2001:db8::2", "192.0.2.3", "2001:db8::4"))


def address(value):
    packed = ip_address(f"::ffff:{value}" if value.version == 4 else value).packed
    words = (f"bpf_htonl({int.from_bytes(packed[start : start + 4])})" for start in range(0, 16, 4))
    return f"{{ .words = {{ {', '.join(words)} }} }}"


class Reads(NamedTuple):
    """For a structure that Python only reads."""

    function: Any
    expected: Any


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

MACS = "{ 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12 }"
WIDE_OPTION_WORDS = "{ bpf_htonl(0xffffd302), bpf_htonl(0xf1e2d3c4), bpf_htonl(0xb5a69788) }"

ENGINE_CASES = {
    "address": (address(THIRD)[1:-1], layout.pack_address(THIRD)),
    "tunnel": (
        fields(TUNNEL | {"flags": 10, "ttl": 11}),
        layout.pack_tunnel(layout.pack_ends(REMOTE, LOCAL, 5, 6), 7, slot=9, flags=10, tos=8, ttl=11),
    ),
    "peer_port_key": (
        fields({"ifindex": 1, "remote": address(REMOTE)}),
        layout.PEER_PORT.pack(1, layout.pack_address(REMOTE)),
    ),
    "port_bitmap": (".bits[7471 / 8] = 1 << 7471 % 8", (1 << 7471).to_bytes(8192, "little")),
    "record": ('.json = "{}"', b"{}".ljust(1024, b"\0")),
    "firewall_key": (
        fields(ENDS | {"ifindex": 3, "dst_port": "bpf_htons(4)"}),
        Reads(
            layout.FirewallKey.unpack, layout.FirewallKey(remote=REMOTE, local=LOCAL, ifindex=3, dst_port=4)
        ),
    ),
    "cut_key": (".udp_port = 1, .id = 2", layout.CUT_KEY.pack(1, 2)),
    "refusal": (".packets = 1, .last_ns = 2", layout.REFUSAL.pack(1, 2)),
    "upcall_header": (
        fields(
            {
                "macs": "{ 1, 2, 3, 4, 5, 6 }",
                "ethertype": "UPCALL_ETHERTYPE",
                "kind": "ASK_FIREWALL",
                "ifindex": 3,
            }
            | dict.fromkeys(("path", "tunnel.ends"), f"{{ {fields(ENDS)}, .dst_port = bpf_htons(4) }}")
        ),
        layout.pack_firewall_question(layout.FirewallKey(REMOTE, LOCAL, 3, 4), bytes(range(1, 7))),
    ),
    "finished_header": (
        ".tunnel_number = 1, .ethertype = FINISHED_ETHERTYPE",
        slow_path._FINISHED_HEADER.pack(slow_path._TUNNEL_NUMBER.pack(1), slow_path._FINISHED_ETHERTYPE),
    ),
    "key_helper": ('.ifindex = 1, .name = "a"', key_path._HELPER.pack(1, b"a")),
    "key_target": ('.form = 2, .name = "a"', key_path._TARGET.pack(2, b"a")),
    "key_probe": (
        ".ethernet[13] = 9, .form = 1, .target = 2, .key = { bpf_htonl(3), bpf_htonl(4) }",
        key_path._PROBE.pack((9).to_bytes(14), 1, 2, (3 << 32 | 4).to_bytes(8)),
    ),
    "key_sighting": (
        f".id = __builtin_bswap64(WIDE_KEY_ID), .option = {WIDE_OPTION_WORDS}",
        key_path._expected_sighting(key_path.KeyForm.OPTION),
    ),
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

PEER = fields({"remote": address(REMOTE), "udp_port": "bpf_htons(1)", "kind": "GENEVE"})
LEASE_KEY = fields(
    {"peer": f"{{ {PEER} }}", "local": address(LOCAL), "ifindex": 3, "macs": MACS, "has_udp_checksum": 1}
)
GENEVE_PEER = Peer(remote=REMOTE, kind=OverlayKind.GENEVE, udp_port=1)
WAY = accelerator.Way(remote=REMOTE, local=LOCAL, ifindex=3, macs=bytes(range(1, 13)))
PEER_TRAFFIC = numbered(
    [
        *(f"{way}.{what}" for way in ("sent", "received", "real") for what in ("packets", "bytes")),
        "unsupported",
    ]
)


def read_usage(packed):
    usage = accelerator.Usage(*accelerator.USAGE.unpack(packed))
    return (
        accelerator.LeaseKey.unpack(usage.packed_key).way,
        usage.segment_size,
        usage.slot,
        usage.tos,
        usage.ttl,
    )


ACCELERATOR_CASES = {
    "address": ENGINE_CASES["address"],
    "prefix": ENGINE_CASES["prefix"],
    "settings": ENGINE_CASES["settings"],
    "totals": ENGINE_CASES["totals"],
    "daemon": (
        ".alive_until = 1, .listening_ports = { bpf_htons(2), bpf_htons(3) }",
        accelerator.DAEMON.pack(1, (2).to_bytes(2), (3).to_bytes(2)),
    ),
    "peer": (PEER, accelerator.pack_peer(GENEVE_PEER)),
    "lease_key": (
        LEASE_KEY,
        Reads(accelerator.LeaseKey.unpack, accelerator.LeaseKey(GENEVE_PEER, WAY, True)),
    ),
    "lease": (
        ".proofs[15] = { .until = 1000000000, .segment_size = 2 }, .pause_ns = 3000000000",
        accelerator.pack_lease({15: accelerator.Proof(until=1, segment_size=2)}, 3),
    ),
    "usage": (
        f".key = {{ {LEASE_KEY} }}, .segment_size = 4, .slot = 5, .tos = 6, .ttl = 7",
        Reads(read_usage, (WAY, 4, 5, 6, 7)),
    ),
    "heard": (
        fields(ENDS | {"ifindex": 3, "macs": MACS, "message": "{ 9 }", "source_port": "bpf_htons(4)"}),
        Reads(
            accelerator.Heard.unpack,
            accelerator.Heard(WAY._replace(macs=WAY.macs[6:] + WAY.macs[:6]), 4, b"\x09" + bytes(31)),
        ),
    ),
    "served_port": (
        ".udp_port = bpf_htons(1), .family = IPV6",
        accelerator.SERVED_PORT.pack(1, accelerator.ETHERTYPES[6]),
    ),
    "peer_traffic": (fields(PEER_TRAFFIC), accelerator.TRAFFIC.pack(*PEER_TRAFFIC.values())),
    # The daemon reads only its first field.
    "scout": (".missed = 1, .step = 2", Reads(layout.COUNT.unpack_from, (1,))),
}
CASES = {"engine.c": ENGINE_CASES, "accelerator.c": ACCELERATOR_CASES}
# A ring buffer's declaration names no type.
RING_RECORDS = {"stt_slow_frames": "tunnel", "stta_usage": "usage", "stta_heard": "heard"}

C_NAMES = {
    "DOWN": "PORT_DOWN",
    "TUNNEL": "DEVICE_IS_TUNNEL",
    "VETH": "DEVICE_IS_VETH",
    "NAMED": "UNDERLAY_NAMED",
    "SPARE": "UNDERLAY_SPARE",
    "TUN_ID": "KEY_IN_ID",
    "OPTION": "KEY_IN_WIDE_OPTION",
}


def run_clang(source, text, *options):
    headers = f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"
    command = [
        shutil.which("clang"),
        "-target",
        "bpf",
        "-O2",
        "-ffreestanding",
        "-w",
        "-I.",
        "-idirafter",
        headers,
    ]
    # The functions become static and unused, so that the compiler leaves them out.
    body = re.sub(r'SEC\("\w+"\) int', "static int", (SOURCES / source).read_text())
    start = '#include "common/wire.h"\n#undef GLOBAL\n#define GLOBAL static\n'
    return subprocess.check_output(
        [*command, *options, "-xc", "-", "-o", "-"], input=f"{start}{body}{text}".encode(), cwd=SOURCES
    )


@functools.cache
def compiled_cases(source):
    kinds = {name: "union" if name == "address" else "struct" for name in CASES[source]}
    definitions = (
        f"struct {{ char start[32]; {kinds[name]} {name} value; char end[8]; }} an_{name} = "
        f'{{ "<{name}>", {{ {text} }}, "</end>" }};'
        for name, (text, _) in CASES[source].items()
    )
    return run_clang(source, "".join(definitions), "-c")


@pytest.mark.parametrize(("source", "name"), [(source, name) for source in CASES for name in CASES[source]])
def test_each_field_has_the_same_place_in_c_and_python(source, name):
    compiled, python = compiled_cases(source), CASES[source][name][1]
    start = compiled.index(f"<{name}>".encode()) + 32
    packed = compiled[start : compiled.index(b"</end>", start)]
    if isinstance(python, Reads):
        assert python.function(packed) == python.expected
    else:
        assert packed == python


@pytest.mark.parametrize("source", sorted(path.name for path in SOURCES.glob("*.c")))
def test_every_table_that_python_opens_has_cases(source):
    python = "".join(path.read_text() for path in SOURCES.parent.rglob("*.py"))
    opened = set(re.findall(r'[\[(]"(stta?_\w+)"[\])]', python))
    declarations = re.findall(
        r'struct \{([^{}]*)\} (\w+)\s[^;]*?section\("\.maps"\)', run_clang(source, "", "-E").decode()
    )
    shared = {name: body for body, name in declarations if name in opened}
    assert len(shared) > 5
    types = {
        each for body in shared.values() for each in re.findall(r"typeof\((?:struct|union) (\w+)\)", body)
    }
    types |= {RING_RECORDS[name] for name, body in shared.items() if "RINGBUF" in body}
    assert types - CASES[source].keys() == set()


def test_constants_have_the_same_values_in_c_and_python():
    enums = (
        layout.TunnelFlag,
        layout.PortFlag,
        layout.DeviceFlag,
        layout.Rank,
        layout.UnderlayRole,
        layout.UpcallKind,
        key_path.KeyForm,
    )
    values = {C_NAMES.get(member.name, member.name): member.value for members in enums for member in members}
    values |= {
        reason.upper().replace("PORT_DOWN", "PORT_IS_DOWN"): code for reason, code in DROP_CODES.items()
    }
    values |= {name.upper(): index for index, name in enumerate(COUNTERS)}
    kinds = {"DEVICE": Device, "METADATA_BACKING": MetadataBacking, "GENEVE_BACKING": GeneveBacking}
    values |= {name: port_tables._ATTACHMENT_CODES[kind] for name, kind in kinds.items()}
    values |= {"LISTENER_MARK": LISTENER_MARK, "WIDE_KEY_ID": WIDE_KEY_ID}
    values |= {"WIDE_KEY_CLASS": WIDE_KEY_OPTION[0], "WIDE_KEY_TYPE": WIDE_KEY_OPTION[1]}
    claims = "".join(f'_Static_assert({name} == {value}, "{name}");' for name, value in values.items())
    assert run_clang("engine.c", claims, "-c")
