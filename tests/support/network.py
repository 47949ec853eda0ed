"""Three hosts with two tenants each, shared by the tests, and ways to see what crosses the underlay."""

import json
import re
import secrets
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address

from ovs_stt.protocol import FrameHeader, Segment, TunnelInfo, encode
from tests.support import IN_GUEST, Capture, exchange_tcp, ping, wait_until

WIDE_KEY = 0x1122334455667788
WIDE_KEY_OPTION = "{class=0xffff,type=0xd3,len=8}->tun_metadata0"
SECOND_ADDRESS = "192.0.2.101"
TENANTS = ("red", "blue")
BROADCAST = b"\xff" * 6
# An EtherType for local experiments: no stack answers it.
PROBE_HEADER = BROADCAST + bytes.fromhex("020000000099 88b5")


def column(host, name, column):
    return host.switch.vsctl("get", "interface", name, column)


def devices(host):
    with host.entered():
        return {name for _, name in socket.if_nameindex()}


def blocked_ports(host):
    ruleset = json.loads(host.run("nft", "--json", "list", "ruleset").stdout)["nftables"]
    return [port for item in ruleset for port in item.get("set", {}).get("elem", [])]


def backing_udp_port(host, name="stt0"):
    return int(re.search(rf" {name} \d+/\d+: \(geneve: .*dst_port=(\d+)", host.switch.appctl("dpif/show"))[1])


def port_commands(name, bridge="br0", type="stt", **options):
    settings = [f'options:{option}="{value}"' for option, value in options.items()]
    return ["--", "add-port", bridge, name, "--", "set", "interface", name, f"type={type}", *settings]


def set_options(host, name, *columns, **options):
    """Replaces all options of a port."""
    pairs = ",".join(f'{option}="{value}"' for option, value in options.items())
    host.switch.vsctl("set", "interface", name, f"options={{{pairs}}}", *columns)


def await_switch(host):
    """Returns when the switch has applied the database as it is now."""
    host.switch.vsctl("set", "open_vswitch", ".", f"external_ids:nonce={secrets.token_hex(4)}")


def set_flows(host, *flows, bridge="br0"):
    """The daemon's own flows stay, since they have a cookie."""
    changes = ["delete table=0,cookie=0/-1", *(f"add {flow}" for flow in flows)]
    host.run("ovs-ofctl", "--names", "add-flows", bridge, "-", input="\n".join(changes) + "\n")
    # Until then, the datapath may go on with flows that it has cached.
    host.switch.appctl("revalidator/purge")


def join(tenant, port="stt0", actions=""):
    """Flows that connect a tenant with a port, and nothing else."""
    return f"in_port={tenant},actions={actions}output:{port}", f"in_port={port},actions=output:{tenant}"


class Network:
    def __init__(self, lab, datapath, tso=False):
        self.lab = lab
        self.datapath = datapath
        self.hosts = lab.hosts
        if IN_GUEST:
            # Started together, the daemons would all wait for the emulated CPU.
            for host in self.hosts:
                if not host.daemon.running:
                    host.daemon.start()
        lab.each(lambda host: self._start(host, tso))

    def _start(self, host, tso):
        host.switch.start(self.datapath, tso=tso)
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.switch.ofctl("add-tlv-map", "br0", WIDE_KEY_OPTION)
        for number, name in enumerate(TENANTS):
            addresses = (f"198.51.100.{host.number}/24", f"2001:db8:1::{host.number}/64")
            tenant = host.add_tenant(name, *addresses, mac=f"02:00:00:00:0{number}:0{host.number}")
            setattr(host, name, tenant)

    def restart_switch(self, host):
        """Flows are lost, as always."""
        host.switch.vswitchd.kill()
        host.switch.vswitchd.start()
        await_switch(host)
        host.switch.ofctl("add-tlv-map", "br0", WIDE_KEY_OPTION)

    def reset(self):
        """Removes the ports and bridges that a test has added."""
        self.lab.each(self._reset)

    def _reset(self, host):
        listing = host.switch.vsctl("--format=json", "--columns=name", "list", "port", "--", "list-br")
        ports, *bridges = listing.splitlines()
        extra_ports = {name for (name,) in json.loads(ports)["data"]} - {*TENANTS, *bridges}
        commands = [["--", "del-port", name] for name in extra_ports]
        commands += [["--", "del-br", name] for name in bridges if name != "br0"]
        if commands:
            host.switch.vsctl(*(word for command in commands for word in command))

    def connect(self, one, other, **options):
        """A fixed port on each of two hosts, between their red tenants."""

        def add(host):
            if host in (one, other):
                peer = other if host is one else one
                host.switch.add_stt_port(**{"remote_ip": peer.address, "key": WIDE_KEY, **options})
                set_flows(host, *join("red"))

        self.lab.each(add)


@dataclass
class Sent:
    """The first segment of a frame on the underlay."""

    segment: Segment
    key: int
    frame: bytes


