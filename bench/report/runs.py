"""A result cut down to what rows are made of, so that thousands fit in memory."""

import json
import math
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from bench.core.backend import Kernel
from bench.core.point import as_asked
from bench.core.result import FAILURES, Outcome, Result, Status
from bench.core.workload import TIME_UNITS

GIB = 2**30
PHASE_SLACK = 1.01  # Ranks report each phase's slowest, so their sum can pass the call's time.
_OWN_ENVIRONMENT = re.compile(r"([\w./-]+)/bin/pip install")  # in an entry's `install`
as_key = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(slots=True)
class Origin:
    """What the runs of one result share."""

    id: str
    started: str
    setting: dict[str, Any]  # the point, the device and its framework's versions
    setting_key: str
    size_found: dict[str, int]  # by `find_max`, where each row of a contest has its own
    device_kind: str
    floor_ms: float
    counts: dict[str, float]
    baseline: str
    rivals: list[str]  # every implementation that the workload listed, whether or not it ran
    target: str  # the workload's class
    description: str
    glossary: dict[str, str]
    tables: list[list[str]]
    time_unit: tuple[str, int]
    command: str
    executable: str | None  # the path of the command's first word
    overrides: list[str]
    git_commit: str | None
    pair: str | None  # is shared with the process that took turns with it, under `rlsweep ab`


@dataclass(slots=True)
class Run:
    """One implementation in one process."""

    origin: Origin
    name: str
    status: Status
    reason: str | None
    entry: dict[str, Any]  # all that must agree, within a setting, for runs to be replicates
    entry_key: str
    samples_ms: Sequence[float]
    pulse_ms: float | None
    peak_gib: float | None
    extra_gib: float | None
    flags: list[str]
    metrics: dict[str, float]  # by column; replicates give their median
    errors: dict[str, float]  # by column; replicates give their worst
    phases: tuple[str, ...]
    parts: tuple[str, ...]  # those of the phases that follow one another
    moments: tuple[str, ...]  # at which memory was noted
    yardsticks: tuple[str, ...]
    caveat: str | None  # what its time on this kind of device does not show
    environment: str | None  # the virtual environment that its install line makes
    texts: list[str]
    top_kernels: list[Kernel]
    ended_early: bool  # before its first check, so its `code` covers only what it had imported


def runs_of(result: Result) -> list[Run]:
    """Raises one of Python's own errors for a field of the wrong type."""
    origin = _origin(result)
    cold_l2, shows_text = (
        result.config["measure"]["cold_l2"],
        result.config["workload"].get("show_text"),
    )
    runs = []
    for outcome in result.implementations.values():
        entry, reason = entry_of(outcome, cold_l2), outcome.reason
        if outcome.known_issue and outcome.status in FAILURES:
            reason = f"known issue: {outcome.known_issue} ({reason})"
        peak, extra = outcome.peak_memory_bytes, outcome.extra_memory_bytes
        listed = _listed(result).get(family_of(outcome.name), {})
        environment = _OWN_ENVIRONMENT.search(listed.get("install") or "")
        run = Run(
            origin,
            outcome.name,
            outcome.status,
            reason,
            entry,
            as_key(entry),
            array("d", outcome.samples_ms),
            outcome.pulse_ms,
            None if peak is None else peak / GIB,
            None if extra is None else extra / GIB,
            outcome.flags,
            dict(_metrics(outcome, result)),
            _errors(outcome),
            tuple(outcome.phases_ms),
            _parts(outcome, result),
            tuple(outcome.held_memory_bytes),
            tuple(outcome.yardsticks_ms),
            listed.get("cpu_caveat") if origin.device_kind == "cpu" else None,
            environment[1] if environment else None,
            outcome.texts if shows_text else [],
            outcome.top_kernels,
            bool(outcome.sources) and not outcome.check and outcome.status != Status.OK,
        )
        _require_sound(run)
        runs.append(run)
    return runs


def family_of(name: str) -> str:
    """Returns a row's name without the brackets of a variant."""
    return name.partition("[")[0]


def entry_of(outcome: Outcome, cold_l2: bool) -> dict[str, Any]:
    return {
        **{f"entry.{name}": value for name, value in outcome.entry.items()},
        **{f"versions.{name}": version for name, version in outcome.versions.items()},
        "code": outcome.code,
        "measure.cold_l2": cold_l2,
    }


def versions_in(values: Mapping[str, Any]) -> dict[str, str]:
    """Of a setting or an entry, by library."""
    prefix = "versions."
    return {key[len(prefix) :]: str(v) for key, v in values.items() if key.startswith(prefix)}


def setting_of(point: Mapping[str, Any], device: Mapping[str, Any]) -> dict[str, Any]:
    versions = {f"versions.{name}": version for name, version in device["versions"].items()}
    return {**as_asked(point), "device": device["name"], **versions}


