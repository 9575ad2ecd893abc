"""Finds what earlier launches into a folder have settled, and says why a row runs again."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.core.command import warn
from bench.core.point import as_asked, as_typed
from bench.core.result import Outcome, Status
from bench.report.load import each_result
from bench.report.runs import as_key, entry_of, setting_of
from bench.run.entries import Entry
from bench.run.identity import Sources, changed_sources
from bench.run.plan.tasks import Task

# The rest may go otherwise next time: errors, crashes, timeouts, and a worker's refusals.
FINAL = frozenset({Status.OK, Status.OOM, Status.WRONG})
INPUT_DIGEST = "_digest"  # ends the keys of a point that stand for a file's contents
CHANGES_NAMED = 3


@dataclass(frozen=True, slots=True)
class _Record:
    file: Path
    started: str
    status: Status
    circumstances: Mapping[str, Any]  # with the sources, these must agree for a replicate
    sources: Sources
    method: Mapping[str, Any]  # these need not agree


class History:
    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self._records: dict[bytes, dict[str, _Record]] = {}  # by result, as copies count once
        self._shared: dict[str, Any] = {}
        self._reruns: dict[str, Counter[str]] = {}  # by reason, how many rows of each name
        self._kept: dict[str, Counter[str]] = {}
        for file, result in each_result(list(folders), warn):
            config, device = result.config, result.provenance["device"]
            for outcome in result.implementations.values():
                circumstances = _circumstances(result.point, device, outcome, config["measure"])
                parts = (
                    circumstances,
                    outcome.sources,
                    _method(config["measure"], config.get("profile")),
                )
                record = _Record(
                    file,
                    str(result.provenance["started"]),
                    outcome.status,
                    *map(self._share, parts),
                )
                self._records.setdefault(_key(result.point, outcome.name), {})[result.id] = record

    def __bool__(self) -> bool:
        return bool(self._records)

    def finished(self, task: Task, entry: Entry) -> list[Path]:
        """Returns the files of this row's stored replicates that need no retry."""
        if not self:
            return []
        point, blank, identity = task.point, task.blank_outcome(entry), task.point.identity()
        measure, refusal = asdict(point.measure), task.refusals.get(entry.name, [None])[0]
        now = _circumstances(identity, asdict(task.info.device), blank, measure)
        records = sorted(
            self._records.get(_key(identity, entry.name), {}).values(), key=lambda r: r.started
        )
        reasons = [_why_not(record, now, blank.sources, refusal) for record in records]
        kept = [record for record, why in zip(records, reasons, strict=True) if not why]
        if records and not kept:
            self._reruns.setdefault(str(reasons[-1]), Counter())[entry.name] += 1
        timed = [record.method for record in kept if record.status == Status.OK]
        method = _method(measure, point.profile)
        if timed and all(unmet := [_unmet(stored, method) for stored in timed]):
            self._kept.setdefault(unmet[-1], Counter())[entry.name] += 1
        return [record.file for record in kept]

    def explanations(self) -> Iterator[str]:
        """Says why rows that `finished` was asked about run again, or unexpectedly do not."""
        for reason, names in self._reruns.items():
            yield f"Running {_rows(names)} again: {reason}."
        for stored, names in self._kept.items():
            yield (
                f"Keeping {_rows(names)}, measured with {stored}: resume repeats nothing for "
                "that. Leave out resume=true to measure again."
            )

    def _share(self, value: Any) -> Any:
        """Thousands of rows have equal parts, which are kept once."""
        return self._shared.setdefault(as_key(value), value)


def _why_not(
    record: _Record, now: Mapping[str, Any], fixed: Sources, refusal: Status | None
) -> str | None:
    """Returns why a stored row cannot stand for the one that would run now."""
    if not record.sources:
        return "an earlier release stored it"
    old = record.circumstances
    changes = [
        f"the file behind {key.removesuffix(INPUT_DIGEST)} has changed"
        if key.endswith(INPUT_DIGEST)
        else f"{key} was {as_typed(old.get(key))} and is {as_typed(now.get(key))}"
        for key in {**old, **now}
        if as_key(old.get(key)) != as_key(now.get(key))
    ]
    changes += [f"{name} has changed" for name in changed_sources(record.sources)]
    if changes:
        return ", ".join(changes[:CHANGES_NAMED]) + ", and more" * bool(changes[CHANGES_NAMED:])
    # A row that no worker saw was refused by an estimate, which may have changed since.
    was_estimated = record.status == Status.OOM and record.sources.keys() == fixed.keys()
    if record.status == refusal or (record.status in FINAL and not was_estimated):
        return None
    return f"it was {record.status}"


def _key(point: Mapping[str, Any], name: str) -> bytes:
    asked = {k: v for k, v in as_asked(point).items() if not k.endswith(INPUT_DIGEST)}
    return hashlib.sha256(as_key([asked, name]).encode()).digest()


def _circumstances(
    point: Mapping[str, Any],
    device: Mapping[str, Any],
    outcome: Outcome,
    measure: Mapping[str, Any],
) -> dict[str, Any]:
    digests = {key: value for key, value in point.items() if key.endswith(INPUT_DIGEST)}
    entry = entry_of(outcome, measure["cold_l2"]) | {"code": None}
    return setting_of({}, device) | digests | entry


def _method(measure: Mapping[str, Any], profile: object) -> dict[str, Any]:
    keys = {f"measure.{key}": value for key, value in measure.items() if key != "replicates"}
    return {"profile": bool(profile), "measure": keys.pop("measure.name", None), **keys}


def _unmet(stored: Mapping[str, Any], asked: Mapping[str, Any]) -> str:
    """Spells the first stored setting that is not the one asked for. A spare trace does no harm."""
    differing = (key for key in asked if stored.get(key) != asked[key])
    key = next((key for key in differing if key != "profile" or asked[key]), None)
    return f"{key}={as_typed(stored.get(key))}" if key else ""


def _rows(names: Counter[str]) -> str:
    count = names.total()
    return f"{count} row{'s' * (count != 1)} ({', '.join(names)})"
