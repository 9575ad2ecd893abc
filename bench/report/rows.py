"""Results as rows: one implementation at one point on one kind of device."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bench.core.point import OPTIONAL_KEYS, as_asked, distinguishing_keys, override_key
from bench.core.result import SHARED_DEVICE, Outcome, Result, Status
from bench.core.workload import TIME_UNITS
from bench.report.pool import Run, deciding_runs, measurements, metrics

COLUMNS = (
    "workload", "model", "hardware", "device", "implementation", "status", "reason",
    "seq_len", "batch_size", "dtype", "median_ms", "ci_low_ms", "ci_high_ms", "samples", "runs",
    "peak_memory_gib", "extra_memory_gib", "speedup", "floor_ratio", "flags",
)  # fmt: skip


@dataclass(frozen=True)
class Contest:
    """Rows that are ranked against each other: one point, device and set of framework versions."""

    setting: dict[str, Any]  # the point, the device and those versions
    rows: list[dict[str, Any]]  # the winner first; None where nothing was measured
    baseline: str
    typed_keys: list[str]  # those of the point that a command line set
    versions: dict[str, str]  # of all the libraries that ran
    tables: list[list[str]]  # the workload's metrics to show below the main table
    texts: dict[str, list[str]]  # by implementation, where they were asked for
    time_unit: tuple[str, int] = TIME_UNITS["ms"]


@dataclass(frozen=True)
class Report:
    contests: list[Contest]
    metric_columns: list[str]
    setting_columns: list[str]  # beyond the fixed columns, those that tell contests apart
    entry_columns: dict[str, list[str]]  # by implementation, those that tell its rows apart

    def frame(self) -> pd.DataFrame:
        entry_columns = [column for columns in self.entry_columns.values() for column in columns]
        extra = [*self.metric_columns, "winner", *self.setting_columns, *entry_columns]
        rows = [row for contest in self.contests for row in contest.rows]
        columns = list(dict.fromkeys([*COLUMNS, *extra]))
        # As objects, so that a missing value stays null and turns no integer into a float.
        values = [[row.get(column) for column in columns] for row in rows]
        return pd.DataFrame(values, columns=columns, dtype=object)


def build_report(results: Iterable[Result]) -> Report:
    by_setting: dict[str, list[Result]] = {}
    for result in sorted(results, key=lambda result: str(result.provenance["started"])):
        by_setting.setdefault(_key(_setting(result)), []).append(result)

    contests = []
    metric_columns: dict[str, float] = {}
    entries: dict[str, list[dict[str, Any]]] = {}
    for group in by_setting.values():
        setting, pools = _setting(group[-1]), _pools(group)
        rows = []
        for runs in pools:
            name, measured, entry = runs[-1].outcome.name, metrics(runs), _entry(runs[-1])
            metric_columns |= measured
            entries.setdefault(name, []).append(entry)
            row = measured | entry | setting | _size_found(runs[-1].result)
            rows.append(row | {"implementation": name} | measurements(runs))
        contests.append(_contest(group[-1], setting, pools, rows))
    contests.sort(key=_order)
    settings = [contest.setting for contest in contests]
    in_use = [key for key in OPTIONAL_KEYS if any(setting[key] for setting in settings)]
    differing = dict.fromkeys([*distinguishing_keys(settings), *in_use])
    return Report(
        contests,
        list(metric_columns),
        [key for key in differing if key not in COLUMNS],
        {name: _differing(found) for name, found in entries.items()},
    )


def _differing(entries: Sequence[dict[str, Any]]) -> list[str]:
    columns = dict.fromkeys(column for entry in entries for column in entry)
    return [column for column in columns if len({_key(e.get(column)) for e in entries}) > 1]


def replicate_key(
    point: Mapping[str, Any], device: Mapping[str, Any], outcome: Outcome, cold_l2: bool
) -> str:
    """Equal for runs that answer the same question in the same way."""
    return _key([_setting_of(point, device), outcome.name, _entry_of(outcome, cold_l2)])


def _setting(result: Result) -> dict[str, Any]:
    return _setting_of(result.point, result.provenance["device"])


def _setting_of(point: Mapping[str, Any], device: Mapping[str, Any]) -> dict[str, Any]:
    versions = {f"versions.{name}": version for name, version in device["versions"].items()}
    return {**as_asked(point), "device": device["name"], **versions}


def _size_found(result: Result) -> dict[str, int]:
    """By `find_max`, where each row of a contest has its own."""
    axis = result.point.get("find_max")
    return {axis: int(result.point[axis])} if axis else {}


def _entry(run: Run) -> dict[str, Any]:
    return _entry_of(run.outcome, run.result.config["measure"]["cold_l2"])


def _entry_of(outcome: Outcome, cold_l2: bool) -> dict[str, Any]:
    """All that must agree, within a contest, for runs to be replicates."""
    return {
        **{f"entry.{name}": value for name, value in outcome.entry.items()},
        **{f"versions.{name}": version for name, version in outcome.versions.items()},
        "code": outcome.code,
        "measure.cold_l2": cold_l2,
    }


def _pools(results: Sequence[Result]) -> list[list[Run]]:
    replicates: dict[tuple[str, str], list[Run]] = {}
    for result in results:
        for outcome in result.implementations.values():
            run = Run(result, outcome)
            replicates.setdefault((outcome.name, _key(_entry(run))), []).append(run)
    pools = [pool for runs in replicates.values() for pool in _by_size(deciding_runs(runs))]
    # Once a library is installed, the row that said it was missing has no more to say.
    outcomes = [runs[-1].outcome for runs in pools]
    ran = {outcome.name for outcome in outcomes if outcome.status != Status.UNAVAILABLE}
    return [
        runs
        for runs, outcome in zip(pools, outcomes, strict=True)
        if outcome.status != Status.UNAVAILABLE or outcome.name not in ran
    ]


def _by_size(runs: Sequence[Run]) -> list[list[Run]]:
    pools: dict[str, list[Run]] = {}
    for run in runs:
        pools.setdefault(_key(_size_found(run.result)), []).append(run)
    return list(pools.values())


def _contest(
    latest: Result, setting: dict[str, Any], pools: Sequence[list[Run]], rows: list[dict[str, Any]]
) -> Contest:
    """Ranks `rows`, one for each of `pools`."""
    baseline, axis = latest.config["workload"]["baseline"], setting["find_max"]
    versions = dict(latest.provenance["device"]["versions"])
    for runs in pools:
        if runs[-1].outcome.status != Status.UNAVAILABLE:
            versions |= runs[-1].outcome.versions

    ranked = [(row, runs) for row, runs in zip(rows, pools, strict=True) if is_ranked(row)]
    baselines = [(row, runs) for row, runs in ranked if row["implementation"] == baseline]
    for row, runs in ranked:
        if baselines and not axis:
            # Among several baselines: the one that ran beside this row, or else the newest.
            ids = {run.result.id for run in runs}
            beside = [found for found, others in baselines if ids & {o.result.id for o in others}]
            row["speedup"] = (beside or [baselines[-1][0]])[-1]["median_ms"] / row["median_ms"]
    rows.sort(key=lambda row: _rank(row, axis))
    for row in rows:
        row["winner"] = row is rows[0] and is_ranked(row)
    typed = set(map(override_key, latest.provenance["overrides"]))
    workload = latest.config["workload"]
    tables = [[str(column) for column in table] for table in workload.get("tables", ())]
    texts = {
        run.outcome.name: run.outcome.texts
        for runs in pools
        for run in runs
        if workload.get("show_text") and run.outcome.texts
    }
    typed_keys = [key for key in setting if key in typed]
    time_unit = TIME_UNITS[workload.get("time_unit", "ms")]
    return Contest(setting, rows, baseline, typed_keys, versions, tables, texts, time_unit)


def is_ranked(row: Mapping[str, Any]) -> bool:
    return row["status"] == "ok" and SHARED_DEVICE not in row["flags"].split(",")


def _rank(row: dict[str, Any], axis: str | None) -> tuple[float, ...]:
    return (0, -row[axis] if axis else 0, row["median_ms"]) if is_ranked(row) else (1,)


def _order(contest: Contest) -> list[tuple[float, str]]:
    """By each key in turn, numbers by their size."""
    values = contest.setting.values()
    return [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in values]


def _key(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)
