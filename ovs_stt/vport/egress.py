"""The `status` column: which device leads to each port's peer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ovs_stt.engine.spec import FLOW, PortSpec

if TYPE_CHECKING:
    from ovs_stt.engine import Engine


class EgressStatus:
    def __init__(self, engine: Engine) -> None:
        self.by_port: Mapping[str, Mapping[str, str]] = {}
        self._engine = engine
        self._ports: Mapping[str, PortSpec] = {}

    def update(self, ports: Mapping[str, PortSpec], paths_changed: bool) -> None:
        # Ports share paths, and one more port must not cost a look at all the others.
        known = {} if paths_changed else self._ports
        by_path: dict[tuple[object, ...], dict[str, str]] = {}
        by_port: dict[str, Mapping[str, str]] = {}
        for name, spec in ports.items():
            if spec.remote is FLOW:
                continue
            if known.get(name) is spec:
                by_port[name] = self.by_port[name]
                continue
            path = (spec.remote, spec.local, spec.mark, spec.dst_port)
            if path not in by_path:
                by_path[path] = self._read(name)
            by_port[name] = by_path[path]
        self._ports, self.by_port = ports, by_port

    def _read(self, name: str) -> dict[str, str]:
        path = self._engine.port_status(name).path
        if not path or not path.device:
            return {}
        carrier = "up" if path.carrier_up else "down"
        return {"tunnel_egress_iface": path.device, "tunnel_egress_iface_carrier": carrier}
