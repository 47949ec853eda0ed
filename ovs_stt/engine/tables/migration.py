"""Winds down the accelerator of release 0.1.0, which was part of the engine and left its state there."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Final

from ovs_stt.engine.tables import layout
from ovs_stt.linux import tc
from ovs_stt.linux.libbpf import Map
from ovs_stt.linux.netlink import Netlink

# For so long after its daemon's last sign of life, a peer may still send under a lease.
_LEASE_SECONDS: Final = 3.0
_OVN_OPTION_FORM: Final = 3


def retire_accelerator(netlink: Netlink, running: Mapping[str, Map]) -> None:
    """Waits until no peer sends to it any more, and removes it. Only its own programs read its frames."""
    overlays = running.get("stt_overlays")
    if overlays and (entries := dict(overlays.items())):
        running["stt_alive_until"].put(layout.FIRST, layout.COUNT.pack(0))
        time.sleep(_LEASE_SECONDS)
        for ifindex in {layout.INDEX.unpack_from(entry)[0] for entry in entries.values()}:
            tc.detach(netlink, ifindex)
        overlays.replace_all({})
    if targets := running.get("stt_key_targets"):
        for key, target in targets.items():
            if layout.INDEX.unpack_from(target)[0] == _OVN_OPTION_FORM:
                targets.discard(key)
