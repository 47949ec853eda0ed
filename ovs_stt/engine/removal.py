"""Removes every trace of the engine. Its programs and tables go when nothing is attached any more."""

from __future__ import annotations

from ovs_stt.engine import key_path
from ovs_stt.engine.ports.attachments import is_hidden_end
from ovs_stt.engine.tables import internal_devices, layout, records
from ovs_stt.engine.tables.bpf_object import state_format
from ovs_stt.linux import links, routes, tc
from ovs_stt.linux.view import HostView


def _metadata_devices(host: HostView) -> set[str]:
    with internal_devices.running_maps(host) as maps:
        if state_format(maps) != layout.STATE_FORMAT:
            return set()
        return records.created_devices(maps["stt_records"])


def remove_everything(host: HostView) -> list[str]:
    host.update()
    made = _metadata_devices(host)
    devices = {
        link.ifindex: link
        for link in host.links.values()
        if is_hidden_end(link)
        or (link.kind == "veth" and link.name in internal_devices.DEVICES)
        or (link.kind == "vxlan" and link.name in made)
    }
    visible = {link.peer for link in devices.values() if link.kind == "veth" and link.peer_namespace is None}
    removed = [
        f"device {link.name}" for link in host.links.values() if link.ifindex in visible | devices.keys()
    ]
    # The devices go first: a metadata device without its filters would speak VXLAN.
    links.remove(host.netlink, devices)
    removed += key_path.remove_filters(host.netlink)
    for ifindex in sorted(tc.devices_with_programs(host.netlink, host.links) & host.links.keys()):
        if tc.detach(host.netlink, ifindex):
            removed.append(f"tc program on {host.links[ifindex].name}")
    routes.restore_loopback_forwarding()
    return removed
