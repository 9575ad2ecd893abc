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
from bench.report.text import figure, memory_text
from bench.run.messages import Checked, Finished, Step, Tried
from bench.run.output.forecast import Forecast
from bench.run.plan.backlog import Backlog
from bench.run.plan.tasks import Task

LONG_LAUNCH_S = 60  # at the device's full speed
WIDEST_ABOUT = 1.5  # The time left is given as a range if its ends differ by more than this factor.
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
        begun = sum(bool(task.finished) for task in tasks)
        partly = f", and {begun} partly" * bool(begun)
        say(f"Resuming: {_points(backlog.skipped)} already done{partly}.")
    for line in backlog.explanations:
        say(line)
    if not tasks:
        return
    devices = ", ".join(dict.fromkeys(task.info.device.name for task in tasks))
    where = f"{slots} x " * (slots > 1) + devices if slots else "Slurm"
    points, least_s = _points(len(tasks)), backlog.least_s / slots if slots else 0
    is_long = least_s > LONG_LAUNCH_S
    unknown = " The time cannot be known in advance." * any(task.runnable for task in tasks)
    least = f" At the device's full speed, the calls alone take {duration(least_s)}." * is_long
    say(f"{points} on {where}.{unknown * bool(slots)}{least}")
    if is_long:
        quicker = [f"workload={tasks[0].point.workload.name}", "model=tiny", "measure=quick"]
        say(f"Quicker: {shlex.join([*program_words(argv), *quicker])}")
    known = (task for task in tasks if not task.info.obstacle)
    for note in dict.fromkeys(note for task in known for note in _notes(task)):
        say(note)


def _notes(task: Task) -> Iterator[str]:
    point, device = task.point, task.info.device
    yield from point.workload.describe_inputs(point)
    if task.planned.point.dtype == "auto" and point.dtype != "bf16":
        yield (
            f"dtype=auto is {point.dtype} here: this device has no bf16 GEMM, "
            "and dtype=bf16 would be many times slower."
        )
    elif not task.info.has_fast_gemm and task.least_s > LONG_LAUNCH_S:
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
    """Shows the whole launch, live on a terminal. Without a forecast, it gives no time left."""

    def __init__(self, forecast: Forecast | None, runs: int, slots: int) -> None:
        self._forecast, self._runs, self.slots = forecast, runs, slots
        self._console, self._lock = Console(highlight=False), threading.Lock()
        self._running: dict[RunProgress, float] = {}  # with the time at which each began
        self._done = 0.0  # in runs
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
        run = RunProgress(self, task, f"  [{number}] " if self.slots > 1 else "  ")
        with self._lock:
            self._running[run] = time.monotonic()
        return run

    def advance(self, runs: float) -> None:
        with self._lock:
            self._done += runs

    def end(self, run: "RunProgress", task: Task, in_calls_s: float) -> None:
        with self._lock:
            seconds = time.monotonic() - self._running.pop(run)
            if self._forecast:
                self._forecast.finish(task, seconds, in_calls_s)

    def say(self, line: str, with_time: bool = False) -> None:
        if with_time and (left := self._time_left()):
            line += f" ({left})"
        with self._lock:
            if self.is_live:
                self._console.print(Text(printable(line)), soft_wrap=True)
            else:
                say(line)

    def _time_left(self) -> str:
        if not (self._forecast and (left_s := self._forecast.left_s())):
            return ""
        spent_s = sum(time.monotonic() - began for began in list(self._running.values()))
        slots = max(1, min(self.slots, self._forecast.runs_left))
        least_s, most_s = ((seconds - spent_s) / slots for seconds in left_s)
        if most_s <= 0:  # The forecast was wrong, and there is no better one.
            return ""
        if least_s < 1:
            return f"up to {duration(most_s)} left"
        if most_s <= WIDEST_ABOUT * least_s:
            return f"about {duration((least_s + most_s) / 2)} left"
        return f"{' to '.join(dict.fromkeys([duration(least_s), duration(most_s)]))} left"

    def _render(self) -> RenderableType:
        count = ", ".join(filter(None, (f"{self._number}/{self._runs}", self._time_left())))
        line = Table.grid(padding=(0, 2))
        line.add_row(
            ProgressBar(self._runs, self._done, width=20),
            Text(count, no_wrap=True),
            Text(printable(self.activity), style="dim", no_wrap=True, overflow="ellipsis"),
        )
        return line


class RunProgress:
    """Shows one replicate of one point."""

    def __init__(self, whole: Progress, task: Task, margin: str) -> None:
        self._whole, self._task, self._margin = whole, task, margin
        self._checked: set[str] = set()
        self._in_calls_s: dict[str, float] = {}  # of the finished rows

    def observe(self, message: Step | Checked | Finished | Tried) -> None:
        if isinstance(message, Tried):
            self._tried(message.point, message.outcome)
            return
        if isinstance(message, Step):
            self._whole.activity = ": ".join(filter(None, (message.name, message.activity)))
            return
        outcome = message.outcome
        is_news = outcome.name not in self._checked
        self._checked.add(outcome.name)
        is_last = isinstance(message, Finished) and outcome.name not in self._in_calls_s
        self._whole.advance((is_news + is_last) / (2 * len(self._task.entries)))
        if is_last:
            calls_ms = sum(outcome.warmup_ms + outcome.samples_ms) * self._task.work.repeats
            self._in_calls_s[outcome.name] = calls_ms / 1e3
            if len(self._in_calls_s) == len(self._task.entries):
                self._whole.end(self, self._task, sum(self._in_calls_s.values()))
        if isinstance(message, Finished):
            with_time = is_news and bool(outcome.samples_ms)
            self._whole.say(self._margin + describe_row(outcome, self._task.point), with_time)
        elif is_news and outcome.status == Status.OK and not self._whole.is_live:
            self._whole.say(f"{self._margin}{outcome.name}: passed the first check", True)

    def _tried(self, point: Point, outcome: Outcome) -> None:
        size = f"{point.find_max}={point.size(str(point.find_max))}"
        verdict = str(outcome.status)
        if outcome.status == Status.OK:
            verdict = f"runs in {memory_text((outcome.peak_memory_bytes or 0) / 2**30)}"
        self._whole.say(f"{self._margin}{outcome.name}: {size}: {verdict}")
