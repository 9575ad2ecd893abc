"""What a launch has left to do on the devices at hand, and what to say before it starts."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.core.point import Point
from bench.run.plan import Planned, label_points
from bench.run.progress import duration
from bench.run.resume import History
from bench.run.runner import Assignment
from bench.run.survey import Question, Survey
from bench.run.task import Task, fit_to_device, on_device

LONG_LAUNCH_S = 300


@dataclass
class Agenda:
    assignments: list[Assignment] = field(default_factory=list)
    earlier: dict[Path, set[str]] = field(default_factory=dict)  # rows that are not repeated
    skipped: int = 0  # points with nothing left
    estimate_s: float | None = 0.0  # on one device; None where it cannot be told
    devices: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def runs(self) -> int:
        return sum(bool(entries) for found in self.assignments for entries in found.runs)

    def announcement(self, where: str, lanes: int, program: str) -> list[str]:
        count = len(self.assignments)
        lines = [f"Resuming: {_points(self.skipped)} already done."] * bool(self.earlier)
        if not count:
            return lines
        lines.append(f"{_points(count)} on {where}.")
        if self.estimate_s is not None:
            lines[-1] += f" Estimate: about {duration(self.estimate_s / lanes)}."
            if self.estimate_s / lanes > LONG_LAUNCH_S:
                workload = shlex.quote(self.assignments[0].planned.point.workload.name)
                lines.append(f"Quicker: {program} workload={workload} model=tiny measure=quick")
        return [*lines, *self.notes]


def whole_agenda(plan: Sequence[Planned]) -> Agenda:
    """Everything, for devices that are not yet known."""
    labels = label_points([planned.point for planned in plan])
    assignments = [
        Assignment(number, label, planned, [planned.entries] * planned.point.measure.replicates)
        for number, (label, planned) in enumerate(zip(labels, plan, strict=True))
    ]
    return Agenda(assignments, estimate_s=None)


def make_agenda(
    plan: Sequence[Planned], survey: Callable[[Question], Survey], history: History
) -> Agenda:
    agenda = Agenda()
    points = [on_device(planned.point, survey(Question.of(planned.point))) for planned in plan]
    for number, (label, planned) in enumerate(zip(label_points(points), plan, strict=True)):
        task = fit_to_device(planned, survey(Question.of(planned.point)))
        files = {entry.name: history.finished(task, entry) for entry in task.entries}
        for name, found in files.items():
            for file in found:
                agenda.earlier.setdefault(file, set()).add(name)
        runs = [
            [entry for entry in task.entries if len(files[entry.name]) <= replicate]
            for replicate in range(task.point.measure.replicates)
        ]
        if not any(runs):
            agenda.skipped += 1
            continue
        agenda.assignments.append(Assignment(number, label, planned, runs))
        agenda.devices[task.survey.device.name] = None
        agenda.notes |= dict.fromkeys(_notes(planned.point, task))
        if task.point.find_max or agenda.estimate_s is None:
            agenda.estimate_s = None
        else:
            agenda.estimate_s += sum(replace(task, entries=entries).estimate_s for entries in runs)
    return agenda


def _notes(asked: Point, task: Task) -> list[str]:
    notes = []
    if asked.dtype == "auto" and task.point.dtype != "bf16":
        notes.append(
            f"dtype=auto is {task.point.dtype} here: this device has no bf16 GEMM, "
            "and dtype=bf16 would be many times slower."
        )
    elif not task.survey.has_fast_gemm and task.estimate_s > LONG_LAUNCH_S:
        notes.append(f"This device has no {task.point.dtype} GEMM; dtype=fp32 is quicker.")
    if task.single_call and task.runnable:
        notes.append(
            "One call exceeds the time budget, so the checked call is the only sample; "
            "measure.samples=N takes more."
        )
    if task.point.find_max and task.survey.device.kind == "cpu" and not task.point.model.tiny:
        notes.append(
            "find_max runs each size that it tries, which on a CPU can take hours; "
            "a GPU's kernels have other limits."
        )
    if (task.point.hardware.memory_limit_bytes or 0) > task.survey.device.memory_bytes:
        notes.append("hardware.memory_limit_gib is above the device's memory, which then decides.")
    return notes


def _points(count: int) -> str:
    return f"{count} point{'s' * (count != 1)}"
