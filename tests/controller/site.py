"""Three hosts with real switches, bare STT ports and a controller, and a way to see where a frame ends up."""

import itertools
import os
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families

from ovs_stt.lab import WaitTimeout
from ovs_stt.lab.controller import STATUS_PORT, Controller, connect_arguments
from ovs_stt.ovs.openflow import COOKIE as DAEMON_COOKIE
from tests.support import Capture, wait_until

FILE = """\
listen: 192.0.2.1:6653
hosts:
  a: {dpid: 1, address: 192.0.2.1}
  b: {dpid: 2, address: 192.0.2.2}
  c: {dpid: 3, address: 192.0.2.3}
networks:
  red:  {key: 100, ports: [a/red0, b/red0, c/red0]}
  blue: {key: 0x1122334455667788, ports: ["*/blue*"]}
"""
WITH_STATUS = f"status: {STATUS_PORT}\n{FILE}"
TARGET = "tcp:192.0.2.1:6653"
BROADCAST = "ff:ff:ff:ff:ff:ff"

_EXPERIMENTAL_ETHERTYPE = b"\x88\xb5"
_MARKER_ETHERTYPE = b"\x88\xb6"
_MARKER_COOKIE = "cookie=0x99"
_mac_numbers = itertools.count(1)


def new_mac():
    return "02:aa:" + next(_mac_numbers).to_bytes(4).hex(":")


def make_frame(source, destination, payload=b"", vlan=None):
    tag = b"\x81\x00" + vlan.to_bytes(2) if vlan else b""
    addresses = bytes.fromhex((destination + source).replace(":", ""))
    return addresses + tag + _EXPERIMENTAL_ETHERTYPE + (payload or os.urandom(64))


def send(tenant, *frames):
    with tenant.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        raw.bind((tenant.device, 0))
        for frame in frames:
            raw.send(frame)


@contextmanager
def sending(tenant, frame):
    """Sends the frame about 500 times a second while the block lasts."""
    stop = threading.Event()
    with tenant.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw, ThreadPoolExecutor(1) as pool:
        raw.bind((tenant.device, 0))

        def run():
            while not stop.wait(0.002):
                raw.send(frame)

        running = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
            running.result()


