"""Names the senders that this host's own firewall refuses."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Final

from ovs_stt.doctor.finding import Finding, Level, Report

_MAX_FINDINGS: Final = 10


def check_firewall(report: Report) -> Iterator[Finding]:
    sent_to = {path["remote"] for path in report["paths"] if not path["problem"]}
    for refused in report["refused_senders"][:_MAX_FINDINGS]:
        remote = refused["remote"]
        is_peer = refused["is_named"] or remote in sent_to
        message = (
            f"This host's INPUT rules refuse STT from {remote} to {refused['local']} port "
            f"{refused['dst_port']} on {refused['device']}. "
            + ("It is a peer of this host. " if is_peer else "Accept it only if it is one of your hosts. ")
            + "If the rules do accept it, `rp_filter` may be the cause."
        )
        level = Level.ERROR if is_peer else Level.WARNING
        yield Finding(level, "firewall_refused", message, refused["rule"], remote)
