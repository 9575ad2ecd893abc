"""One row from the replicates of an implementation at a point."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from bench.core.result import FAILURES, Outcome, Result, Status
from bench.core.statistics import SAMPLES_FOR_INTERVAL, median_interval

GIB = 2**30


@dataclass(frozen=True)
class Run:
    result: Result
    outcome: Outcome


def deciding_runs(runs: Sequence[Run]) -> list[Run]:
    """`wrong` outranks all, a success supersedes other failures, and else the latest stands."""
    statuses = [run.outcome.status for run in runs]
    status = next(
        status for status in (Status.WRONG, Status.OK, statuses[-1]) if status in statuses
    )
    return [run for run in runs if run.outcome.status == status]


def measurements(runs: Sequence[Run]) -> dict[str, Any]:
    """The fixed columns that come from the runs alone. They share a status, oldest first."""
    latest = runs[-1].outcome
    outcomes = [run.outcome for run in runs]
    timed = [run for run in runs if run.outcome.samples_ms]
    samples = [ms for outcome in outcomes for ms in outcome.samples_ms]
    flags = {flag for outcome in outcomes for flag in outcome.flags}
    reason = latest.reason
    if latest.known_issue and latest.status in FAILURES:
        reason = f"known issue: {latest.known_issue} ({reason})"
    row: dict[str, Any] = {"status": str(latest.status), "reason": reason, "runs": len(runs)}
    if samples:
        row |= {"median_ms": median(samples), "samples": len(samples)}
        row["floor_ratio"] = median(samples) / median(run.result.floor_ms for run in timed)
    if len(samples) > 1:
        # Processes differ by more than their own samples show, so it spans their medians too.
        medians = [median(run.outcome.samples_ms) for run in timed]
        ends = [*median_interval(samples), *median_interval(medians)]
        row |= {"ci_low_ms": min(ends), "ci_high_ms": max(ends)}
    if 0 < len(samples) < SAMPLES_FOR_INTERVAL:
        flags.add("few_samples")
    return row | {
        "peak_memory_gib": _largest_gib(outcome.peak_memory_bytes for outcome in outcomes),
        "extra_memory_gib": _largest_gib(outcome.extra_memory_bytes for outcome in outcomes),
        "flags": ",".join(sorted(flags)),
    }


def metrics(runs: Sequence[Run]) -> dict[str, float]:
    """The workload's own columns: rates, phases, ratios, memory, its metrics, and errors."""
    samples: list[float] = []
    series: dict[str, list[float]] = {}
    errors: dict[str, float] = {}
    for run in runs:
        samples += run.outcome.samples_ms
        for column, values in _series(run):
            series.setdefault(column, []).extend(values)
        for name, found in (*run.outcome.check.items(), *run.outcome.recheck.items()):
            if found.error is not None:
                errors[f"{name}_error"] = max(found.error, errors.get(f"{name}_error", 0.0))
    counts = runs[-1].result.work.counts if samples else {}
    rates = {f"{name}_per_s": 1e3 * count / median(samples) for name, count in counts.items()}
    return rates | {name: median(values) for name, values in series.items()} | errors


def _series(run: Run) -> Iterator[tuple[str, list[float]]]:
    """Columns, each with this run's share of the values whose median it is."""
    outcome, result = run.outcome, run.result
    for name, times in outcome.phases_ms.items():
        yield f"{name}_ms", times
        if work := result.work.phases.get(name):
            if work.steps:
                yield f"{name}_step_ms", [ms / work.steps for ms in times]
            if floor_ms := work.floor_ms(result.ceilings):
                yield f"{name}_floor_ratio", [ms / floor_ms for ms in times]
    for name, times in outcome.yardsticks_ms.items():
        if times and outcome.samples_ms:
            yield f"{name}_ratio", [median(outcome.samples_ms) / median(times)]
    for name, size in outcome.held_memory_bytes.items():
        yield f"{name}_gib", [size / GIB]
    if outcome.compile_ms and "compile" not in outcome.phases_ms:  # a phase keeps its column
        yield "compile_ms", [outcome.compile_ms]
    if result.work.has_mfu and outcome.samples_ms:
        gemm_ms = 1e3 * result.work.flops / result.ceilings.gemm_flops_per_s
        yield "mfu", [gemm_ms / ms for ms in outcome.samples_ms]
    if outcome.rank_samples_ms:
        yield "rank_spread_ms", [max(times) - min(times) for times in outcome.rank_samples_ms]
    for rank, size in enumerate(outcome.rank_peak_memory_bytes):
        yield f"rank{rank}_peak_gib", [size / GIB]
    for name, value in outcome.metrics.items():
        yield name, [value]


def _largest_gib(sizes: Iterable[int | None]) -> float | None:
    return max((size / GIB for size in sizes if size is not None), default=None)
