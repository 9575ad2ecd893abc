"""The few widths that pad a set of rows least."""

import numpy as np
from numpy.typing import NDArray


def choose_widths(lengths: NDArray[np.int64], most: int) -> list[int]:
    """Rising, and the last is the longest row's."""
    if most < 1:
        raise ValueError(f"buckets={most}: must be at least 1")
    widths, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], counts.cumsum()])
    # cost[n]: the fewest tokens that hold the rows of the first n widths, in the buckets so far.
    cost = np.concatenate([[0], np.full(len(widths), np.inf)])
    starts = []
    for _ in range(min(most, len(widths))):
        start, improved = np.zeros(len(cost), int), cost.copy()
        for end, width in enumerate(widths, 1):
            totals = cost[:end] + width * (below[end] - below[:end])
            start[end], improved[end] = totals.argmin(), totals.min()
        starts.append(start)
        cost = improved
    chosen, end = [], len(widths)
    while end:
        chosen.append(int(widths[end - 1]))
        end = starts.pop()[end]
    return chosen[::-1]