def _origin(result: Result) -> Origin:
    provenance, workload = result.provenance, result.config["workload"]
    setting, axis = setting_of(result.point, provenance["device"]), result.point.get("find_max")
    _require_texts([setting[key] for key in ("workload", "model", "hardware", "device")])
    _require_texts([workload["baseline"], provenance.get("command", ""), *provenance["overrides"]])
    description, glossary = workload.get("description", ""), workload.get("glossary", {})
    _require_texts([description, *glossary.values(), provenance.get("executable", "")])
    _require_amounts([result.floor_ms, *result.work.counts.values()])
    _require_amounts([setting.get("seq_len") or 0, setting.get("batch_size") or 0])
    return Origin(
        result.id,
        str(provenance["started"]),
        setting,
        as_key(setting),
        {axis: int(result.point[axis])} if axis else {},
        str(provenance["device"]["kind"]),
        result.floor_ms,
        result.work.counts,
        workload["baseline"],
        list(_listed(result)),
        str(workload.get("_target_")),
        description,
        glossary,
        [[str(column) for column in table] for table in workload.get("tables", ())],
        TIME_UNITS[workload.get("time_unit", "ms")],
        provenance.get("command", ""),
        provenance.get("executable"),
        list(provenance["overrides"]),
        provenance.get("git_commit") and str(provenance["git_commit"]),
        str(provenance["ab"]["pair"]) if "ab" in provenance else None,
    )


def _listed(result: Result) -> dict[str, Any]:
    return dict(result.config["workload"].get("implementations", {}))


def _parts(outcome: Outcome, result: Result) -> tuple[str, ...]:
    """Phases can be nested. Then only those that the work declares are known not to overlap."""
    totals = {name: sum(times) for name, times in outcome.phases_ms.items()}
    if sum(totals.values()) <= PHASE_SLACK * sum(outcome.samples_ms):
        return tuple(totals)
    return tuple(name for name in totals if name in result.work.phases)


def _metrics(outcome: Outcome, result: Result) -> Iterator[tuple[str, float]]:
    for name, times in outcome.phases_ms.items():
        ms = median(times)
        yield f"{name}_ms", ms
        if work := result.work.phases.get(name):
            if work.steps:
                yield f"{name}_step_ms", ms / work.steps
            if floor_ms := work.floor_ms(result.ceilings):
                yield f"{name}_floor_ratio", ms / floor_ms
    for name, times in outcome.yardsticks_ms.items():
        if times and outcome.samples_ms:
            yield f"{name}_ratio", median(outcome.samples_ms) / median(times)
    for name, size in outcome.held_memory_bytes.items():
        yield f"{name}_gib", size / GIB
    if outcome.compile_ms and "compile" not in outcome.phases_ms:  # a phase keeps its column
        yield "compile_ms", outcome.compile_ms
    if outcome.kernel_ms is not None and "kernel" not in outcome.phases_ms:
        yield "kernel_ms", outcome.kernel_ms
    if outcome.energy_j is not None:
        yield "energy_j", outcome.energy_j
    if result.work.has_mfu and outcome.samples_ms:
        gemm_ms = 1e3 * result.work.flops / result.ceilings.gemm_flops_per_s
        yield "mfu", gemm_ms / median(outcome.samples_ms)
    if outcome.rank_samples_ms:
        yield "rank_spread_ms", median([max(ms) - min(ms) for ms in outcome.rank_samples_ms])
    for rank, size in enumerate(outcome.rank_peak_memory_bytes):
        yield f"rank{rank}_peak_gib", size / GIB
    yield from outcome.metrics.items()


def _errors(outcome: Outcome) -> dict[str, float]:
    errors: dict[str, float] = {}
    for check in (outcome.check, outcome.recheck):
        for name, found in check.items():
            if (error := found.error) is not None and error >= errors.get(name, 0.0):
                errors[name] = error
    return {f"{name}_error": error for name, error in errors.items()}


def _require_sound(run: Run) -> None:
    _require_texts([run.name, run.reason or "", run.caveat or "", *run.flags, *run.texts])
    _require_amounts(
        [run.peak_gib or 0, run.extra_gib or 0, run.pulse_ms or 0, *run.errors.values()]
    )
    for kernel in run.top_kernels:
        _require_texts([kernel.name])
        _require_amounts([kernel.calls, kernel.ms])
    if not math.isfinite(sum(run.metrics.values())):
        raise ValueError(f"{run.name} has a metric that is not a finite number")
    if samples := run.samples_ms:
        if not (math.isfinite(sum(samples)) and min(samples) > 0):
            raise ValueError(f"{run.name} has a sample that is not a positive time")
    elif run.status == Status.OK:
        raise ValueError(f"{run.name} is ok but has no samples")


def _require_texts(values: Sequence[object]) -> None:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"{value!r:.40} should be text")


def _require_amounts(values: Sequence[float]) -> None:
    if values and not (math.isfinite(sum(values)) and min(values) >= 0):
        raise ValueError("a size, count or error is negative or not finite")
