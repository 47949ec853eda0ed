"""Serves the switch while no daemon runs, with the STT ports as they were last shown.

The keeper starts this program, and ends it when a daemon takes over. Its arguments are the run directory,
and the descriptors of the switch's connection and of the saved plan.
"""

from __future__ import annotations

import asyncio
import contextlib
import select
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.ovs.client import connect_to_switch
from ovs_stt.relay.keeper import read_plan
from ovs_stt.relay.plan import Answer, Plan, Request
from ovs_stt.relay.receive_flows import ReceiveFlows, Receiving
from ovs_stt.relay.saved_plan import SavedPlan
from ovs_stt.relay.server import Relay

_REFRESH_MILLISECONDS: Final = 5000


def _keep_flows(rundir: Path, receiving: Receiving) -> None:
    """What flow ports need of the userspace datapath, and it may lose."""
    flows = ReceiveFlows(rundir)
    while True:
        with contextlib.suppress(SttError, OSError):
            flows.notice()
            flows.keep(receiving)
            with connect_to_switch(rundir) as switch:
                for neighbour in receiving.neighbours:
                    switch.call("tnl/neigh/set", *neighbour)
        poller = select.poll()
        for descriptor in flows.descriptors():
            poller.register(descriptor, select.POLLIN)
        poller.poll(_REFRESH_MILLISECONDS)


async def _serve(rundir: Path, switch: socket.socket, saved: SavedPlan) -> None:
    loop = asyncio.get_running_loop()

    def submit(request: Request | None) -> None:
        if request:
            loop.call_soon(relay.on_answer, saved.answer(request))

    def stop() -> None:
        loop.remove_reader(sys.stdin)
        serving.cancel()

    if saved.receiving and saved.receiving.ports:
        threading.Thread(target=_keep_flows, args=(rundir, saved.receiving), daemon=True).start()
    relay = Relay(rundir, Answer(0, Plan()), submit)
    serving = asyncio.create_task(relay.stand_in(switch))
    loop.add_signal_handler(signal.SIGTERM, stop)
    # Without the keeper, no daemon could take the connection from us.
    loop.add_reader(sys.stdin, stop)
    with contextlib.suppress(asyncio.CancelledError):
        await serving


if __name__ == "__main__":
    _rundir, _switch, _plan = sys.argv[1:]
    asyncio.run(_serve(Path(_rundir), socket.socket(fileno=int(_switch)), SavedPlan(read_plan(int(_plan)))))
