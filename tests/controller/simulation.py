"""The policy against simulated switches, with no sockets and a clock of its own."""

import struct
import sys
from collections import deque
from ipaddress import ip_address

from ovs_stt.bench.simulated_switch import SimulatedSwitch
from ovs_stt_controller.config import Endpoint
from ovs_stt_controller.openflow import messages
from ovs_stt_controller.openflow.messages import Message
from ovs_stt_controller.policy.admission import Origin
from ovs_stt_controller.policy.agreement import ControllerId
from ovs_stt_controller.policy.database import Bridge, Database
from ovs_stt_controller.policy.probes import BURSTS
from ovs_stt_controller.policy.report import describe_state
from ovs_stt_controller.policy.site import TICK, Site


class Simulation:
    def __init__(self, config, machine="machine"):
        self.machine = machine
        self.catch_ups = {}  # the last serial number that each host's database was asked for
        self.site = Site(config, 0.0, self.catch_ups.__setitem__)
        self.simulated = {}
        self.silent = set()
        self.traffic = 0  # bytes, both ways
        self.errors = []  # replies to slip in after the next change of flows
        self._queue = deque()

    def connect(self, dpid, ports, simulated=None, origin=None):
        """`simulated` is a switch that another controller has, or had."""
        own = ControllerId(Endpoint(ip_address("192.0.2.1"), 6653), self.machine)
        host = self.site.config.hosts_by_dpid.get(dpid)
        origin = origin or Origin(host.address if host else ip_address(f"192.0.2.{dpid}"))
        switch = self.site.connected(dpid, origin, own, lambda sent: self._queue.append((switch, sent)))
        self.simulated[switch] = simulated or SimulatedSwitch(dpid, [], f"192.0.2.{dpid % 256}")
        switch.ports_changed(ports)
        self.settle()
        return switch

    def database_says(self, host, interfaces):
        """It is up to date for good."""
        bridge = Bridge("br0", self.site.config.hosts[host].dpid, True, True, False, interfaces)
        self.site.database_changed(host, Database((bridge,), None, sys.maxsize))
        self.settle()

    def lose_database(self, host):
        self.site.database_changed(host, Database(error="it hung up"))
        self.settle()

    def settle(self):
        held = []
        while self._queue:
            switch, requests = self._queue.popleft()
            if switch in self.silent:
                held.append((switch, requests))
                continue
            sent = messages.pack(requests, 1)
            data, replies = self.simulated[switch].receive(sent), []
            self.traffic += len(sent) + len(data)
            if any(request.kind == messages.GROUP_MOD for request in requests):
                replies, self.errors = self.errors, []
            offset = 0
            while offset < len(data):
                _, kind, length = struct.unpack_from("!BBH", data, offset)
                if kind == messages.BARRIER_REPLY:
                    switch.replies_received(replies)
                replies.append(Message(kind, data[offset + 8 : offset + length]))
                offset += length
        self._queue.extend(held)

    def wait(self, ticks, tick=TICK):
        for _ in range(ticks):
            for burst in range(BURSTS):
                self.site.send_probes(burst)
            self.site.time_passed(self.site.now + tick)
            self.settle()

    def status(self, host):
        return next(each for each in describe_state(self.site, None)["switches"] if each["host"] == host)
