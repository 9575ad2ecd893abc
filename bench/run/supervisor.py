"""Gets a row for every implementation of a point, whatever its workers do."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace

from bench.core.result import Outcome, Status
from bench.run.messages import Apart, Checked, Finished, Job, Leaving, Solved, Stage, Step
from bench.run.workers import Receiver, WorkerDied

# `timeout_s` is for an implementation's calls. Imports and the reference get at least this.
HARNESS_LIMIT_S = 3600

Observer = Callable[[Step | Checked | Finished], None]


class Supervisor:
    def __init__(
        self, job: Job, start: Callable[[Job], AbstractContextManager[Receiver]], observe: Observer
    ) -> None:
        self._job, self._start, self._observe = job, start, observe
        self._known = deepcopy(job.outcomes)  # the latest news of each
        self._groups: list[list[str]] = []  # each gets a worker
        self._passed: list[str] = []  # on to the next stage
        self._apart: set[str] = set()

    def run(self) -> None:
        names = self._run_stage(self._job.stage, [[entry.name for entry in self._job.entries]])
        names = self._run_stage(Stage.CHECK, [[name] for name in names])
        self._run_stage(Stage.TIME, [names])

    def _run_stage(self, stage: Stage, groups: list[list[str]]) -> list[str]:
        """Returns those that it leaves for the next."""
        self._job = replace(self._job, stage=stage, outcomes=deepcopy(self._known))
        self._groups, self._passed = groups, []
        while self._groups:
            if names := self._groups.pop(0):
                self._run_worker(names)
        return self._passed

    def _run_worker(self, names: list[str]) -> None:
        """Removes from `names` those that it settles, and queues the rest."""
        job = replace(
            self._job,
            entries=[entry for entry in self._job.entries if entry.name in names],
            outcomes={name: self._job.outcomes[name] for name in names},
        )
        step = Step("starting")
        try:
            with self._start(job) as worker:
                while not isinstance(message := worker.receive(self._limit_s(step)), Leaving):
                    if isinstance(message, Step):
                        step = message
                    self._handle(message, names)
                if job.stage in (Stage.SOLVE, Stage.CHECK):
                    self._passed += names
                    return
        except TimeoutError as culprit:
            cause = f"{culprit}: ran past {self._limit_s(step):g} s".removeprefix(": ")
            advice = "; raise timeout_s if it is only slow"
            self._blame(step, names, Status.TIMEOUT, f"{cause} ({step.activity}){advice}")
        except WorkerDied as death:
            self._blame(step, names, Status.CRASHED, f"{death} ({step.activity})")
        self._groups.insert(0, names)

    def _handle(
        self, message: Step | Solved | Checked | Finished | Apart, names: list[str]
    ) -> None:
        if isinstance(message, Solved):
            self._job = replace(self._job, solution=message.solution)
        elif isinstance(message, Apart):
            names.remove(message.name)
            self._apart.add(message.name)
            self._groups.append([message.name])
        elif isinstance(message, Finished):
            self._finish(message.outcome, names)
        else:
            if isinstance(message, Checked):
                self._remember(message.outcome)
            self._observe(message)

    def _blame(self, step: Step, names: list[str], status: Status, reason: str) -> None:
        # A name that is already settled died while clearing up, and the others just start over.
        for name in [name for name in names if step.name in (None, name)]:
            outcome = self._known[name]
            outcome.fail(status, reason)
            outcome.drop_timings()
            self._finish(outcome, names)

    def _remember(self, outcome: Outcome) -> Outcome:
        """An earlier worker's `wrong` stands, even if a later one's check passes."""
        known = self._known[outcome.name]
        if known.status != Status.WRONG or outcome.status == Status.WRONG:
            self._known[outcome.name] = outcome
        return self._known[outcome.name]

    def _finish(self, outcome: Outcome, names: list[str]) -> None:
        names.remove(outcome.name)
        outcome = self._remember(outcome)
        if outcome.name in self._apart and outcome.samples_ms:
            outcome.flag("not_interleaved")
        self._observe(Finished(outcome))

    def _limit_s(self, step: Step) -> float:
        timeout_s = self._job.point.timeout_s
        return timeout_s if step.limited else max(timeout_s, HARNESS_LIMIT_S)