def stt_frames(capture):
    segments = [
        Segment.parse(frame[14:], verified=True)
        for frame in capture.frames()
        if (frame[12:14], frame[23]) == (b"\x08\x00", 6) or (frame[12:14], frame[20]) == (b"\x86\xdd", 6)
    ]
    return [Sent(s, FrameHeader.parse(s.payload).key, s.payload[18:]) for s in segments if s.offset == 0]


def is_udp(frame):
    return (frame[12:14], frame[23]) == (b"\x08\x00", 17) or (frame[12:14], frame[20]) == (b"\x86\xdd", 17)


def probe_frame(label):
    return (PROBE_HEADER + label.encode()).ljust(60, b".")


def send_frame(namespace, frame, device="eth0"):
    with namespace.socket(socket.AF_PACKET, socket.SOCK_RAW) as sock:
        sock.sendto(frame, (device, 0))


def send_stt(sender, destination, frame, source=None, **tunnel):
    """Sends a frame as another implementation would, without the sender's engine."""
    info = TunnelInfo(src=ip_address(source or sender.address), dst=ip_address(destination), **tunnel)
    family = socket.AF_INET6 if info.dst.version == 6 else socket.AF_INET
    with sender.socket(family, socket.SOCK_RAW, socket.IPPROTO_RAW) as sock:
        for segment in encode(frame, info, frame_id=1):
            sock.sendto(segment.pack(), (destination, 0))


def repeat_until(send, found, what):
    """The first packet of a flow may be lost while a neighbour is looked up."""
    return wait_until(lambda: found() or send(), what)


def sent_by(host, send, marker):
    """How the frame that contains `marker` leaves the host."""
    with Capture(host, host.underlay, direction="out") as capture:
        return repeat_until(
            send,
            lambda: next((sent for sent in stt_frames(capture) if marker in sent.frame), None),
            f"{marker} on the underlay",
        )


def probe_from(tenant, label="probe"):
    frame = probe_frame(label)
    return sent_by(tenant.host, lambda: send_frame(tenant, frame), frame)


def received_by(tenant, send, label):
    """The frame with this label, as the tenant gets it."""
    with Capture(tenant, tenant.device, direction="in") as capture:
        return repeat_until(
            send,
            lambda: next((frame for frame in capture.frames() if label.encode() in frame), None),
            f"{label} at {tenant.name}",
        )


def connect_both_kinds(network):
    """Red over a fixed port, blue over a flow port."""
    a, b = network.hosts[:2]
    for host, peer in ((a, b), (b, a)):
        host.switch.vsctl(
            *port_commands("stt0", remote_ip=peer.address, key=1),
            *port_commands("stt1", remote_ip="flow", local_ip="flow", key="flow"),
        )
        add_flows(host, peer)
    ping_both(a, b)
    return a, b


def add_flows(host, peer):
    choice = f"set_field:{host.address}->tun_src,set_field:{peer.address}->tun_dst,"
    set_flows(host, *join("red"), *join("blue", "stt1", choice))


def ping_both(a, b):
    ping(a.red, b.red.address)
    ping(a.blue, b.blue.address)


def ofports(host):
    return host.switch.vsctl("--columns=name,ofport,ifindex,error", "list", "interface", "stt0", "stt1")


def lost_pings(process):
    """Counts gaps, since the last request may still be under way when ping is stopped."""
    process.send_signal(signal.SIGINT)
    process.wait()
    answered = {int(number) for number in re.findall(r"bytes from .* icmp_seq=(\d+)", process.output())}
    sent = int(re.search(r"(\d+) packets transmitted", process.output())[1])
    assert sent > 20
    return set(range(1, sent - 10)) - answered


def routes_that_outlast_new_devices(a, b):
    """Of `connect_both_kinds`. OVS's userspace tunnels, Geneve too, can lose a frame when a device comes."""
    fixed, flow = (a.red, b.red, b.red.address), (a.blue, b.blue, b.blue.address)
    return [fixed] if a.switch.datapath == "netdev" else [fixed, flow]


@contextmanager
def without_loss(*routes, interval):
    """Pings and TCP go over each (client, server, address) throughout the block, and must all arrive."""
    # More would leave an emulated CPU no time for the block itself.
    interval, pause = (max(interval, 0.2), 5) if IN_GUEST else (interval, 0.5)
    pings = [client.spawn("ping", "-i", interval, "-w", "590", address) for client, _, address in routes]
    done = threading.Event()

    def transfer():
        while not done.wait(pause):
            for route in routes:
                exchange_tcp(*route, 20_000)

    with ThreadPoolExecutor(1) as pool:
        transfers = pool.submit(transfer)
        try:
            for process in pings:
                process.wait_for_output("icmp_seq=20 ")
            yield
        finally:
            done.set()
        transfers.result()
    lost = [lost_pings(process) for process in pings]
    assert not any(lost), f"lost pings, by route: {lost}"
