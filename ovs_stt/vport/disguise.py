"""The port types that stand in for `stt`, and the bridge that exists only in the switch's eyes."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from typing import Final

from ovs_stt.engine.spec import FLOW, Device, GeneveCarrier, MetadataCarrier, PortSpec
from ovs_stt.vport.channel import Json
from ovs_stt.vport.plan import Plan

KERNEL_CARRIER_PREFIX: Final = "genev_sys_"

HELPER_BRIDGE: Final = "sttbr_sys"
HELPER_MAC: Final = "02:73:74:74:00:01"
HELPER_PORT: Final = "sttsw_sys"
HELPER_OFPORT: Final = 1
# Only carriers have this mark, so only they follow our routes. OVS reads it as a signed number.
CARRIER_MARK: Final = 0x73747401


@dataclass(frozen=True)
class Disguise:
    type: str
    options: tuple[tuple[str, str], ...] = ()

    def columns(self) -> dict[str, Json]:
        return {"type": self.type, "options": ["map", self.options]}


# No switch has this type, so the port fails and gets no ofport. We supply the reason.
REFUSED: Final = Disguise("stt-refused")
SYSTEM: Final = Disguise("system")


def carrier_port(spec: PortSpec) -> int | None:
    """The private UDP port of the port's Geneve carrier, if it has one."""
    if isinstance(spec.attachment, GeneveCarrier):
        return spec.attachment.udp_port
    if isinstance(spec.attachment, MetadataCarrier):
        return int(spec.attachment.name.removeprefix(KERNEL_CARRIER_PREFIX))
    return None


def needs_steering(spec: PortSpec) -> bool:
    return isinstance(spec.attachment, GeneveCarrier) and spec.local is FLOW


def needs_helper(plan: Plan) -> bool:
    return any(isinstance(spec.attachment, GeneveCarrier) for spec in plan.ports.values())


def disguise(spec: PortSpec) -> Disguise:
    """The engine applies every fixed option and picks the receiving port; a carrier passes the rest."""
    if isinstance(spec.attachment, Device):
        return SYSTEM
    options = {
        "dst_port": str(carrier_port(spec)),
        "remote_ip": "flow" if spec.remote is FLOW else str(spec.remote),
        "in_key": "flow",
        "out_key": "flow" if spec.out_key is FLOW else "0",
    }
    if spec.local is FLOW:
        options["local_ip"] = "flow"
    if spec.ptap:
        options["packet_type"] = "ptap"
    if isinstance(spec.attachment, GeneveCarrier):
        # The switch routes a packet with a chosen source only under mark 0.
        options["egress_pkt_mark"] = str(0 if needs_steering(spec) else CARRIER_MARK)
    return Disguise("geneve", tuple(options.items()))


def _row_id(table: str, name: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"ovs-stt {table} {name}"))


HELPER_BRIDGE_ID: Final = _row_id("Bridge", HELPER_BRIDGE)


def helper_rows() -> dict[str, dict[str, Json]]:
    """Rows by table and UUID. What the switch writes to them matches no row, and so is lost."""
    interfaces: dict[str, dict[str, Json]] = {
        HELPER_BRIDGE: {"type": "internal"},
        HELPER_PORT: {"type": "system", "ofport_request": HELPER_OFPORT},
    }
    bridge = {
        "name": HELPER_BRIDGE,
        "datapath_type": "netdev",
        "fail_mode": "secure",
        "protocols": "OpenFlow10",
        "other_config": ["map", [["hwaddr", HELPER_MAC], ["disable-in-band", "true"]]],
        "ports": ["set", [["uuid", _row_id("Port", name)] for name in interfaces]],
    }
    return {
        "Bridge": {HELPER_BRIDGE_ID: bridge},
        "Port": {
            _row_id("Port", name): {"name": name, "interfaces": ["uuid", _row_id("Interface", name)]}
            for name in interfaces
        },
        "Interface": {_row_id("Interface", name): {"name": name, **row} for name, row in interfaces.items()},
    }
