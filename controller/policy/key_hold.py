"""Applies the ledger of keys to one plan for one switch."""

from __future__ import annotations

from ..openflow.messages import Flow
from .key_ledger import KeyLedger, KeyUse
from .records import Records, contest_records, use_record


class KeyHold:
    def __init__(self, ledger: KeyLedger, recorded: Records, is_only_controller: bool) -> None:
        self.uses: set[KeyUse] = set()
        # The hosts that each network leaves out.
        self.held_back: dict[str, set[str]] = {}
        # The networks whose key this switch still has for another.
        self.taken_over: set[str] = set()
        self._ledger = ledger
        self._recorded = recorded
        self._is_only_controller = is_only_controller
        self._outdated = {use.key for use in ledger.outdated(recorded.key_uses)}
        self._current = {use.key for use in recorded.key_uses} - self._outdated
        # The cleared peers, by contested key.
        self._contested: dict[int, list[str]] = {
            key: [] for key in recorded.contested | self._outdated if ledger.is_contested(key)
        }

    def admit(self, network: str, peers: list[str]) -> list[str]:
        """Returns those of a network's peers that may share its key. Call it for each network."""
        use = self._ledger.uses[network]
        self.uses.add(use)
        if use.key in self._outdated:
            self.taken_over.add(network)
        suspects = self._ledger.suspects(use.key)
        is_current = use.key in self._current
        # Another controller may have seen the suspects let go. Doubting it would undo its work for ever.
        is_settled = is_current and use.key not in self._recorded.contested and not self._is_only_controller
        if not suspects or is_settled:
            return peers
        if is_current:
            suspects -= self._recorded.cleared[use.key]
        cleared = self._contested[use.key] = [peer for peer in peers if peer not in suspects]
        if len(cleared) < len(peers):
            self.held_back[network] = suspects.intersection(peers)
        return cleared

    def watched_keys(self) -> set[int]:
        return {use.key for use in self.uses} | self._contested.keys()

    def records(self) -> list[Flow]:
        contests = (contest_records(key, cleared) for key, cleared in sorted(self._contested.items()))
        return [*(flow for flows in contests for flow in flows), *map(use_record, sorted(self.uses))]
