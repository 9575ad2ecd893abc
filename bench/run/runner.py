"""Runs a point on a lane, and saves each row as it is settled."""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench.core.result import Outcome, Result
from bench.run import store
from bench.run.entries import Entry
from bench.run.fit import run_fit
from bench.run.lanes import Lane
from bench.run.messages import Checked, Finished, Job, Stage, Step
from bench.run.plan import Planned
from bench.run.processes import is_isolating
from bench.run.progress import Progress, RunProgress
from bench.run.ranks.group import Ranks
from bench.run.search import Search
from bench.run.supervisor import Observer, Supervisor
from bench.run.survey import Question, survey
from bench.run.task import Task, fit_to_device
from bench.run.trial import run_trial
from bench.run.workers import Workers


@dataclass(frozen=True, slots=True)
class Assignment:
    """What is left to do of a planned point."""

    number: int
    label: str
    planned: Planned
    runs: Sequence[Sequence[Entry]]  # for each replicate, the entries that it lacks


@dataclass(frozen=True)
class Runner:
    folder: Path  # the launch's
    provenance: dict[str, Any]
    progress: Progress

    def run(self, assignment: Assignment, lane: Lane) -> None:
        planned = assignment.planned
        whole = fit_to_device(planned, survey(Question.of(planned.point), lane.gpu))
        targets = list(dict.fromkeys(entry.config["_target_"] for entry in whole.runnable))
        workers = lane.workers(whole.point, targets)
        provenance = {"overrides": planned.overrides, "gpu": lane.gpu, **self.provenance}
        for replicate, entries in enumerate(assignment.runs, 1):
            if not entries:
                continue
            label = assignment.label + f" run={replicate}" * (len(assignment.runs) > 1)
            task = replace(whole, entries=list(entries))
            progress = self.progress.begin(task, label, lane.gpu)
            start = partial(store.start_point_folder, self.folder, assignment.number)
            if task.point.find_max:
                for entry in entries:
                    folder = start(f"{label} {entry.name}", task.point)
                    _search(task, entry, _Run(folder, workers, progress, provenance))
            else:
                _measure(task, _Run(start(label, task.point), workers, progress, provenance))
            # A replicate is a fresh process, and CUPTI's hooks would slow the next point.
            is_hooked = task.point.profile and task.survey.device.kind == "gpu"
            is_spent = is_hooked or replicate < len(assignment.runs)
            if isinstance(workers, Ranks) and is_spent:
                workers.close()


@dataclass(frozen=True)
class _Run:
    folder: Path
    workers: Workers | Ranks
    progress: RunProgress
    provenance: dict[str, Any]

    def blank_result(self, task: Task) -> Result:
        started = datetime.now(UTC).isoformat(timespec="milliseconds")
        return Result(
            id=uuid.uuid4().hex,
            point=task.point.identity(),
            config=asdict(task.point),
            provenance={
                "started": started,
                "device": asdict(task.survey.device),
                **self.provenance,
            },
            work=task.work,
            ceilings=task.survey.ceilings,
            floor_ms=task.floor_ms,
        )

    def settle(self, task: Task, job_of_worker: Callable[..., None], observe: Observer) -> None:
        """Gets `observe` a Finished for each of the task's entries."""
        outcomes = {entry.name: task.blank_outcome(entry) for entry in task.entries}
        for name in [name for name in outcomes if name in task.refusals]:
            outcomes[name].fail(*task.refusals[name])
            observe(Finished(outcomes.pop(name)))
        job = Job(
            task.point, task.runnable, outcomes, task.single_call, self.folder, task.work.repeats
        )
        start = partial(self.workers.start, self.log, job_of_worker)
        if job_of_worker is run_trial and is_isolating(task.point.workload.backend):
            with TemporaryDirectory(prefix="rlsweep-", ignore_cleanup_errors=True) as scratch:
                job = replace(job, stage=Stage.SOLVE, scratch=Path(scratch))
                Supervisor(job, start, observe).run()
        else:
            Supervisor(job, start, observe).run()

    @property
    def log(self) -> Path:
        return self.folder / store.LOG_FILE

    def keep(self, result: Result, outcome: Outcome) -> None:
        """Saved before it is shown, since a closed terminal must not cost the row."""
        result.implementations[outcome.name] = outcome
        if isinstance(self.workers, Ranks):
            result.provenance["topology"] = self.workers.topology
        try:
            store.save_result(self.folder, result)
        finally:
            self.progress.observe(Finished(outcome))


def _measure(task: Task, run: _Run) -> None:
    result = run.blank_result(task)

    def observe(message: Step | Checked | Finished) -> None:
        if isinstance(message, Finished):
            run.keep(result, message.outcome)
        else:
            run.progress.observe(message)

    run.settle(task, run_trial, observe)


def _search(task: Task, entry: Entry, run: _Run) -> None:
    def attempt(sized: Task, entry: Entry, checked: bool) -> Outcome:
        finished = []

        def observe(message: Step | Checked | Finished) -> None:
            if isinstance(message, Finished):
                finished.append(message.outcome)
            elif isinstance(message, Step):
                run.progress.observe(message)

        run.settle(replace(sized, entries=[entry]), run_trial if checked else run_fit, observe)
        run.progress.tried(sized.point, finished[0])
        return finished[0]

    search = Search(task, entry, attempt)
    found, outcome = search.run()
    result = run.blank_result(found)
    result.provenance["tries"] = search.tries
    run.keep(result, outcome)
