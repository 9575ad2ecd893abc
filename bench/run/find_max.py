"""Searches for the largest size at which one implementation runs, and checks and times it there."""

import math
from collections.abc import Callable, Generator, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from bench.core.point import MAX_SIZE
from bench.core.result import Status
from bench.run.messages import Cause, Finished, Sized, Stage, Step, Tried
from bench.run.plan.tasks import Task
from bench.run.pool.interface import Workers
from bench.run.pool.supervisor import supervise

SIGNIFICANT_BITS = 6  # every size up to 64, then steps of 1.6 to 3.1%
MAX_GROWTH = 16
GUIDED_TRIES = 12  # after these, memory has proved a poor guide


def find_max(
    task: Task, workers: Workers, folder: Path
) -> Generator[Step | Tried | Sized | Finished, None, None]:
    """Ends with the row at the size found, or with the failure that stopped the search."""
    search = _Search(task, workers, folder)
    axis, bracket, rows = search.axis, search.bracket, search.rows
    start = task.point.size(axis)
    yield from search.attempt(start, Stage.FIT)
    first = rows[start][1]
    # Any other failure at the user's own size is not a matter of size.
    if bracket.largest or first.outcome.status == Status.OOM or first.cause == Cause.SIGKILL:
        yield from search.narrow()
    found, row = rows[bracket.largest or bracket.smallest_failure or start]
    outcome = row.outcome
    remarks = f"; {outcome.reason}" * bool(outcome.reason)
    if outcome.status != Status.OK:
        outcome.reason = f"at {axis}={found.point.size(axis)}: {outcome.reason}"
    elif bracket.smallest_failure:
        beyond = _in_brief(rows[bracket.smallest_failure][1])
        outcome.reason = f"{axis}={bracket.smallest_failure} is {beyond}{remarks}"
    else:
        outcome.reason = f"no larger {axis} is allowed{remarks}"
    yield Sized(found.point, found.work, search.tries)
    yield row


def _in_brief(row: Finished) -> str:
    is_plain = row.outcome.status == Status.OOM and row.cause == Cause.IMPLEMENTATION
    return str(row.outcome.status) + f": {row.outcome.reason}" * (not is_plain)


class _Search:
    def __init__(self, task: Task, workers: Workers, folder: Path) -> None:
        self._task, self._workers, self._folder = task, workers, folder
        self.axis = str(task.point.find_max)
        self.bracket = Bracket(task.memory_bytes, MAX_SIZE, cache(partial(task.allows, self.axis)))
        self.rows: dict[int, tuple[Task, Finished]] = {}
        self.tries: list[dict[str, Any]] = []

    def narrow(self) -> Iterator[Step | Tried]:
        """Tries unchecked calls first. If the check then needs more room, all later tries check."""
        while size := self.bracket.next_size():
            yield from self.attempt(size, Stage.FIT)
        checked = set()
        while (size := self.bracket.next_size() or self.bracket.largest) and size not in checked:
            yield from self.attempt(size, Stage.WHOLE)
            checked.add(size)

    def attempt(self, size: int, stage: Stage) -> Iterator[Step | Tried]:
        task = self._task.resized(self.axis, size)
        for message in supervise(task, self._workers, self._folder, stage):
            if isinstance(message, Finished):
                self.rows[size] = task, message
            elif isinstance(message, Step):
                yield message
        outcome = self.rows[size][1].outcome
        # `wrong` is an answer: a smaller size that passes would hide it.
        ran = outcome.status in (Status.OK, Status.WRONG)
        self.bracket.record(size, ran, outcome.peak_memory_bytes or 0)
        self.tries.append(
            {
                self.axis: size,
                "checked": stage != Stage.FIT,
                "status": outcome.status,
                "reason": outcome.reason,
                "peak_memory_bytes": outcome.peak_memory_bytes,
            }
        )
        yield Tried(task.point, outcome)


class Bracket:
    """Chooses the next size to try, so that the search takes few tries.

    Memory is nearly linear in size, so a line through two peaks points close to the limit.
    """

    def __init__(
        self, budget_bytes: int, ceiling: int, allows: Callable[[int], bool] = lambda size: True
    ) -> None:
        self._budget_bytes, self._ceiling, self._allows = budget_bytes, ceiling, allows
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
        """Returns None once no allowed size is left between the largest and the smallest failure.

        The allowed sizes can have gaps, as where one setting must divide another.
        """
        low, high = self.largest, self.smallest_failure or self._ceiling + 1
        guess = min(self._guess(low, high), MAX_GROWTH * low) if low else high // 4
        between = list(_grid_between(low or 0, high))
        smaller = [size for size in between if size <= guess]
        return next(filter(self._allows, smaller[::-1] + between[len(smaller) :]), None)

    def _guess(self, low: int, high: int) -> float:
        middle, guess = (low + high) // 2, self._where_the_budget_ends(low)
        if guess is None:
            guess = min(2 * low, middle)
        elif self._tries > GUIDED_TRIES:
            guess = middle
        elif guess >= high and self.smallest_failure:
            # Something other than live tensors counts too, so back off ever faster.
            misses = self._failures_in_a_row
            guess = max(high - _step(high) * 4 ** (misses - 1), middle) if misses else middle
        return guess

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
    """Rounds a size down. Round sizes also suit kernels that need a multiple of their tile."""
    return size - size % _step(size)


def _grid_between(low: int, high: int) -> Iterator[int]:
    size = on_grid(low)
    while (size := size + _step(size)) < high:
        yield size


def _step(size: int) -> int:
    return 1 << max(0, size.bit_length() - SIGNIFICANT_BITS)
