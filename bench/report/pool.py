"""One row from the replicates of an implementation at a point."""

from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import median
from typing import Any

from bench.core.result import Status
from bench.core.statistics import SAMPLES_FOR_INTERVAL, median_interval
from bench.report.runs import Run, as_key

Pool = list[Run]  # replicates that share a status, oldest first


def pools_of(runs: Iterable[Run]) -> list[Pool]:
    """Groups one setting's runs, which come oldest first, into replicates."""
    replicates: dict[tuple[str, str], Pool] = {}
    for run in _without_superseded(list(runs)):
        replicates.setdefault((run.name, run.entry_key), []).append(run)
    pools = [pool for runs in replicates.values() for pool in _standing(runs)]
    # Once a library is installed, the row that said it was missing has no more to say.
    ran = {pool[0].name for pool in pools if pool[0].status != Status.UNAVAILABLE}
    return [p for p in pools if p[0].status != Status.UNAVAILABLE or p[0].name not in ran]


def row_of(pool: Pool) -> dict[str, Any]:
    latest = pool[-1]
    samples = sorted(chain.from_iterable([run.samples_ms for run in pool]))
    flags = {flag for run in pool for flag in run.flags}
    if 0 < len(samples) < SAMPLES_FOR_INTERVAL:
        flags.add("few_samples")
    return {
        **metrics(pool, median(samples) if samples else None),
        **latest.entry,
        **latest.origin.setting,
        **latest.origin.size_found,
        "implementation": latest.name,
        "status": latest.status.value,
        "reason": latest.reason,
        "runs": len(pool),
        **(_times(pool, samples) if samples else {}),
        "peak_memory_gib": _largest([run.peak_gib for run in pool]),
        "extra_memory_gib": _largest([run.extra_gib for run in pool]),
        "flags": ",".join(sorted(flags)),
    }


def metrics(pool: Pool, median_ms: float | None) -> dict[str, float]:
    """The workload's own columns: rates, phases, ratios, memory, its metrics, and errors."""
    counts = pool[-1].origin.counts.items()
    rates = {f"{name}_per_s": 1e3 * n / median_ms for name, n in counts} if median_ms else {}
    if len(pool) == 1:
        return rates | pool[0].metrics | pool[0].errors
    typical = _by_column(run.metrics for run in pool)
    errors = _by_column(run.errors for run in pool)
    return {
        **rates,
        **{name: median(values) for name, values in typical.items()},
        **{name: max(values) for name, values in errors.items()},
    }


def _without_superseded(runs: list[Run]) -> list[Run]:
    """A run that ended early has no whole `code` to pool by, so any later try replaces it."""
    if not any(run.ended_early for run in runs):
        return runs
    keys = [(run.name, as_key(run.entry | {"code": None})) for run in runs]
    last = dict(zip(keys, runs, strict=True))
    return [
        run
        for key, run in zip(keys, runs, strict=True)
        if not run.ended_early or last[key].entry_key == run.entry_key
    ]


def _standing(runs: Pool) -> list[Pool]:
    """`wrong` outranks all, a success supersedes other failures, and else the latest stands."""
    if len(runs) == 1:
        return [runs]
    statuses = [run.status for run in runs]
    status = next(s for s in (Status.WRONG, Status.OK, statuses[-1]) if s in statuses)
    by_size: dict[tuple[int, ...], Pool] = {}
    for run in runs:
        if run.status == status:
            by_size.setdefault(tuple(run.origin.size_found.values()), []).append(run)
    return list(by_size.values())


def _times(pool: Pool, samples: Sequence[float]) -> dict[str, Any]:
    timed, middle = [run for run in pool if run.samples_ms], median(samples)
    times: dict[str, Any] = {"median_ms": middle, "samples": len(samples)}
    if floor_ms := median([run.origin.floor_ms for run in timed]):
        times["floor_ratio"] = middle / floor_ms
    if len(samples) > 1:
        low, high = median_interval(samples)
        if len(timed) > 1:
            # Processes differ by more than their own samples show, so it spans their medians too.
            least, most = median_interval([median(run.samples_ms) for run in timed])
            low, high = min(low, least), max(high, most)
        times["ci_low_ms"], times["ci_high_ms"] = low, high
    return times


def _by_column(runs: Iterable[dict[str, float]]) -> dict[str, list[float]]:
    columns: dict[str, list[float]] = {}
    for values in runs:
        for name, value in values.items():
            columns.setdefault(name, []).append(value)
    return columns


def _largest(sizes: list[float | None]) -> float | None:
    known = [size for size in sizes if size is not None]
    return max(known) if known else None
