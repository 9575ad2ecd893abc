"""Which size to try next, to find the largest that runs in few tries."""

import math

SIGNIFICANT_BITS = 6  # every size up to 64, then steps of 1.6 to 3.1%
MAX_GROWTH = 16
GUIDED_TRIES = 12  # after these, memory has proved a poor guide


class Bracket:
    """Memory is near linear in size, so a line through two peaks points close to the limit."""

    def __init__(self, budget_bytes: int, ceiling: int) -> None:
        self._budget_bytes, self._ceiling = budget_bytes, ceiling
        self._peaks: dict[int, int] = {}  # bytes, by size; a failure may have one
        self.smallest_failure: int | None = None
        self._tries = self._failures_in_a_row = 0

    @property
    def largest(self) -> int | None:
        return max(self._ran(), default=None)

    def record(self, size: int, ran: bool, peak_bytes: int) -> None:
        if ran or size in self._peaks:  # a size that fails only when checked is a near miss
            self._failures_in_a_row = 0
        if not ran:
            self._failures_in_a_row += 1
            self.smallest_failure = min(size, self.smallest_failure or size)
        self._peaks[size] = peak_bytes
        self._tries += 1

    def next_size(self) -> int | None:
        """None once the largest size and the smallest failure are neighbours."""
        low, high = self.largest, self.smallest_failure or self._ceiling + 1
        if low is None:
            return on_grid(max(1, high // 4)) if high > 1 else None
        above, below = on_grid(low) + _step(low), on_grid(high - 1)
        if above > below:
            return None
        middle, guess = (low + high) // 2, self._where_the_budget_ends(low)
        if guess is None:
            guess = min(2 * low, middle)
        elif self._tries > GUIDED_TRIES:
            guess = middle
        elif guess >= high and self.smallest_failure:
            # Something other than live tensors counts too, so back off ever faster.
            misses = self._failures_in_a_row
            guess = max(high - _step(high) * 4 ** (misses - 1), middle) if misses else middle
        return max(above, on_grid(int(max(1, min(guess, MAX_GROWTH * low, below)))))

    def _ran(self) -> list[int]:
        return sorted(size for size in self._peaks if size < (self.smallest_failure or math.inf))

    def _where_the_budget_ends(self, low: int) -> float | None:
        peaks, (*others, _) = self._peaks, self._ran()
        if (high := self.smallest_failure) and peaks[high] > self._budget_bytes:
            others.append(high)
        if not others:
            return None
        slope = (peaks[low] - peaks[others[-1]]) / (low - others[-1])
        return low + (self._budget_bytes - peaks[low]) / slope if slope > 0 else math.inf


def on_grid(size: int) -> int:
    """Rounded down. Round sizes also suit kernels that need a multiple of their tile."""
    return size - size % _step(size)


def _step(size: int) -> int:
    return 1 << max(0, size.bit_length() - SIGNIFICANT_BITS)
