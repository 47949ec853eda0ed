"""An engine that makes devices but moves no packets, and fails or hangs on request."""

import threading
from types import SimpleNamespace

from ovs_stt.engine.spec import Device
from ovs_stt.engine.status import PortCounters, PortStatus


class StubEngine:
    def __init__(self, host):
        # Raised by `apply` before it does anything, and after it has done everything.
        self.failure = None
        self.late_failure = None
        self.running = threading.Event()
        self.running.set()
        self.key_path = SimpleNamespace(helper=None, targets=dict)
        self._host = host
        self._ports = {}

    def ports(self):
        return dict(self._ports)

    def apply(self, owner, specs):
        self.running.wait()
        if self.failure:
            raise self.failure
        wanted = {spec.name: spec for spec in specs}
        for name in self._ports.keys() - wanted.keys():
            if isinstance(self._ports.pop(name).attachment, Device):
                self._host.ip(f"link delete {name}")
        for name, spec in wanted.items():
            if name not in self._ports and isinstance(spec.attachment, Device):
                self._host.ip(f"link add {name} type veth peer name {name}_sys")
            self._ports[name] = spec
        if self.late_failure:
            raise self.late_failure
        return {}

    def refusals(self, owner):
        return {}

    def refuse_keys(self, keys):
        pass

    def sync(self):
        pass

    def port_status(self, name):
        return PortStatus(self._ports[name], PortCounters(), None, True)

    def subscribe(self, callback):
        pass

    def listening_sockets(self):
        return []
