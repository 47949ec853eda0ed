"""Keeps the program of bpf/backing/checksum_request.h on the NICs that need it."""

from __future__ import annotations

import errno

from ovs_stt.engine.tables.bpf_object import BpfObject
from ovs_stt.linux import offloads, tc
from ovs_stt.linux.view import Changes, HostView


class ChecksumRequests:
    """Only while a metadata backing port exists: a veth, and so a fixed port, makes the request itself."""

    def __init__(self, host: HostView, datapath: BpfObject) -> None:
        self._host = host
        self._program = datapath.programs["stt_nic_out"]
        # None at first, since an earlier daemon may have left its program on any NIC.
        self._is_wanted: bool | None = None
        self._unsettled: set[int] = set()

    def notice(self, changes: Changes) -> bool:
        self._unsettled |= {each for each in changes.devices | changes.detached if isinstance(each, int)}
        return False

    def reconcile(self, is_wanted: bool) -> None:
        if is_wanted != self._is_wanted:
            self._unsettled = set(self._host.links)
        elif not is_wanted:
            self._unsettled.clear()
        self._is_wanted = is_wanted
        for ifindex in list(self._unsettled):
            try:
                self._reconcile_device(ifindex)
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
            self._unsettled.remove(ifindex)

    def _reconcile_device(self, ifindex: int) -> None:
        netlink, link = self._host.netlink, self._host.links.get(ifindex)
        # A bridge or a VLAN may claim the feature too, but leaves the packet to the NIC below.
        if not link or link.kind or "tx-gso-robust" not in offloads.features(netlink, link.name):
            return
        if self._is_wanted:
            tc.attach(netlink, ifindex, tc.Hook.EGRESS, "stt_nic_out", self._program)
        else:
            tc.detach(netlink, ifindex, [tc.Hook.EGRESS])
