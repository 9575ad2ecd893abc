"""`find_max`: the largest size at which one implementation runs, checked and timed there."""

from collections.abc import Callable
from typing import Any

from bench.core.errors import InputError
from bench.core.point import SEARCH_CEILINGS
from bench.core.result import Outcome, Status
from bench.run.bracket import Bracket
from bench.run.entries import Entry
from bench.run.task import Task

# (task, entry, whether to check and time it rather than only call it)
Attempt = Callable[[Task, Entry, bool], Outcome]


class Search:
    def __init__(self, task: Task, entry: Entry, attempt: Attempt) -> None:
        assert task.point.find_max
        self._task, self._entry, self._attempt = task, entry, attempt
        self._axis = task.point.find_max
        self._bracket = Bracket(task.memory_bytes, SEARCH_CEILINGS[self._axis])
        self._outcomes: dict[int, tuple[Task, Outcome]] = {}
        self.tries: list[dict[str, Any]] = []

    def run(self) -> tuple[Task, Outcome]:
        """The task at the size found and its row; or else the failure that ended the search."""
        start = getattr(self._task.point, self._axis)
        self._try(start, checked=False)
        # Anything else that fails at the user's own size is not a matter of size.
        if self._bracket.largest or _lacks_memory(self._outcomes[start][1]):
            self._narrow()
        bracket = self._bracket
        task, outcome = self._outcomes[bracket.largest or bracket.smallest_failure or start]
        if outcome.status != Status.OK:
            outcome.reason = f"at {self._axis}={getattr(task.point, self._axis)}: {outcome.reason}"
        elif bracket.smallest_failure in self._outcomes:
            beyond = self._outcomes[bracket.smallest_failure][1]
            outcome.reason = f"{self._axis}={bracket.smallest_failure} is {_in_brief(beyond)}"
        else:
            outcome.reason = f"no larger {self._axis} is allowed"
        return task, outcome

    def _narrow(self) -> None:
        """Quick calls first. If the check then needs more room, the rest of the tries have it."""
        while size := self._bracket.next_size():
            self._try(size, checked=False)
        confirmed = set()
        while size := self._bracket.next_size() or self._bracket.largest:
            if size in confirmed:
                return
            self._try(size, checked=True)
            confirmed.add(size)

    def _try(self, size: int, checked: bool) -> None:
        try:
            task = self._task.resized(self._axis, size)
        except InputError:  # the workload's other settings rule this size out
            self._bracket.record(size, False, 0)
            return
        outcome = self._attempt(task, self._entry, checked)
        self._outcomes[size] = task, outcome
        # `wrong` is an answer: a smaller size that passes would hide it.
        ran = outcome.status in (Status.OK, Status.WRONG)
        self._bracket.record(size, ran, outcome.peak_memory_bytes or 0)
        self.tries.append(
            {
                self._axis: size,
                "checked": checked,
                "status": outcome.status,
                "reason": outcome.reason,
                "peak_memory_bytes": outcome.peak_memory_bytes,
            }
        )


def _lacks_memory(outcome: Outcome) -> bool:
    return outcome.status == Status.OOM or "out-of-memory killer" in (outcome.reason or "")


def _in_brief(outcome: Outcome) -> str:
    if outcome.status == Status.OOM and str(outcome.reason).startswith("ran out"):
        return str(outcome.status)
    return f"{outcome.status}: {outcome.reason}"
