"""The median and its confidence interval, with no assumption about the distribution."""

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
    from scipy.stats import binom  # slow to import, and `--help` has no use for it

    return max(1, int(binom.ppf(0.025, count, 0.5)))
