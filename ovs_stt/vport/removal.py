"""Removes what the adapter has left on the host and in the switch."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.linux import vports
from ovs_stt.linux.nftables import TABLE, UdpBlock
from ovs_stt.ovs.rundir import DATABASE_SOCKET, KEEPER_SOCKET, RELAY_SOCKET, is_listening, relay_is_served
from ovs_stt.relay.keeper import take_over
from ovs_stt.relay.plan import Answer, Plan, Request
from ovs_stt.relay.server import Relay
from ovs_stt.relay.session import State
from ovs_stt.vport.kernel.devices import DEVICE_PREFIX
from ovs_stt.vport.userspace import devices
from ovs_stt.vport.userspace.support import remove
from ovs_stt.wide_keys.watcher import HELPER_BRIDGE

# A switch that has lost the relay tries again at least every 8 seconds.
_SWITCH_TIMEOUT: Final = 12.0


def _switch_runs(rundir: Path) -> bool:
    return any(map(is_listening, rundir.glob("*.mgmt")))


async def _remove_from_switch(rundir: Path) -> list[str]:
    """A running switch keeps its last configuration, so we serve it one more, without STT ports."""
    if not is_listening(rundir / DATABASE_SOCKET) or not _switch_runs(rundir):
        return remove(rundir)

    def refuse(request: Request | None) -> None:
        if not request:
            return
        reason = "removed by `ovs-stt cleanup`; start `ovs-stt run`"
        plan = Plan(errors={name: f"{name}: {reason}" for name in request.wanted.ports})
        asyncio.get_running_loop().call_soon(relay.on_answer, Answer(request.serial, plan))

    relay = Relay(rundir, Answer(0, Plan()), refuse)
    async with relay.serving(keep_switch=False):
        deadline = time.monotonic() + _SWITCH_TIMEOUT
        while time.monotonic() < deadline and not ((switch := relay.switch()) and switch.state is State.IDLE):
            await asyncio.sleep(0.05)
        # The switch answers OpenFlow only while it is being served.
        return await asyncio.to_thread(remove, rundir)


def cleanup(rundir: Path) -> list[str]:
    """For use while no daemon runs. Returns what it removed."""
    removed = []
    path = rundir / RELAY_SOCKET
    if relay_is_served(rundir):
        raise SttError(f"a relay is serving {path}; stop `ovs-stt run` first")
    if path.is_socket() or path.is_symlink():
        path.unlink()
        removed.append(f"socket {path}")
    block = UdpBlock()
    kept = (rundir / KEEPER_SOCKET).is_socket()
    if is_listening(rundir / KEEPER_SOCKET) or block.ports or devices.any_exists():
        # In a thread, since the caller's own may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            removed += thread.submit(asyncio.run, _remove_from_switch(rundir)).result()
    if handover := take_over(rundir):
        handover.switch.close()
    # A keeper may have made its link meanwhile.
    path.unlink(missing_ok=True)
    if kept:
        removed.append(f"socket {rundir / KEEPER_SOCKET}")
    for name in filter(devices.exists, (f"{DEVICE_PREFIX}{port}" for port in sorted(block.ports))):
        # The kernel datapath outlives its switch. A running one would make the device again.
        if _switch_runs(rundir):
            raise SttError(
                f"ovs-vswitchd still has the device {name}, so its UDP port stays blocked; "
                "start ovsdb-server or stop the switch, and clean up again"
            )
        devices.delete(name)
        removed.append(f"device {name}")
    if devices.exists(HELPER_BRIDGE) and not _switch_runs(rundir):
        vports.remove(HELPER_BRIDGE)
        removed.append(f"device {HELPER_BRIDGE}")
    if block.ports:
        block.block(frozenset())
        removed.append(f"nftables table inet {TABLE}")
    return removed
