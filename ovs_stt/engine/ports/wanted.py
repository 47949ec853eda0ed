"""What each owner wants its ports to be, and why some of them are not so."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import islice
from typing import Final

from ovs_stt.engine.ports.registry import Ports
from ovs_stt.engine.spec import PortSpec
from ovs_stt.errors import SttError

log = logging.getLogger(__name__)

_RETRIES_AT_ONCE: Final = 32


class WantedPorts:
    def __init__(self, ports: Ports) -> None:
        self._ports = ports
        self._specs: dict[str, dict[str, PortSpec]] = {}
        # By owner and name, the longest untried first.
        self._refusals: dict[tuple[str, str], SttError] = {}

    def refusals(self, owner: str) -> dict[str, SttError]:
        return {name: error for (whose, name), error in self._refusals.items() if whose == owner}

    def replace(self, owner: str, specs: Iterable[PortSpec]) -> list[str]:
        """Removes the ports that are no longer wanted, and returns the names that need `reconcile`."""
        wanted = self._specs[owner] = {spec.name: spec for spec in specs}
        for name in self.refusals(owner).keys() - wanted.keys():
            del self._refusals[owner, name]
        live = {name: port.spec for name, port in self._ports.by_name.items() if port.spec.owner == owner}
        self._ports.remove(live.keys() - wanted.keys())
        # Changes come before additions, so that a port that exists wins a clash.
        return sorted(
            (name for name in wanted if wanted[name] != live.get(name)), key=lambda n: n not in live
        )

    def reconcile(self, owner: str, first: str) -> None:
        """Makes a port what is wanted, or removes it: it must not go on under its old key or peer."""
        wanted = self._specs[owner]
        name = first if first in wanted else None
        while name:
            # Ports may swap keys. The one that gives way is settled next, before anything else sees it.
            displaced = self._ports.displace(wanted[name], wanted)
            earlier = self._refusals.pop((owner, name), None)
            try:
                self._ports.put(wanted[name])
            except SttError as error:
                self._refusals[owner, name] = error
                if str(error) != str(earlier):
                    log.debug("%s is refused: %s", name, error)
                if (live := self._ports.by_name.get(name)) and live.spec.owner == owner:
                    self._ports.remove([name])
            name = displaced

    def retry(self) -> bool:
        """Tries some of the refused ports again, and says whether the outcome differs for one."""
        before = {key: str(error) for key, error in islice(self._refusals.items(), _RETRIES_AT_ONCE)}
        for owner, name in before:
            self.reconcile(owner, name)
        return any(str(self._refusals.get(key)) != text for key, text in before.items())
