"""The median and its confidence interval, with no assumption about the distribution."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache

# With fewer samples, even their whole range holds the median less than 95% of the time.
SAMPLES_FOR_INTERVAL = 6


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The order statistics that hold the median with 95% confidence; for too few, their range."""
    ordered = sorted(samples)
    rank = _outer_rank(len(ordered))
    return ordered[rank - 1], ordered[-rank]


@cache
def _outer_rank(count: int) -> int:
    """The binomial's 2.5% quantile. `scipy.stats` would take half a second more to import."""
    from scipy.special import bdtr  # `--help` has no use for it

    return max(1, bisect_left(range(count), 0.025, key=lambda n: float(bdtr(n, count, 0.5))))
