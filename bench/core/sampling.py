"""Whose turn it is to be timed, and when to stop."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from omegaconf import MISSING

from bench.core.errors import require_positive, require_range
from bench.core.statistics import median_interval

WARMUP_CALLS = 3


@dataclass
class MeasureConfig:
    name: str = MISSING
    budget_s: float = MISSING  # of timed calls, for each implementation
    precision: float = MISSING  # the interval's half-width over the median at which to stop
    min_samples: int = MISSING
    max_samples: int = MISSING
    warmup: int | None = None
    samples: int | None = None
    replicates: int = 1
    time_wrong: bool = False
    cold_l2: bool = False
    energy_s: float = 1.0  # of further calls for each implementation, on a GPU; 0 for none

    def validate(self) -> None:
        require_positive("measure.budget_s", self.budget_s)
        require_range("measure.precision", self.precision, 0, 1)
        require_range("measure.min_samples", self.min_samples, 1)
        require_range("measure.max_samples", self.max_samples, self.min_samples)
        require_range("measure.warmup", self.warmup, 0)
        require_range("measure.samples", self.samples, 1)
        require_range("measure.replicates", self.replicates, 1, 1000)
        require_range("measure.energy_s", self.energy_s, 0, 3600)

    def warmup_calls(self, call_ms: float) -> int:
        if self.warmup is not None:
            return self.warmup
        return WARMUP_CALLS if call_ms * WARMUP_CALLS < self.budget_s * 1e3 else 1

    def allows_one_call(self, floor_ms: float) -> bool:
        """Whether even the fastest possible call would spend the whole budget."""
        return self.samples is None and not self.warmup and floor_ms > self.budget_s * 1e3


def take_turns(samples: Mapping[str, Sequence[float]], measure: MeasureConfig) -> Iterator[str]:
    """Yields who is timed next. The caller adds that sample, or removes a failed name.

    Rounds go on until nobody needs more, and all who have budget left take part, so that rivals
    meet the same drift. Each round has its own order, so that nobody always follows the same
    peer. Only the samples decide, never a clock: ranks that share samples make the same calls.
    """
    order = random.Random(0)
    while True:
        able = [name for name, taken in samples.items() if _may_go_on(taken, measure)]
        if all(_is_settled(samples[name], measure) for name in able):
            return
        order.shuffle(able)
        yield from able


def _may_go_on(taken: Sequence[float], measure: MeasureConfig) -> bool:
    if measure.samples is not None:
        return len(taken) < measure.samples
    return len(taken) < measure.max_samples and sum(taken) < measure.budget_s * 1e3


def _is_settled(taken: Sequence[float], measure: MeasureConfig) -> bool:
    if measure.samples is not None or len(taken) < measure.min_samples:
        return False
    low, high = median_interval(taken)
    return (high - low) / 2 <= measure.precision * median(taken)
