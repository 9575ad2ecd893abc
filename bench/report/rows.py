"""Results as rows: one implementation at one point on one kind of device."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from bench.core.point import OPTIONAL_KEYS, distinguishing_keys, override_key
from bench.core.result import UNRANKED_FLAGS, Result, Status
from bench.core.workload import TIME_UNITS
from bench.report.pool import Pool, metrics, pools_of, row_of
from bench.report.runs import Origin, Run, as_key, family_of, runs_of, versions_in

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    "workload", "model", "hardware", "device", "implementation", "status", "reason",
    "seq_len", "batch_size", "dtype", "median_ms", "ci_low_ms", "ci_high_ms", "samples", "runs",
    "peak_memory_gib", "extra_memory_gib", "speedup", "floor_ratio", "flags",
)  # fmt: skip
# These columns keep their type even where all their values are null.
COLUMN_TYPES = {
    **{name: "float64" if name.endswith(("_ms", "_gib")) else "string" for name in COLUMNS},
    **dict.fromkeys(("seq_len", "batch_size", "samples", "runs"), "int64"),
    **dict.fromkeys(("speedup", "floor_ratio"), "float64"),
}
SHORT_CALL_MS = 0.1  # Shorter calls are shown in µs, whatever their workload asks for.

Row = dict[str, Any]  # by column; what was not measured is None or absent


@dataclass(frozen=True, eq=False)
class Contest:
    """Rows that are ranked against each other: one point, device and set of framework versions."""

    rows: list[Row]  # by rank
    pools: list[Pool]  # the runs of each row
    baseline: str
    latest: Origin
    left_out: list[str]  # the workload's implementations that no launch asked for here

    @property
    def setting(self) -> dict[str, Any]:
        return self.latest.setting

    @property
    def device_kind(self) -> str:
        return self.latest.device_kind.upper()

    @cached_property
    def time_unit(self) -> tuple[str, int]:
        slowest_ms = max(row.get("median_ms") or 0 for row in self.rows)
        return TIME_UNITS["us"] if 0 < slowest_ms < SHORT_CALL_MS else self.latest.time_unit

    @property
    def tables(self) -> list[list[str]]:
        """The workload's metrics to show below the main table."""
        return self.latest.tables

    @property
    def typed_keys(self) -> list[str]:
        """Those of the point that a command line set."""
        typed = set(map(override_key, self.latest.overrides))
        return [key for key in self.setting if key in typed]

    @property
    def versions(self) -> dict[str, str]:
        """Of all the libraries that ran."""
        values = dict(self.setting)
        for run, *_ in self.pools:
            if run.status != Status.UNAVAILABLE:
                values |= run.entry
        return versions_in(values)

    @property
    def texts(self) -> dict[str, list[str]]:
        """By implementation, where they were asked for."""
        return {run.name: run.texts for pool in self.pools for run in pool if run.texts}


@dataclass(frozen=True)
class Report:
    contests: list[Contest]
    metric_columns: list[str]
    setting_columns: list[str]  # beyond the fixed columns, those that tell contests apart
    # By workload and implementation, those that tell its rows apart.
    entry_columns: dict[tuple[str, str], list[str]]

    @property
    def rows(self) -> list[Row]:
        return [row for contest in self.contests for row in contest.rows]

    @property
    def columns(self) -> list[str]:
        entry_columns = [column for columns in self.entry_columns.values() for column in columns]
        extra = [*self.metric_columns, "winner", *self.setting_columns, *entry_columns]
        return list(dict.fromkeys([*COLUMNS, *extra]))

    @cached_property
    def name_columns(self) -> dict[tuple[str, str, str], list[str]]:
        """By workload, device and implementation, what a reader needs beside a row's name."""
        namesakes: dict[tuple[str, str, str], dict[Contest, list[Run]]] = {}
        for contest in self.contests:
            for run, *_ in contest.pools:
                name = contest.setting["workload"], contest.setting["device"], run.name
                namesakes.setdefault(name, {}).setdefault(contest, []).append(run)
        return {name: _telling_keys(list(runs.values())) for name, runs in namesakes.items()}

    def chapters(self) -> list["Report"]:
        """Returns a report for each workload on each device, with the CPUs last."""
        groups: dict[tuple[bool, str, str], list[Contest]] = {}
        for contest in self.contests:
            setting, is_cpu = contest.setting, contest.device_kind == "CPU"
            groups.setdefault((is_cpu, setting["device"], setting["workload"]), []).append(contest)
        if len(groups) == 1:
            return [self]
        return [report_of_contests(groups[key]) for key in sorted(groups)]

    def values(self) -> Iterator[list[Any]]:
        """Each row's, in the order of `columns`."""
        columns = self.columns
        return (list(map(row.get, columns)) for row in self.rows)

    def frame(self) -> "pd.DataFrame":
        """Returns the rows in pandas. A missing number is NaN, or NA in a column of integers."""
        import pandas as pd  # slow to import, and most formats do without

        def typed(name: str) -> "pd.Series[Any]":
            values = [row.get(name) for row in self.rows]
            kinds = {type(value) for value in values} - {type(None)}
            if COLUMN_TYPES.get(name) == "float64" or name in self.metric_columns:
                return pd.Series(values, dtype="float64")
            if kinds <= {int} and (kinds or COLUMN_TYPES.get(name) == "int64"):
                return pd.Series(values, dtype="Int64")  # or one null would make them floats
            return pd.Series(values)

        return pd.DataFrame({name: typed(name) for name in self.columns})

    def where(self, keep: Callable[[Row], bool]) -> "Report":
        """These rows alone, with the speedups and winners that they had among all."""
        contests = []
        for contest in self.contests:
            if kept := [n for n, row in enumerate(contest.rows) if keep(row)]:
                rows, pools = [contest.rows[n] for n in kept], [contest.pools[n] for n in kept]
                contests.append(replace(contest, rows=rows, pools=pools))
        return report_of_contests(contests)


