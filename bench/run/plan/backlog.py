"""What a launch has left to do on the devices at hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench.core.point import Point
from bench.run.messages import DeviceInfo
from bench.run.plan.points import Planned, label_points
from bench.run.plan.resume import History
from bench.run.plan.tasks import Task, fit_to_device


@dataclass
class Backlog:
    tasks: list[Task] = field(default_factory=list)
    earlier: dict[Path, set[str]] = field(default_factory=dict)  # stored rows that are not repeated
    skipped: int = 0  # points with nothing left
    explanations: list[str] = field(default_factory=list)  # of what resume repeats and keeps

    @property
    def runs(self) -> int:
        return sum(len(task.runs()) for task in self.tasks)

    @property
    def least_s(self) -> float:
        """The time on one device that runs every call at its full speed."""
        return sum(run.least_s for task in self.tasks for run in task.runs())


def make_backlog(
    plan: Sequence[Planned], device_info: Callable[[Point], DeviceInfo], history: History
) -> Backlog:
    backlog = Backlog()
    tasks = [fit_to_device(planned, device_info(planned.point)) for planned in plan]
    labels = label_points([t.planned.point if t.info.obstacle else t.point for t in tasks])
    for number, (label, task) in enumerate(zip(labels, tasks, strict=True)):
        files = {entry.name: history.finished(task, entry) for entry in task.entries}
        for name, found in files.items():
            for file in found:
                backlog.earlier.setdefault(file, set()).add(name)
        finished = {name: len(found) for name, found in files.items() if found}
        task = replace(task, number=number, label=label, finished=finished)
        if task.runs():
            backlog.tasks.append(task)
        else:
            backlog.skipped += 1
    backlog.explanations = list(history.explanations())
    return backlog
