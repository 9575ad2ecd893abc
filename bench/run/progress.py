"""What a launch is doing and how long it has left: live on a terminal, else in plain lines."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bench.core.result import Outcome, Status
from bench.report.text import figure, printable
from bench.run.messages import Checked, Finished, Step
from bench.run.task import Task

# The pace counts as this many seconds on schedule at the start, so one slow step cannot swing it.
PRIOR_S = 30
REFRESHES_PER_S = 2  # drawing takes CPU time from what is being measured


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Progress:
    def __init__(self, console: Console, total_s: float, runs: int) -> None:
        self._console, self._total_s, self._runs = console, total_s, runs
        self._started_s = self._advanced_s = time.monotonic()
        self._earlier_s = self._done_s = 0.0  # in the estimate's seconds
        self._number = 0
        self._activity = ""

    @contextmanager
    def showing(self) -> Iterator[None]:
        if not self._console.is_terminal:
            yield
            return
        with Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=REFRESHES_PER_S,
            transient=True,
        ):
            yield

    def say(self, line: str) -> None:
        self._console.print(Text(printable(line)), soft_wrap=True)

    def begin(self, task: Task, label: str) -> None:
        self._task, self._earlier_s = task, self._done_s
        self._checked: set[str] = set()
        self._timed: set[str] = set()
        self._number += 1
        self.say(f"[{self._number}/{self._runs}] {label} ({self._time_left()})")

    def observe(self, message: Step | Checked | Finished) -> None:
        if isinstance(message, Step):
            self._activity = ": ".join(filter(None, (message.name, message.activity)))
            return
        outcome = message.outcome
        is_news = outcome.name not in self._checked
        if outcome.name not in self._task.refusals:
            self._checked.add(outcome.name)
            if isinstance(message, Finished):
                self._timed.add(outcome.name)
            done_s = self._task.estimate.seconds(len(self._checked), len(self._timed))
            self._done_s, self._advanced_s = self._earlier_s + done_s, time.monotonic()
        if isinstance(message, Finished):
            left = f" ({self._time_left()})" if is_news and outcome.samples_ms else ""
            self.say(f"  {outcome.name}: {_summary(outcome)}{left}")
        elif is_news and outcome.status == Status.OK and not self._console.is_terminal:
            self.say(f"  {outcome.name}: passed the first check ({self._time_left()})")

    def _time_left(self) -> str:
        pace = (self._advanced_s - self._started_s + PRIOR_S) / (self._done_s + PRIOR_S)
        left_s = pace * (self._total_s - self._done_s) - (time.monotonic() - self._advanced_s)
        return f"about {duration(left_s)} left"

    def _render(self) -> RenderableType:
        line = Table.grid(padding=(0, 2))
        line.add_row(
            ProgressBar(self._total_s, self._done_s, width=20),
            Text(f"{self._number}/{self._runs}, {self._time_left()}", no_wrap=True),
            Text(printable(self._activity), style="dim", no_wrap=True, overflow="ellipsis"),
        )
        return line


def _summary(outcome: Outcome) -> str:
    if outcome.status == Status.OK:
        return f"ok, {figure(median(outcome.samples_ms))} ms"
    return f"{outcome.status}: {outcome.reason}"