class Site:
    """Tenants are named like "a-red0". Red and blue have the same IP and MAC addresses."""

    def __init__(self, lab, text=WITH_STATUS, datapath="netdev"):
        self.lab = lab
        self.hosts = {host.name: host for host in lab.hosts}
        self.controller = Controller(lab.hosts[0])
        self.controller.path.write_text(text)
        lab.each(lambda host: self._build_host(host, datapath))

    def _build_host(self, host, datapath):
        host.switch.start(datapath)
        host.switch.add_bridge("br0", "fail_mode=secure")
        host.switch.add_stt_port()
        self.serve_database(host.name)
        for port in ("red0", "blue0"):
            host.add_tenant(port, f"198.51.100.{host.number}/24", mac=f"02:00:00:00:00:{host.number:02x}")

    def __getitem__(self, name):
        return next(tenant for tenant in self.tenants if tenant.name == name)

    @property
    def tenants(self):
        return [tenant for host in self.lab.hosts for tenant in host.tenants]

    def connect(self, target=TARGET):
        self.lab.each(lambda host: host.switch.vsctl(*connect_arguments(host.number, target)))

    def switch_status(self, host):
        return next(switch for switch in self.controller.status()["switches"] if switch["host"] == host)

    def wait_until_in_sync(self):
        wait_until(
            lambda: all(switch["in_sync"] for switch in self.controller.status()["switches"]),
            "every switch to be in sync",
        )
        self.purge_datapaths()

    def purge_datapaths(self):
        """Quicker than waiting for them."""
        self.lab.each(lambda host: host.switch.appctl("revalidator/purge"))

    def wait_for_datapaths(self):
        """Until the cached flows follow the flow tables. The first pass may have begun too early."""
        for _ in range(2):
            self.lab.each(lambda host: host.switch.appctl("revalidator/wait"))

    def reload(self, text):
        self.controller.reload(text)
        self.wait_until_in_sync()

    def learned(self, host, network):
        """The port or peer of each MAC address that a switch knows."""
        return {
            entry["mac"]: entry["port"] or entry["peer"]
            for entry in self.controller.status()["learned"]
            if (entry["host"], entry["network"]) == (host, network)
        }

    def flows(self, host, selection="cookie=0x5354000000000000/0xffff000000000000"):
        """Each flow of a switch, with the latest moment at which it can have been added."""
        listing = self.hosts[host].switch.ofctl("-O", "OpenFlow13", "dump-flows", "br0", selection)
        now = time.monotonic()
        return {
            f"{table} {rest}": now - float(age)
            for age, table, rest in re.findall(
                r"duration=([\d.]+)s, (table=\d+),.*n_bytes=\d+, (.*)", listing
            )
        }

    @contextmanager
    def watching(self):
        """Gives a function from a payload to the frames with it that each tenant has received."""
        with ExitStack() as stack:
            captures = {
                tenant.name: stack.enter_context(Capture(tenant, tenant.device, direction="in"))
                for tenant in self.tenants
            }
            yield lambda payload: {
                name: frames
                for name, capture in captures.items()
                if (frames := [frame for frame in capture.frames() if frame.endswith(payload)])
            }

    def flush(self, sender, received, hosts=None):
        """Waits until whatever a tenant has sent has arrived wherever it is going.

        A marker follows it through the same queues, by flows of the test's own, to every tenant.
        """
        # From a group address, which no switch learns, should the flows be missing.
        marker = bytes.fromhex("020000000001030000000000") + _MARKER_ETHERTYPE + os.urandom(64)
        everyone = {tenant.name for tenant in self.tenants if hosts is None or tenant.host.name in hosts}

        def has_arrived():
            send(self[sender], marker)
            with suppress(WaitTimeout):
                return wait_until(lambda: received(marker[-64:]).keys() >= everyone, timeout=0.3)
            # The switches start without them, and some tests wipe them.
            self.add_marker_flows()
            return False

        wait_until(has_arrived, "the marker")

    def add_marker_flows(self):
        self.lab.each(self._add_marker_flows)

    def _add_marker_flows(self, host):
        match = f"{_MARKER_COOKIE},priority=50000,dl_type=0x{_MARKER_ETHERTYPE.hex()},dl_dst=02:00:00:00:00:"
        peers = [f"set_field:{peer.address}->tun_dst,all" for peer in self.lab.hosts if peer is not host]
        spread = f"in_port,mod_dl_dst:02:00:00:00:00:03,set_field:1->tun_id,{','.join(peers)}"
        flows = f"{match}01,actions={spread}\n{match}03,actions=all\n"
        host.run("ovs-ofctl", "add-flows", "br0", "-", input=flows)

    def all_flows(self, host):
        """Whoever's they are, but for those of the marker and of the daemon."""
        others = self.flows(host, f"{_MARKER_COOKIE}/-1") | self.flows(host, f"cookie={DAEMON_COOKIE}/-2")
        return self.flows(host, "").keys() - others.keys()

    def problems(self, host, kind):
        switch = self.switch_status(host)
        return [
            text
            for text, each in zip(switch["problems"], switch["problem_kinds"], strict=True)
            if each == kind
        ]

    def wait_until_healthy(self):
        def problems():
            return [
                problem for switch in self.controller.status()["switches"] for problem in switch["problems"]
            ]

        with suppress(WaitTimeout):
            wait_until(lambda: not problems())
        assert problems() == []

    def wait_for_members(self, host, members):
        """`members` has the network of each port that is in one."""
        wait_until(
            lambda: {port["name"]: port["network"] for port in self.switch_status(host)["ports"]} == members,
            f"the ports {members}",
        )
        self.wait_until_in_sync()

    def metric(self, name, **labels):
        """None if there is no such series."""
        families = text_string_to_metric_families(self.controller.fetch("/metrics")[1])
        wanted = (f"ovs_stt_controller_{name}", labels)
        return next(
            (s.value for each in families for s in each.samples if (s.name, s.labels) == wanted), None
        )

    def with_databases(self, text, keep_dpids=False):
        return re.sub(
            r"(\w): \{(dpid: \d, )",
            lambda found: (
                f"{found[1]}: {{{found[2] * keep_dpids}ovsdb: 'unix:{self.database_socket(found[1])}', "
            ),
            text,
        )

    def database_socket(self, host):
        return self.hosts[host].rundir / "controller.sock"

    def serve_database(self, host, is_served=True):
        """On a socket for the controller alone."""
        verb = "add" if is_served else "remove"
        remote = f"punix:{self.database_socket(host)}"
        self.hosts[host].switch.appctl("-t", "ovsdb-server", f"ovsdb-server/{verb}-remote", remote)

    def cut_off(self, host, is_cut_off=True):
        """Points a switch at a port on which no controller listens. It keeps its flows and its tunnels."""
        target = TARGET.replace("6653", "6654") if is_cut_off else TARGET
        self.hosts[host].switch.vsctl("set", "controller", "br0", f'target="{target}"')
        if self.controller.running:
            wait_until(lambda: self.switch_status(host)["connected"] != is_cut_off, "the connection")

    def expect(self, sender, frame, receivers, hosts=None):
        """Sends a frame, which must reach just these tenants, once each.

        `receivers` has their names, or maps each name to the frame that must arrive there.
        `hosts` are those that the sender's host has a tunnel to, and itself, if that is not all.
        """
        expected = receivers if isinstance(receivers, dict) else dict.fromkeys(receivers, frame)
        payload = frame[-64:]
        with self.watching() as received:
            send(self[sender], frame)
            wait_until(lambda: received(payload).keys() >= expected.keys(), f"a frame at {list(expected)}")
            self.flush(sender, received, hosts)
            assert received(payload) == {name: [frame] for name, frame in expected.items()}


@contextmanager
def steady_ping(source, address):
    """Pings 100 times a second while the block lasts. Every request must be answered."""
    source.sysctl({"net.ipv4.ping_group_range": f"{os.getgid()} {os.getgid()}"})
    stop = threading.Event()
    with source.socket(socket.AF_INET, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as echo:
        sent, answered = [], []

        def run():
            start = time.monotonic()
            while not stop.wait(max(0, start + len(sent) / 100 - time.monotonic())):
                echo.sendto(b"\x08" + bytes(5) + len(sent).to_bytes(2), (address, 0))
                sent.append(len(sent))
                collect()

        def collect():
            with suppress(BlockingIOError):
                while True:
                    answered.append(int.from_bytes(echo.recv(64, socket.MSG_DONTWAIT)[6:8]))
            return len(answered) >= len(sent)

        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(run)
            try:
                wait_until(lambda: len(answered) >= 10, "the first replies")
                yield
                enough = len(sent) + 50
                wait_until(lambda: len(sent) >= enough, "half a second more of pings")
            finally:
                stop.set()
                running.result()
        with suppress(WaitTimeout):
            wait_until(collect, timeout=5)
        assert sorted(answered) == sent
