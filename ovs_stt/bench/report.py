"""A whole run, and its JSON form."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from ovs_stt.bench.results import Result, Series, Target
from ovs_stt.bench.rounds import BARE, VXLAN
from ovs_stt.bench.settings import Settings
from ovs_stt.errors import SttError

FORMAT = 1

T = TypeVar("T", Series, Target, Result, Settings)


@dataclass
class Report:
    version: str
    started: str
    settings: Settings
    # By role: "lab", or "sender" and "receiver". See `End.describe`.
    machines: dict[str, dict[str, Any]]
    # The cores that other work kept busy just before the run.
    background_load: float
    rows: list[Result]

    def to_json(self) -> str:
        """Every sample, and beside them what is derived from them, so that a reader need not compute."""
        document = {"format": FORMAT, **asdict(self)}
        for row, stored in zip(self.rows, document["rows"], strict=True):
            for series, entry in zip(row.series, stored["series"], strict=True):
                entry["median"], entry["spread"] = series.median, series.spread
                entry["median_cpu"] = series.median_cpu
                entry["ratio_to_bare"] = row.ratio(series.contender, BARE)
                entry["ratio_to_vxlan"] = row.ratio(series.contender, VXLAN)
            for target, entry in zip(row.targets, stored["targets"], strict=True):
                entry["verdict"] = target.verdict
        return json.dumps(document, indent=2)

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != FORMAT:
                raise SttError(
                    f"{path} has format {document['format']}, and this ovs-stt reads format {FORMAT};"
                    " use the version that wrote it"
                )
            rows = [
                _build(
                    Result,
                    row,
                    series=[_build(Series, series) for series in row["series"]],
                    targets=[_build(Target, target) for target in row["targets"]],
                )
                for row in document["rows"]
            ]
            settings = _build(Settings, document["settings"])
            plain = {name: document[name] for name in ("version", "started", "machines", "background_load")}
            report = cls(settings=settings, rows=rows, **plain)
            # Deriving every figure shows a sample that is missing or no number.
            report.to_json()
        except (ValueError, KeyError, TypeError):
            raise SttError(
                f"{path} is no benchmark result; `ovs-stt bench --output FILE` writes one"
            ) from None
        return report


def _build(kind: type[T], stored: dict[str, Any], **replacements: Any) -> T:
    """A field that an earlier version did not store gets its default."""
    known = {field.name: stored[field.name] for field in fields(kind) if field.name in stored}
    return kind(**known | replacements)
