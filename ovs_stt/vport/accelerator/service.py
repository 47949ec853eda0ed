"""Gives the engine what the switch's database asks for, and reports what came of it."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ovs_stt.engine.accelerator.spec import OverlayPeer
from ovs_stt.errors import SttError
from ovs_stt.relay.plan import Wanted
from ovs_stt.vport.accelerator.reasons import REASONS
from ovs_stt.vport.accelerator.setting import SETTING, parse_networks
from ovs_stt.vport.accelerator.tunnels import TYPES, build_spec

if TYPE_CHECKING:
    from ovs_stt.engine import Engine

log = logging.getLogger(__name__)


class AcceleratorService:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._applied: object = None
        # Replaced whole, since the report is read in another thread.
        self._configuration: dict[str, Any] = {
            "setting": None,
            "error": None,
            "networks": [],
            "userspace_ports": [],
        }

    def follow(self, wanted: Wanted) -> None:
        """A bad value turns it off: the last good one may be wider than the operator now wants."""
        setting = wanted.settings.get(SETTING)
        # While it stays off, no change of the ports is of interest.
        inputs = (setting, wanted.tunnels if setting else None)
        if inputs == self._applied:
            return
        try:
            networks, error = parse_networks(setting or ""), None
        except SttError as refusal:
            networks, error = [], f"other_config:{SETTING} is refused, since {refusal}"
        if error and error != self._configuration["error"]:
            log.warning("%s", error)
        self._engine.accelerate(build_spec(networks, wanted.tunnels.values()))
        self._applied = inputs
        tunnels = wanted.tunnels.items() if networks else ()
        self._configuration = {
            "setting": setting,
            "error": error,
            "networks": [str(network) for network in networks],
            "userspace_ports": sorted(name for name, row in tunnels if row.userspace and row.type in TYPES),
        }

    def report(self) -> dict[str, Any] | None:
        """None while it is off, and has drained."""
        status = self._engine.accelerator_status()
        if not (self._configuration["setting"] or status.draining or status.devices):
            return None
        peers = [_describe_peer(peer) for peer in status.peers]
        return self._configuration | {"draining": status.draining, "devices": status.devices, "peers": peers}


def _describe_peer(peer: OverlayPeer) -> dict[str, Any]:
    return {
        "remote": str(peer.remote),
        "type": peer.overlay.kind.name.lower(),
        "udp_port": peer.overlay.udp_port,
        "state": peer.state.value,
        "reason": peer.reason and peer.reason.value,
        "problem": peer.reason and REASONS[peer.reason],
        "counters": asdict(peer.counters),
    }
