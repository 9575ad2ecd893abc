"""Gets a row for every implementation of a point, whatever its workers do."""

import signal
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.core.backend import load_backend
from bench.core.result import BELOW_FLOOR, Outcome, Status
from bench.run.identity import Sources, code_of, with_imports
from bench.run.messages import (
    Apart,
    Cause,
    Checked,
    Finished,
    Job,
    Leaving,
    Sized,
    Solved,
    Stage,
    Step,
)
from bench.run.output.store import LOG_FILE
from bench.run.plan.tasks import Task
from bench.run.pool.interface import WorkerDied, Workers
from bench.run.worker.job import run_job

# `timeout_s` is for an implementation's calls. Imports and the reference get at least this.
HARNESS_LIMIT_S = 3600

Message = Step | Sized | Checked | Finished


def supervise(
    task: Task, workers: Workers, folder: Path, stage: Stage = Stage.WHOLE
) -> Generator[Message, None, None]:
    """Yields the workers' messages, among them one Finished for each of the task's entries."""
    outcomes = {entry.name: task.blank_outcome(entry) for entry in task.entries}
    for name in [name for name in outcomes if name in task.refusals]:
        outcomes[name].fail(*task.refusals[name])
        yield Finished(outcomes.pop(name), Cause.WORKLOAD)
    point, fixed = task.point, {name: outcome.sources for name, outcome in outcomes.items()}
    outcomes = {name: replace(outcome, sources={}) for name, outcome in outcomes.items()}
    job = Job(
        point,
        task.runnable,
        outcomes,
        task.single_call,
        folder,
        task.work.repeats,
        stage,
        turns=task.turns,
    )
    with ExitStack() as stack:
        if stage == Stage.WHOLE and load_backend(point.workload.backend).ISOLATES:
            scratch = TemporaryDirectory(prefix="rlsweep-", ignore_cleanup_errors=True)
            job = replace(job, stage=Stage.SOLVE, scratch=Path(stack.enter_context(scratch)))
        for message in stack.enter_context(closing(_Supervisor(job, workers).run())):
            if isinstance(message, Sized):
                task = replace(task, work=message.work)
            elif isinstance(message, Finished):
                _complete(message.outcome, fixed[message.outcome.name], task)
            yield message


def _complete(outcome: Outcome, fixed: Sources, task: Task) -> None:
    """Adds to a finished row what only the launcher knows."""
    outcome.sources = with_imports(fixed, outcome.sources)
    outcome.code = code_of(outcome.sources)
    least_ms = task.work.least_credible_ms(task.info.ceilings)
    if outcome.samples_ms and (ms := median(outcome.samples_ms)) < least_ms:
        times = task.floor_ms / ms
        outcome.remark(BELOW_FLOOR, f"{times:.0f} times as fast as the floor, so it is not ranked")


class _Supervisor:
    def __init__(self, job: Job, workers: Workers) -> None:
        self._job, self._workers = job, workers
        self._known = deepcopy(job.outcomes)  # the latest state of each row
        self._groups: list[list[str]] = []  # each gets a worker
        self._passed: list[str] = []  # these go on to the next stage
        self._apart: set[str] = set()

    def run(self) -> Generator[Message, None, None]:
        yield from self._run_stage(self._job.stage, [list(self._known)])
        yield from self._run_stage(Stage.CHECK, [[name] for name in self._passed])
        yield from self._run_stage(Stage.TIME, [self._passed])

    def _run_stage(self, stage: Stage, groups: list[list[str]]) -> Iterator[Message]:
        self._job = replace(self._job, stage=stage, outcomes=deepcopy(self._known))
        self._groups, self._passed = groups, []
        while self._groups:
            if names := self._groups.pop(0):
                yield from self._run_worker(names)

    def _run_worker(self, names: list[str]) -> Iterator[Message]:
        """Removes from `names` the rows that the worker settles, and queues the rest."""
        job = replace(
            self._job,
            entries=[entry for entry in self._job.entries if entry.name in names],
            outcomes={name: self._job.outcomes[name] for name in names},
        )
        step = Step("starting")
        try:
            with self._workers.start(job.folder / LOG_FILE, run_job, job) as worker:
                while not isinstance(message := worker.receive(self._limit_s(step)), Leaving):
                    if isinstance(message, Step):
                        step = message
                    yield from self._handle(message, names)
                if job.stage in (Stage.SOLVE, Stage.CHECK):
                    self._passed += names
                    return
        except TimeoutError as culprit:
            reason = f"{culprit}: ran past {self._limit_s(step):g} s".removeprefix(": ")
            reason += f" ({step.activity}); raise timeout_s if it is only slow"
            yield from self._blame(step, names, Status.TIMEOUT, reason, Cause.IMPLEMENTATION)
        except WorkerDied as death:
            cause = Cause.SIGKILL if death.exit_code == -signal.SIGKILL else Cause.IMPLEMENTATION
            yield from self._blame(step, names, Status.CRASHED, f"{death} ({step.activity})", cause)
        self._groups.insert(0, names)

    def _handle(self, message: Message | Solved | Apart, names: list[str]) -> Iterator[Message]:
        match message:
            case Solved(solution, sources):
                self._job = replace(self._job, solution=solution)
                for outcome in self._known.values():
                    outcome.sources |= sources
            case Apart(name):
                names.remove(name)
                self._apart.add(name)
                self._groups.append([name])
            case Finished(outcome, cause):
                yield self._finish(outcome, names, cause)
            case Checked(outcome):
                self._remember(outcome)
                yield message
            case Step() | Sized():
                yield message

    def _blame(
        self, step: Step, names: list[str], status: Status, reason: str, cause: Cause
    ) -> Iterator[Finished]:
        # If the step's row is already settled, it died while clearing up, and the rest start over.
        for name in [name for name in names if step.name in (None, name)]:
            outcome = self._known[name]
            outcome.fail(status, reason)
            outcome.drop_timings()
            yield self._finish(outcome, names, cause)

    def _remember(self, outcome: Outcome) -> Outcome:
        """An earlier worker's `wrong` stands, even if a later one's check passes."""
        known = self._known[outcome.name]
        if known.status != Status.WRONG or outcome.status == Status.WRONG:
            self._known[outcome.name] = outcome
        return self._known[outcome.name]

    def _finish(self, outcome: Outcome, names: list[str], cause: Cause) -> Finished:
        names.remove(outcome.name)
        outcome = self._remember(outcome)
        if outcome.name in self._apart and outcome.samples_ms:
            outcome.flag("not_interleaved")
        return Finished(outcome, cause)

    def _limit_s(self, step: Step) -> float:
        timeout_s = self._job.point.timeout_s
        return timeout_s if step.limited else max(timeout_s, HARNESS_LIMIT_S)
