"""Warms up the implementations that passed their check, and times them in turns."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from bench.core.backend import Backend, Sample
from bench.core.result import rounded
from bench.core.sampling import take_turns
from bench.core.workload import HasYardsticks, Problem
from bench.run.messages import Job, Send, Stage, Step
from bench.run.worker.caller import Caller
from bench.run.worker.group import ALONE, RankGroup
from bench.run.worker.judge import Judge
from bench.run.worker.rows import Rows
from bench.run.worker.turns import DONE, SAMPLE, await_turn

YARDSTICK = "\0"  # prefixes their names in the rounds, where no implementation's can clash


class Rounds:
    def __init__(
        self,
        send: Send,
        job: Job,
        group: RankGroup,
        backend: Backend,
        rows: Rows,
        caller: Caller,
        judge: Judge,
    ) -> None:
        self._send, self._job, self._group, self._backend = send, job, group, backend
        self._rows, self._caller, self._judge = rows, caller, judge
        self._measure, self._is_replayed = job.point.measure, caller.is_replayed

    def run(self, problem: Problem) -> None:
        self._rows.is_crowded = len(self._rows.open) > 1
        self._warm_up()
        self._time_in_rounds(problem.yardsticks() if isinstance(problem, HasYardsticks) else {})
        self._await_turn(DONE)
        self._judge.stop_varying()
        self._measure_energy()

    def _warm_up(self) -> None:
        for name, outcome in list(self._rows.open.items()):
            with self._rows.blaming(name):
                if self._job.stage == Stage.TIME:
                    self._caller.load(name)
                self._caller.set_up(name)
                if self._is_replayed or self._job.stage == Stage.TIME:
                    self._caller.sample(name, "warming up")  # what is done once must not be timed
                if self._is_replayed:
                    self._caller.record(name)
                call_ms = 0.0
                while len(outcome.warmup_ms) < self._measure.warmup_calls(call_ms):
                    call_ms = self._sample(name, "warming up")[0].ms
                    outcome.warmup_ms.append(call_ms)
                self._after_timed_calls(name)

    def _time_in_rounds(self, yardsticks: Mapping[str, Callable[[], Any]]) -> None:
        samples = {name: outcome.samples_ms for name, outcome in self._rows.open.items()}
        for name, call in yardsticks.items():
            if self._time_yardstick(name, call) is not None:  # its warm-up
                samples[YARDSTICK + name] = []
        monitor = self._backend.monitor(*self._caller.pids)
        measure = replace(self._measure, budget_s=self._measure.budget_s / self._job.repeats)
        for turn in take_turns(samples, measure):
            if not self._rows.open:
                return
            self._await_turn(SAMPLE)
            if turn in self._rows.open:
                with self._rows.blaming(turn):
                    self._take_sample(turn)
                if turn not in self._rows.open:
                    del samples[turn]
            else:
                name = turn.removeprefix(YARDSTICK)
                if (ms := self._time_yardstick(name, yardsticks[name])) is None:
                    del samples[turn]
                else:
                    samples[turn].append(rounded(ms))
            monitor.poll()
        for outcome in self._rows.open.values():
            outcome.record_conditions(monitor)
            if self._job.turns:  # The other side is such a process.
                outcome.flags = [flag for flag in outcome.flags if flag != "other_processes"]
            outcome.yardsticks_ms = {
                name: samples[YARDSTICK + name]
                for name in yardsticks
                if YARDSTICK + name in samples
            }

    def _await_turn(self, request: bytes) -> None:
        if self._job.turns:
            await_turn(self._job.turns, request, self._send, self._group)

    def _sample(self, name: str, activity: str) -> tuple[Sample, bool]:
        """Also returns whether the call compiled. Varying and judging it may compile too."""
        self._judge.vary_inputs()
        compiled_ms = self._backend.compile_ms()
        sample, outputs = self._caller.sample(name, activity)
        has_compiled = bool(self._caller.compiled_since(compiled_ms))
        call_ms = sample.ms * self._job.repeats
        self._rows.settle_damage(self._judge.timed_call(self._rows.open[name], outputs, call_ms))
        return sample, has_compiled

    def _take_sample(self, name: str) -> None:
        sample, has_compiled = self._sample(name, "timing")
        self._rows.open[name].add_sample(sample)
        if has_compiled:
            self._rows.open[name].flag("recompiled")
        self._after_timed_calls(name)

    def _after_timed_calls(self, name: str) -> None:
        self._rows.look_for_leftovers(name)
        if self._rows.is_out(name):
            self._caller.close(name)
            self._rows.finish(name)

    def _time_yardstick(self, name: str, call: Callable[[], Any]) -> float | None:
        """Returns None if it does not fit, which costs a lone worker a column and not its rows."""
        self._send(Step(f"timing the yardstick {name}"))
        try:
            return self._caller.time(partial(self._backend.time, call)).ms
        except Exception as error:
            if self._group is not ALONE or not self._backend.is_out_of_memory(error):
                raise
            return None

    def _measure_energy(self) -> None:
        """Runs after the rounds, since it heats the device, and before the check that covers it."""
        # A GPU's counter would include the flushes.
        if self._measure.energy_s and not self._measure.cold_l2:
            for name, outcome in list(self._rows.open.items()):
                with self._rows.blaming(name):
                    outcome.energy_j = self._caller.energy_j(name, median(outcome.samples_ms))
