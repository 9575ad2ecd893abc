"""The ratio of two sets of runs, its interval, and what follows from them.

Noise is proportional to time, so all is done on logarithms. The unit of evidence is a process:
its samples share its luck, and however many there are, they do not show the next one's.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist, fmean, median, stdev

from bench.core.statistics import median_interval
from bench.report.runs import Run

FALSE_ALARM_RATE = 0.01  # that any interval of a comparison misses its true ratio
FULL_FREEDOM = 4  # three runs a side; fewer say too little of the noise to replace the floor
FEWEST_PAIRS = 3
MAX_REPLICATES = 1000
LARGEST_LOG = 700  # that a float can hold the power of
Z_95 = NormalDist().inv_cdf(0.975)

UP, DOWN, SAME, UNDECIDED = "up", "down", "same", "undecided"


@dataclass(frozen=True)
class Reading:
    """One process's figure."""

    log: float
    error: float = 0.0  # the standard error of `log` that its own samples show
    pulse_ms: float | None = None  # of fixed work, which shows how fast the machine was

    @classmethod
    def of(cls, run: Run) -> "Reading":
        low, high = median_interval(samples := run.samples_ms)
        return cls(math.log(median(samples)), math.log(high / low) / (2 * Z_95), run.pulse_ms)


@dataclass(frozen=True)
class Rule:
    threshold: float  # the smallest change that matters, as a fraction
    rows: int  # in the comparison, which share the rate of false alarms
    noise_floor: float  # the deviation between processes that is assumed of too few runs


@dataclass(frozen=True)
class Change:
    direction: str
    old: float
    new: float
    low: float  # of the ratio
    high: float
    replicates: int | None  # on each side, that would settle an undecided one

    @property
    def ratio(self) -> float:
        return self.new / self.old


def estimate_change(
    old: Sequence[Reading], new: Sequence[Reading], rule: Rule, took_turns: bool = True
) -> Change:
    """Runs that took turns met the same drift, which their spread then shows."""
    before, after = centre(old), centre(new)
    shift, limit = after - before, math.log1p(rule.threshold)
    noise = _Noise.of(old, new)
    reach = noise.reach(len(old), len(new), rule)
    drift = 0.0 if took_turns else _drift(old, new)
    low, high = shift - reach - max(drift, 0), shift + reach - min(drift, 0)
    direction, replicates = _direction(shift, low, high, limit), None
    if direction == UNDECIDED:
        # An estimate close under the threshold is mostly noise, and no guide to the next one.
        margin = abs(shift) if abs(shift) > limit else max(limit - abs(shift), limit / 2)
        replicates = noise.runs_to_reach(margin, min(len(old), len(new)) + 1, rule)
    return Change(direction, _exp(before), _exp(after), _exp(low), _exp(high), replicates)


def paired_shift(old: Sequence[float], new: Sequence[float]) -> float:
    """Returns the log of one pair's ratio, from samples that were taken in turns."""
    return median(math.log(after / before) for before, after in zip(old, new, strict=False))


def estimate_paired_change(before: float, shifts: Sequence[float], rule: Rule) -> Change:
    """Judges the shifts of pairs of processes, by an interval that may be looked at after each.

    Look n may miss with a share 3 / (n (n + 1)) of the rate of false alarms. From the third look
    on, those shares add up to 1, so it does not matter when the pairs stop.
    """
    count, shift, reach = len(shifts), fmean(shifts), math.inf
    if count >= FEWEST_PAIRS:
        tail = FALSE_ALARM_RATE / (2 * rule.rows) * FEWEST_PAIRS / (count * (count + 1))
        reach = _student(count - 1, tail) * stdev(shifts) / math.sqrt(count)
    low, high = shift - reach, shift + reach
    direction = _direction(shift, low, high, math.log1p(rule.threshold))
    return Change(direction, _exp(before), _exp(before + shift), _exp(low), _exp(high), None)


def _direction(shift: float, low: float, high: float, limit: float) -> str:
    if abs(shift) > limit and not low <= 0 <= high:
        return UP if shift > 0 else DOWN
    return SAME if -limit <= low and high <= limit else UNDECIDED


def _exp(log: float) -> float:
    return math.exp(min(log, LARGEST_LOG))


def _drift(old: Sequence[Reading], new: Sequence[Reading]) -> float:
    """How much slower the machine itself became. Any part of that may be in the ratio."""
    before, after = ([math.log(r.pulse_ms) for r in side if r.pulse_ms] for side in (old, new))
    return fmean(after) - fmean(before) if before and after else 0.0


def centre(readings: Sequence[Reading]) -> float:
    return fmean(reading.log for reading in readings)


def deviation(*sides: Sequence[Reading]) -> float:
    """Between the processes of a side, pooled over the sides. Zero without replicates."""
    squares = 0.0
    for side in sides:
        middle = centre(side)
        squares += sum((reading.log - middle) ** 2 for reading in side)
    return math.sqrt(squares / max(1, sum(len(side) - 1 for side in sides)))


@dataclass(frozen=True)
class _Noise:
    between: float
    within: float
    is_known: bool  # from enough replicates

    @classmethod
    def of(cls, old: Sequence[Reading], new: Sequence[Reading]) -> "_Noise":
        within = math.sqrt(fmean(reading.error**2 for reading in (*old, *new)))
        return cls(deviation(old, new), within, len(old) + len(new) - 2 >= FULL_FREEDOM)

    def reach(self, old_runs: int, new_runs: int, rule: Rule) -> float:
        """Half the interval's width, had there been this many runs."""
        freedom, tail = old_runs + new_runs - 2, FALSE_ALARM_RATE / (2 * rule.rows)
        assumed = math.hypot(rule.noise_floor, self.within)
        if freedom < FULL_FREEDOM:
            seen = _student(FULL_FREEDOM, tail) * self.between
            one_run = max(seen, -NormalDist().inv_cdf(tail) * assumed)
        else:
            least = self.within if self.is_known else assumed
            one_run = _student(freedom, tail) * max(self.between, least)
        return one_run * math.sqrt(1 / old_runs + 1 / new_runs)

    def runs_to_reach(self, margin: float, fewest: int, rule: Rule) -> int:
        """At most MAX_REPLICATES, and at least enough to know the noise."""
        counts = range(max(fewest, FULL_FREEDOM // 2 + 1), MAX_REPLICATES)
        found = bisect_left(counts, True, key=lambda n: self.reach(n, n, rule) < margin)
        return min(counts.start + found, MAX_REPLICATES)


@cache
def _student(freedom: int, tail: float) -> float:
    from scipy.special import stdtrit  # slow to import

    return -float(stdtrit(freedom, tail))
