"""Shows what a launch will do, what it is doing, and how long it has left."""

import shlex
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bench.core.command import program_words
from bench.core.errors import printable
from bench.core.point import Point
from bench.core.result import Outcome, Status
from bench.core.workload import TIME_UNITS
from bench.report.text import figure
from bench.run.messages import Checked, Finished, Step, Tried
from bench.run.plan.backlog import Backlog
from bench.run.plan.tasks import Task

LONG_LAUNCH_S = 300
# The pace counts as this many seconds on schedule at the start, so one slow step cannot swing it.
PRIOR_S = 30
REFRESHES_PER_S = 2  # drawing takes CPU time from what is being measured


def say(line: str) -> None:
    print(printable(line), flush=True)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def describe_row(outcome: Outcome, point: Point) -> str:
    if outcome.status == Status.OK:
        unit, per_ms = TIME_UNITS[point.workload.time_unit]
        return f"{outcome.name}: ok, {figure(per_ms * median(outcome.samples_ms))} {unit}"
    return f"{outcome.name}: {outcome.status}: {outcome.reason}"


def announce(backlog: Backlog, slots: int | None, argv: Sequence[str]) -> None:
    """Says what is about to run. Without `slots`, Slurm's queue decides where and when."""
    tasks = backlog.tasks
    if backlog.earlier:
        say(f"Resuming: {_points(backlog.skipped)} already done.")
    for line in backlog.explanations:
        say(line)
    if not tasks:
        return
    devices = ", ".join(dict.fromkeys(task.info.device.name for task in tasks))
    where = f"{slots} x " * (slots > 1) + devices if slots else "Slurm"
    estimate_s = total_s / slots if slots and (total_s := backlog.estimate_s) is not None else None
    estimate = "" if estimate_s is None else f" Estimate: about {duration(estimate_s)}."
    say(f"{_points(len(tasks))} on {where}.{estimate}")
    if (estimate_s or 0) > LONG_LAUNCH_S:
        quicker = [f"workload={tasks[0].point.workload.name}", "model=tiny", "measure=quick"]
        say(f"Quicker: {shlex.join([*program_words(argv), *quicker])}")
    known = (task for task in tasks if not task.info.obstacle)
    for note in dict.fromkeys(note for task in known for note in _notes(task)):
        say(note)


def _notes(task: Task) -> Iterator[str]:
    point, device = task.point, task.info.device
    if task.planned.point.dtype == "auto" and point.dtype != "bf16":
        yield (
            f"dtype=auto is {point.dtype} here: this device has no bf16 GEMM, "
            "and dtype=bf16 would be many times slower."
        )
    elif not task.info.has_fast_gemm and task.estimate_s > LONG_LAUNCH_S:
        yield f"This device has no {point.dtype} GEMM; dtype=fp32 is quicker."
    if task.single_call and task.runnable:
        yield (
            "One call exceeds the time budget, so the checked call is the only sample; "
            "measure.samples=N takes more."
        )
    if point.find_max and device.kind == "cpu" and not point.model.tiny:
        yield (
            "find_max runs each size that it tries, which on a CPU can take hours; "
            "a GPU's kernels have other limits."
        )
    if (point.hardware.memory_limit_bytes or 0) > device.memory_bytes:
        yield "hardware.memory_limit_gib is above the device's memory, which then decides."


def _points(count: int) -> str:
    return f"{count} point{'s' * (count != 1)}"


class Progress:
    """Shows the whole launch, live on a terminal. `total_s` is its estimate on one slot."""

    def __init__(self, total_s: float | None, runs: int, slots: int) -> None:
        self._total_s, self._runs, self.slots = total_s, runs, slots
        self._console, self._lock = Console(highlight=False), threading.Lock()
        self._started_s = self._advanced_s = time.monotonic()
        self._done_s = 0.0  # in the estimate's seconds
        self._number = 0
        self.is_live = False
        self.activity = ""

    @contextmanager
    def showing(self) -> Iterator[None]:
        # FORCE_COLOR, which Jupyter sets, makes rich take a pipe for a terminal.
        self.is_live = self._console.is_terminal and self._console.file.isatty()
        if not self.is_live:
            yield
            return
        with Live(
            console=self._console,
            get_renderable=self._render,
            refresh_per_second=REFRESHES_PER_S,
            transient=True,
        ):
            yield

    def begin(self, task: Task) -> "RunProgress":
        with self._lock:
            self._number += 1
            number = self._number
        where = f" on GPU {gpu}" if (gpu := task.placement.get("gpu")) else ""
        self.say(f"[{number}/{self._runs}] {task.label}{where}", with_time=True)
        return RunProgress(self, task, f"  [{number}] " if self.slots > 1 else "  ")

    def advance(self, seconds: float) -> None:
        with self._lock:
            self._done_s, self._advanced_s = self._done_s + seconds, time.monotonic()

    def say(self, line: str, with_time: bool = False) -> None:
        if with_time and (left := self._time_left()):
            line += f" ({left})"
        with self._lock:
            if self.is_live:
                self._console.print(Text(printable(line)), soft_wrap=True)
            else:
                say(line)

    def _time_left(self) -> str:
        if self._total_s is None:
            return ""
        done_s, total_s = self._done_s / self.slots, self._total_s / self.slots
        pace = (self._advanced_s - self._started_s + PRIOR_S) / (done_s + PRIOR_S)
        left_s = pace * (total_s - done_s) - (time.monotonic() - self._advanced_s)
        return f"about {duration(left_s)} left"

    def _render(self) -> RenderableType:
        count = ", ".join(filter(None, (f"{self._number}/{self._runs}", self._time_left())))
        line = Table.grid(padding=(0, 2))
        line.add_row(
            ProgressBar(self._total_s, self._done_s, width=20),
            Text(count, no_wrap=True),
            Text(printable(self.activity), style="dim", no_wrap=True, overflow="ellipsis"),
        )
        return line


class RunProgress:
    """Shows one replicate of one point."""

    def __init__(self, whole: Progress, task: Task, margin: str) -> None:
        self._whole, self._task, self._margin = whole, task, margin
        self._checked: set[str] = set()
        self._timed: set[str] = set()
        self._done_s = 0.0

    def observe(self, message: Step | Checked | Finished | Tried) -> None:
        if isinstance(message, Tried):
            self._tried(message.point, message.outcome)
            return
        if isinstance(message, Step):
            self._whole.activity = ": ".join(filter(None, (message.name, message.activity)))
            return
        outcome = message.outcome
        is_news = outcome.name not in self._checked
        if outcome.name not in self._task.refusals:
            self._checked.add(outcome.name)
            if isinstance(message, Finished):
                self._timed.add(outcome.name)
            done_s = self._task.estimate.seconds(len(self._checked), len(self._timed))
            self._whole.advance(done_s - self._done_s)
            self._done_s = done_s
        if isinstance(message, Finished):
            with_time = is_news and bool(outcome.samples_ms)
            self._whole.say(self._margin + describe_row(outcome, self._task.point), with_time)
        elif is_news and outcome.status == Status.OK and not self._whole.is_live:
            self._whole.say(f"{self._margin}{outcome.name}: passed the first check", True)

    def _tried(self, point: Point, outcome: Outcome) -> None:
        size = f"{point.find_max}={point.size(str(point.find_max))}"
        verdict = str(outcome.status)
        if outcome.status == Status.OK:
            verdict = f"runs in {(outcome.peak_memory_bytes or 0) / 2**30:.2f} GiB"
        self._whole.say(f"{self._margin}{outcome.name}: {size}: {verdict}")
