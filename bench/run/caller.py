"""Makes and times the implementations' calls, announcing each to the supervisor."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from bench.core.backend import Backend, Sample
from bench.core.workload import Probing, Problem
from bench.run.contender import Contender
from bench.run.messages import Job, Step
from bench.run.store import safe_name
from bench.run.team import Team
from bench.run.workers import Send


class Caller:
    def __init__(
        self, send: Send, job: Job, team: Team, backend: Backend, problem: Problem
    ) -> None:
        self._send, self._job, self._team = send, job, team
        self._backend, self._problem = backend, problem
        self._entries = {entry.name: entry for entry in job.entries}
        self._contenders: dict[str, Contender] = {}

    def set_up(self, name: str) -> float:
        self._send(Step("setting up", name, limited=True))
        arguments = self._problem.setup_arguments()
        started_s = time.perf_counter()
        self._contenders[name] = Contender(self._entries[name])
        self._contenders[name].step("setup", *arguments)
        return 1e3 * (time.perf_counter() - started_s)

    def call(self, name: str, activity: str, probe: bool = False) -> tuple[Sample, Any]:
        self._send(Step(activity, name, limited=True))
        contender = self._contenders[name]
        contender.step("reset")
        if probe and isinstance(self._problem, Probing):
            call = self._problem.prepare_probe(contender.function)
        else:
            call = self._problem.prepare(contender.function)
        return self.time(contender.replay or partial(self._backend.time, call))

    def record(self, name: str) -> None:
        self._send(Step("recording its graph", name, limited=True))
        contender = self._contenders[name]
        contender.step("reset")
        call = self._problem.prepare(contender.function)
        with contender.capturing():
            contender.replay = self._backend.record(call)

    def time(self, timed_call: Callable[[], tuple[Sample, Any]]) -> tuple[Sample, Any]:
        """Every rank gets the slowest one's sample, so that all take the same number."""
        if self._job.point.measure.cold_l2:
            self._backend.flush_cache()
        sample, outputs = timed_call()
        samples = self._team.gather(sample)
        if samples[1:]:
            slowest = max(samples, key=lambda found: found.ms)
            sample = replace(slowest, ranks_ms=tuple(found.ms for found in samples))
        return sample.each_of(self._job.repeats), outputs

    def close(self, name: str) -> None:
        if contender := self._contenders.pop(name, None):
            self._send(Step("closing", name, limited=True))
            contender.replay = None  # its graph may use what closing frees
            contender.step("close")

    def trace(self, name: str) -> None:
        path = self._job.folder / f"trace-{safe_name(name)}.json"
        with nullcontext() if self._team.rank else self._backend.trace(path):
            self.call(name, "tracing")
