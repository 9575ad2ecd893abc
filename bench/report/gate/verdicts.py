"""What became of each row's time, memory and status."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.core.result import BELOW_FLOOR
from bench.report.gate.estimate import (
    DOWN,
    UNDECIDED,
    UP,
    Change,
    Reading,
    Rule,
    centre,
    estimate_change,
    estimate_paired_change,
    paired_shift,
)
from bench.report.gate.match import Pair, Side
from bench.report.rows import differing_keys, is_ranked
from bench.report.runs import Run

DEFAULT_THRESHOLD = 0.03
# The deviation between processes that is assumed where replicates do not show it.
NOISE_FLOORS = {"cpu": 0.12, "gpu": 0.01, "tpu": 0.01}
DISTURBED_NOISE_FLOOR = 0.03
DISTURBANCES = frozenset({"other_processes", "recompiled", "single_call", "throttled"})
MEMORY_NOISE_FLOOR = 0.0025

TIME_WORDS = {UP: "slower", DOWN: "faster"}
MEMORY_WORDS = {UP: "larger", DOWN: "leaner"}
BROKE, MENDED, NOT_COMPARED = "broke", "mended", "not_compared"
ONLY_OLD, ONLY_NEW = "only_old", "only_new"


@dataclass(frozen=True)
class Limits:
    threshold: float
    memory_threshold: float | None = None  # without one, memory is judged but fails nothing
    noise_floor: float | None = None


@dataclass(frozen=True)
class Finding:
    pair: Pair
    verdict: str
    reason: str | None = None
    time: Change | None = None
    memory: Change | None = None
    is_regression: bool = False
    is_undecided: bool = False  # A regression can be neither shown nor ruled out.

    @property
    def memory_verdict(self) -> str | None:
        memory = self.memory
        return MEMORY_WORDS.get(memory.direction, memory.direction) if memory else None

    @property
    def changes(self) -> dict[str, list[Any]]:
        """Of versions, code, parameters and device: the old value and the new."""
        if not (self.pair.old and self.pair.new):
            return {}
        old, new = self.pair.old.circumstances, self.pair.new.circumstances
        return {key: [old.get(key), new.get(key)] for key in differing_keys([old, new])}


def judge(pairs: Sequence[Pair], limits: Limits) -> list[Finding]:
    rows = max(1, sum(_is_ok(pair.old) and _is_ok(pair.new) for pair in pairs))
    return [_judge(pair, limits, rows) for pair in pairs]


def noise_floor(runs: Sequence[Run]) -> float:
    floors = [NOISE_FLOORS.get(run.origin.device_kind, NOISE_FLOORS["cpu"]) for run in runs]
    is_disturbed = any(DISTURBANCES.intersection(run.flags) for run in runs)
    return max(*floors, DISTURBED_NOISE_FLOOR * is_disturbed)


def _is_ok(side: Side | None) -> bool:
    return side is not None and side.row["status"] == "ok"


def _judge(pair: Pair, limits: Limits, rows: int) -> Finding:
    old, new = pair.old, pair.new
    if old is None or new is None:
        return Finding(pair, ONLY_OLD if old else ONLY_NEW)
    if not _is_ok(new):
        now = ": ".join(filter(None, [new.row["status"], new.row["reason"]]))
        is_as_before = old.row["status"] == new.row["status"]
        reason = f"still {now}" if is_as_before else f"was {old.row['status']}, is {now}"
        return Finding(
            pair, BROKE if _is_ok(old) else NOT_COMPARED, reason, None, None, _is_ok(old)
        )
    if not _is_ok(old):
        return Finding(pair, MENDED, f"was {old.row['status']}, is ok")

    time, obstacle = None, _obstacle_to_timing(old, new)
    if not obstacle:
        floor = limits.noise_floor
        floor = noise_floor(old.pool + new.pool) if floor is None else floor
        rule = Rule(limits.threshold, rows, floor)
        if shifts := [paired_shift(a.samples_ms, b.samples_ms) for a, b in pair.paired_runs]:
            time = estimate_paired_change(centre(_times(old)), shifts, rule)
        else:
            time = estimate_change(_times(old), _times(new), rule, pair.took_turns)
    memory, fails_on_memory = None, limits.memory_threshold is not None
    if (before := _peaks(old, old)) and (after := _peaks(new, old)):
        threshold = limits.threshold if limits.memory_threshold is None else limits.memory_threshold
        memory = estimate_change(before, after, Rule(threshold, rows, MEMORY_NOISE_FLOOR))
    gated = [time, memory if fails_on_memory else None]
    verdict = TIME_WORDS.get(time.direction, time.direction) if time else NOT_COMPARED
    is_regression = any(change and change.direction == UP for change in gated)
    is_open = not time or any(change and change.direction == UNDECIDED for change in gated)
    return Finding(
        pair, verdict, obstacle, time, memory, is_regression, is_open and not is_regression
    )


def _obstacle_to_timing(old: Side, new: Side) -> str | None:
    if _size(old) != _size(new):
        return (
            f"the largest {old.row['find_max']} went from {_size(old)} to {_size(new)}, "
            "and the new memory is scaled to the old size"
        )
    if not (is_ranked(old.row) and is_ranked(new.row)):
        if BELOW_FLOOR in f"{old.row['flags']},{new.row['flags']}".split(","):
            return "a time is too far below the floor to be believed"
        return "ranks took turns on a GPU, so the times mean nothing"
    return None


def _size(side: Side) -> int:
    return int(side.row[axis]) if (axis := side.row["find_max"]) else 1


def _times(side: Side) -> list[Reading]:
    return [Reading.of(run) for run in side.pool]


def _peaks(side: Side, old: Side) -> list[Reading]:
    scale = _size(old) / max(1, _size(side))
    known = [run.peak_gib for run in side.pool if "peak_is_bound" not in run.flags]
    return [Reading(math.log(peak * scale)) for peak in known if peak and scale]
