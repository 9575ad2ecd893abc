"""How long a launch has left, judged only by the runs that it has finished.

Nothing else can tell: compiling takes from nothing to minutes, and an implementation can be
30 times as slow as its floor.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from bench.run.plan.tasks import Task

Span = tuple[float, float]  # the least and the most seconds


@dataclass
class _Kind:
    """Runs of one workload with the same implementations."""

    runs_left: int = 0
    size_left: float = 0.0
    latest_s: Span | None = None  # what the latest finished run would take again
    latest_size: float = 0.0


class Forecast:
    def __init__(self, tasks: Iterable[Task]) -> None:
        self._kinds: dict[tuple[str, ...], _Kind] = {}
        self._sizes: dict[int, float] = {}  # by point; each GPU would give slightly other ones
        for task in tasks:
            # The floor says nothing of a search, or of work that only a worker knows.
            self._sizes[task.number] = 0 if task.point.find_max else task.least_call_s
            for run in task.runs():
                if run.runnable:
                    kind = self._kinds.setdefault(_kind_of(run), _Kind())
                    kind.runs_left += 1
                    kind.size_left += self._sizes[task.number]

    def finish(self, run: Task, seconds: float, in_calls_s: float) -> None:
        """`in_calls_s` is the part of `seconds` that went to warm-up and timed calls."""
        if not run.runnable:
            return
        kind, size = self._kinds[_kind_of(run)], self._sizes[run.number]
        kind.runs_left, kind.size_left = kind.runs_left - 1, max(0, kind.size_left - size)
        # The first run pays for imports and compiling, of which later ones may repeat any part.
        least_s = seconds if kind.latest_s else min(in_calls_s, seconds)
        kind.latest_s, kind.latest_size = (least_s, seconds), size

    @property
    def runs_left(self) -> int:
        return sum(kind.runs_left for kind in self._kinds.values())

    def left_s(self) -> Span | None:
        """Returns the time of all unfinished runs on one device, or None if it cannot be told.

        A run's time is partly fixed and partly in proportion to its size, so the truth lies
        between counting the runs and adding up their sizes.
        """
        least_s = most_s = 0.0
        for kind in self._kinds.values():
            if not kind.runs_left:
                continue
            if not (kind.latest_s and kind.latest_size):
                return None
            fewer, more = sorted([kind.runs_left, kind.size_left / kind.latest_size])
            least_s, most_s = least_s + fewer * kind.latest_s[0], most_s + more * kind.latest_s[1]
        return least_s, most_s


def _kind_of(run: Task) -> tuple[str, ...]:
    return (run.point.workload.name, *(entry.name for entry in run.runnable))
