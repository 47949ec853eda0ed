"""Finds out whether the controller has taken this host.

Flows alone prove nothing, since they outlive a controller. So the bridge gets a marker: a flow with the
controller's cookie, which no frame matches. A controller that is in charge deletes it as one that it does
not want. What it leaves then is the answer.
"""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

from ovs_stt.errors import SttError
from ovs_stt.install.join.database import Row, select_controllers
from ovs_stt.install.join.membership import Membership, Target
from ovs_stt.ovs.bridge_flows import CONTROLLER_FLOW, count_flows, set_marker
from ovs_stt.ovs.values import mapping

_MARKER: Final = (CONTROLLER_FLOW[0] | int.from_bytes(b"join"), 2**64 - 1)
_POLL_INTERVAL: Final = 0.1


def wait_for_controller(
    rundir: Path, wanted: Membership, had_flows: bool, timeout: float, say: Callable[[str], None]
) -> None:
    """Raises an SttError unless the host is taken. The bridge goes on trying either way."""
    deadline = time.monotonic() + timeout
    is_taken = _await_answer(rundir, wanted.bridge, had_flows, deadline)
    if is_taken is None:
        causes = "; ".join(_explain(target, row) for target, row in _read_states(rundir, wanted).items())
        raise SttError(f"no controller has taken this host in {timeout:g} s, but it keeps trying: {causes}")
    if not is_taken:
        raise SttError(f"the controller does not list this host. {_advise(wanted.targets[0])}")
    say("The controller has taken this host.")
    # The switch reports its connections only every few seconds.
    while len(wanted.targets) > 1:
        absent = {each: row for each, row in _read_states(rundir, wanted).items() if not row["is_connected"]}
        if not absent or time.monotonic() > deadline:
            for target, row in absent.items():
                say(f"warning: {_explain(target, row)}")
            return
        time.sleep(_POLL_INTERVAL)


def _await_answer(rundir: Path, bridge: str, had_flows: bool, deadline: float) -> bool | None:
    set_marker(rundir, bridge, _MARKER[0], is_present=True)
    try:
        while time.monotonic() < deadline:
            marked, flows = count_flows(rundir, bridge, _MARKER, CONTROLLER_FLOW)
            if not marked:
                return flows > 0
            if flows > marked and not had_flows:
                return True
            time.sleep(_POLL_INTERVAL)
        return None
    finally:
        with suppress(OSError):
            set_marker(rundir, bridge, _MARKER[0], is_present=False)


def _read_states(rundir: Path, wanted: Membership) -> dict[Target, Row]:
    rows = select_controllers(rundir, wanted.bridge)
    return {target: rows[str(target)] for target in wanted.targets if str(target) in rows}


def _explain(target: Target, row: Row) -> str:
    status = mapping(row["status"])
    if row["is_connected"]:
        return f"{target} is connected, but holds its flows back; see `ovs-stt controller --status` there"
    if "sec_since_connect" in status or status.get("last_error") == "End of file":
        return (
            f"{target} hangs up. If this host connects from another address than its `address`, add "
            f"`connects_from: {target.find_source()}` to it in the file. The controller's log has the reason"
        )
    return (
        f"{target} cannot be reached ({status.get('last_error', 'no answer')}); check that it runs, "
        f"its `listen` and `tls`, and that TCP port {target.port} is open"
    )


def _advise(target: Target) -> str:
    source = target.find_source()
    own = source if source and not target.address.is_loopback else "ADDRESS"
    return (
        f"Add `{socket.gethostname().partition('.')[0]}: {{address: {own}}}` under `hosts` in its file, and "
        "reload it. If the host is there already, `ovs-stt controller --status` says what differs"
    )