def build_report(results: Iterable[Result], baselines: Sequence[str] = ()) -> Report:
    return report_of_runs([run for result in results for run in runs_of(result)], baselines)


def report_of_runs(runs: Sequence[Run], baselines: Sequence[str] = ()) -> Report:
    """With `baselines`, speedups are over the first of them that each workload has."""
    by_setting: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.origin.started):
        by_setting.setdefault(run.origin.setting_key, []).append(run)
    entered = {(run.origin.setting["workload"], run.name) for run in runs} if baselines else set()

    def baseline_of(origin: Origin) -> str:
        present = [name for name in baselines if (origin.setting["workload"], name) in entered]
        return [*present, *baselines, origin.baseline][0]

    contests = [_contest(group, baseline_of(group[-1].origin)) for group in by_setting.values()]
    return report_of_contests(sorted(contests, key=_order))


def report_of_contests(contests: list[Contest]) -> Report:
    measured: dict[str, float] = {}
    entries: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
    for contest in contests:
        workload = contest.setting["workload"]
        for row, pool in zip(contest.rows, contest.pools, strict=True):
            measured |= metrics(pool, row.get("median_ms"))
            entries.setdefault((workload, pool[0].name), {})[pool[0].entry_key] = pool[0].entry
    settings = [contest.setting for contest in contests]
    in_use = [key for key in OPTIONAL_KEYS if any(setting[key] for setting in settings)]
    own = [key for s in settings for key in s if "." not in key and key not in ("seed", "find_max")]
    searched = [key for setting in settings if (key := setting["find_max"])]
    differing = dict.fromkeys([*own, *searched, *distinguishing_keys(settings), *in_use])
    return Report(
        contests,
        list(measured),
        [key for key in differing if key not in COLUMNS],
        {name: differing_keys(list(found.values())) for name, found in entries.items()},
    )


def differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(m.get(key) != mappings[0].get(key) for m in mappings)]


def _telling_keys(by_point: Sequence[Sequence[Run]]) -> list[str]:
    """Settings always count. Versions, and then code, count only where a point still has twins."""
    entries = {run.entry_key: run.entry for runs in by_point for run in runs}
    differing = differing_keys(list(entries.values()))
    versions = [key for key in differing if key.startswith("versions.")]
    keys = [key for key in differing if key not in (*versions, "code")]
    for further in (versions, ["code"]):
        twins: dict[tuple[int, str], list[dict[str, Any]]] = {}
        for point, runs in enumerate(by_point):
            for run in runs if runs[1:] else ():
                told = as_key([run.entry.get(key) for key in keys])
                twins.setdefault((point, told), []).append(run.entry)
        needed = {key for group in twins.values() for key in differing_keys(group)}
        keys += [key for key in further if key in needed]
    return keys


def is_ranked(row: Mapping[str, Any]) -> bool:
    flags = row["flags"]
    return row["status"] == "ok" and UNRANKED_FLAGS.isdisjoint((flags or "").split(","))


def _contest(runs: Sequence[Run], baseline: str) -> Contest:
    latest, axis = runs[-1].origin, runs[-1].origin.setting["find_max"]
    entrants = [(row_of(pool), pool) for pool in pools_of(runs)]
    ranked = [(row, pool) for row, pool in entrants if is_ranked(row)]
    baselines = [(row, pool) for row, pool in ranked if row["implementation"] == baseline]
    if baselines and not axis:
        # Among several baselines: the one that ran beside this row, or else the newest.
        beside = {run.origin.id: row for row, pool in baselines for run in pool}
        for row, pool in ranked:
            base = beside.get(pool[-1].origin.id, baselines[-1][0])
            row["speedup"] = base["median_ms"] / row["median_ms"]
    ranked.sort(key=lambda pair: (-pair[0][axis] if axis else 0, pair[0]["median_ms"]))
    for row, _ in entrants:
        row["winner"] = bool(ranked) and row is ranked[0][0]
    ranked += [(row, pool) for row, pool in entrants if not is_ranked(row)]
    asked = {family_of(run.name) for run in runs}
    listed = dict.fromkeys(name for run in runs for name in run.origin.rivals if name not in asked)
    return Contest([r for r, _ in ranked], [p for _, p in ranked], baseline, latest, list(listed))


def _order(contest: Contest) -> list[tuple[float, str]]:
    """By each key in turn, numbers by their size."""
    values = contest.setting.values()
    return [(v, "") if isinstance(v, int | float) else (0, str(v)) for v in values]
