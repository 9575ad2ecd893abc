"""Checks each implementation alone, times them together, and checks them again."""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from bench.core.backend import Backend, Sample
from bench.core.result import Status, rounded
from bench.core.sampling import take_turns
from bench.core.workload import HasMetrics, HasProbe, HasTexts, HasYardsticks, Problem
from bench.run.messages import Apart, Cause, Checked, Finished, Job, Send, Solved, Stage, Step
from bench.run.worker.caller import Caller
from bench.run.worker.global_state import Threads
from bench.run.worker.group import ALONE, RankGroup
from bench.run.worker.implementation import (
    classify,
    classify_for_all,
    limiting_memory,
    require_within_limit,
)
from bench.run.worker.imports import imported_files, noting_imports
from bench.run.worker.judge import Judge

# Of the device's memory: with more than this left behind by others, an `oom` is not believed.
LEFTOVER_SHARE = 0.002
YARDSTICK = "\0"  # prefixes their names in the rounds, where no implementation's can clash
AFTER_TIMING = "after timing, on changed inputs: "


class _ProcessLost(BaseException):
    """Ends the trial, since only a new process can go on fairly or use the device at all."""


class Trial:
    def __init__(self, send: Send, job: Job, group: RankGroup, backend: Backend) -> None:
        self._send, self._job, self._group, self._measure = send, job, group, job.point.measure
        self._is_replayed = job.point.workload.replayed
        self._entries = {entry.name: entry for entry in job.entries}
        self._open = dict(job.outcomes)  # neither finished nor sent apart
        self._is_disturbed = False  # by a thread or a switch that an implementation has left
        self._crowded = False  # whether memory is held that is not the running implementation's
        self._backend = backend

    def run(self) -> bool:
        """Returns whether this process is fit for another job."""
        try:
            if self._job.stage == Stage.SOLVE:
                self._solve()
            else:
                self._measure_all()
        except _ProcessLost:
            return False
        except Exception as error:
            traceback.print_exc()
            failure = self._group.report(*classify_for_all(error, self._backend))
            for name in list(self._open):
                self._note_sources(name)
                self._fail(name, *failure, Cause.WORKLOAD)
        return not (self._group.is_dissolved or self._is_disturbed)

    def _solve(self) -> None:
        self._send(Step("making the reference"))
        workload = self._job.point.workload
        with noting_imports():
            solution = workload.solve(self._job.point, self._backend.device)
        pickled = None if solution is None else pickle.dumps(solution)
        self._send(Solved(pickled, imported_files([workload._target_])))

    def _measure_all(self) -> None:
        job = self._job
        self._send(Step("making the inputs" + " and the reference" * (not job.solution)))
        with noting_imports():
            builder = pickle.loads(job.solution) if job.solution else job.point.workload
            self._problem: Problem = builder.build(job.point, self._backend.device)
            self._caller = Caller(self._send, job, self._group, self._backend, self._problem)
            self._judge, self._threads = Judge(self._send, self._group, self._problem), Threads()
            if job.stage != Stage.TIME:
                self._check_each_alone()
        if self._open and job.stage != Stage.CHECK:
            self._crowded = len(self._open) > 1
            self._warm_up()
            self._time_in_rounds()
            self._judge.stop_varying()
            self._measure_energy()
            self._check_again()

    def _check_each_alone(self) -> None:
        resident = self._backend.release_memory()
        allowance = LEFTOVER_SHARE * self._backend.device.memory_bytes
        for name in list(self._open):
            with self._blaming(name):
                try:
                    self._check_alone(name)
                finally:
                    self._note_sources(name)
                self._look_for_leftovers(name)
                if self._job.single_call or self._is_out(name):
                    self._finish(name)
                else:
                    self._send(Checked(self._open[name]))
            self._send(Step("clearing up", name))
            self._problem.restore_inputs()
            leftover = self._backend.release_memory() - resident
            self._crowded = any(self._group.gather(leftover > allowance))

    def _check_alone(self, name: str) -> None:
        backend, hardware, outcome = self._backend, self._job.point.hardware, self._open[name]
        self._caller.load(name)
        outcome.timer = backend.replay_timer if self._is_replayed else backend.timer
        outcome.cold_l2 = self._measure.cold_l2
        monitor = backend.monitor()
        if self._job.single_call:
            self._caller.cool_cache()
        with backend.meter_memory() as meter:
            with limiting_memory(backend, hardware):
                outcome.setup_ms = self._caller.set_up(name)
                compiled_ms = backend.compile_ms()
                first, outputs = self._caller.call(name, "first call", probe=True)
            outcome.first_call_ms = first.ms * self._job.repeats
            outcome.compile_ms = self._compiled_since(compiled_ms)
            if not self._job.single_call:
                self._judge.in_full(outcome, outputs, outcome.check)
                del outputs
                # The first call's peak includes autotuning; the second is what a user sees.
                meter.forget_peak()
                with limiting_memory(backend, hardware):
                    outputs = self._caller.call(name, "measuring memory")[1]
        outcome.record_memory(meter, self._problem.input_bytes, backend.size_of(outputs))
        require_within_limit(self._problem.input_bytes + meter.peak_bytes, hardware)
        if self._job.single_call:
            monitor.poll()
            outcome.flag("single_call")
            outcome.record_conditions(monitor)
            # Compilation cannot be taken out of the phases, so they are kept only without it.
            phases_ms = {} if outcome.compile_ms else first.phases_ms
            outcome.add_sample(Sample(first.ms - (outcome.compile_ms or 0), phases_ms))
            self._judge.in_full(outcome, outputs, outcome.check)
        elif outcome.status == Status.OK and self._is_replayed:
            del outputs
            self._caller.record(name)
            outputs = self._caller.call(name, "first replay")[1]
            self._judge.in_full(outcome, outputs, outcome.check)
        elif outcome.status == Status.OK and isinstance(
            self._problem, HasProbe | HasMetrics | HasTexts
        ):
            self._judge.in_full(outcome, outputs, outcome.check)  # in the form that is timed
        if outcome.status == Status.OK and isinstance(self._problem, HasTexts):
            outcome.texts = self._problem.texts(outputs)
        if outcome.status == Status.OK and isinstance(self._problem, HasMetrics):
            outcome.metrics = self._problem.metrics(outputs)
        elif self._measure.time_wrong and isinstance(self._problem, HasMetrics):
            with suppress(Exception):  # wrong outputs can be of any shape
                outcome.metrics = self._problem.metrics(outputs)
        self._caller.close(name)

    def _warm_up(self) -> None:
        for name, outcome in list(self._open.items()):
            with self._blaming(name):
                if self._job.stage == Stage.TIME:
                    self._caller.load(name)
                self._caller.set_up(name)
                if self._is_replayed or self._job.stage == Stage.TIME:
                    self._caller.sample(name, "warming up")  # what is done once must not be timed
                if self._is_replayed:
                    self._caller.record(name)
                call_ms = 0.0
                while len(outcome.warmup_ms) < self._measure.warmup_calls(call_ms):
                    call_ms = self._sample(name, "warming up").ms
                    outcome.warmup_ms.append(call_ms)
                self._after_timed_calls(name)

    def _time_in_rounds(self) -> None:
        yardsticks = self._problem.yardsticks() if isinstance(self._problem, HasYardsticks) else {}
        samples = {name: outcome.samples_ms for name, outcome in self._open.items()}
        for name, call in yardsticks.items():
            if self._time_yardstick(name, call) is not None:  # its warm-up
                samples[YARDSTICK + name] = []
        monitor = self._backend.monitor()
        measure = replace(self._measure, budget_s=self._measure.budget_s / self._job.repeats)
        for turn in take_turns(samples, measure):
            if not self._open:
                return
            if turn in self._open:
                with self._blaming(turn):
                    self._take_sample(turn)
                if turn not in self._open:
                    del samples[turn]
            else:
                name = turn.removeprefix(YARDSTICK)
                if (ms := self._time_yardstick(name, yardsticks[name])) is None:
                    del samples[turn]
                else:
                    samples[turn].append(rounded(ms))
            monitor.poll()
        for outcome in self._open.values():
            outcome.record_conditions(monitor)
            outcome.yardsticks_ms = {
                name: samples[YARDSTICK + name]
                for name in yardsticks
                if YARDSTICK + name in samples
            }

    def _sample(self, name: str, activity: str) -> Sample:
        self._judge.vary_inputs()
        sample, outputs = self._caller.sample(name, activity)
        call_ms = sample.ms * self._job.repeats
        self._settle_damage(self._judge.timed_call(self._open[name], outputs, call_ms))
        return sample

    def _take_sample(self, name: str) -> None:
        compiled_ms = self._backend.compile_ms()
        self._open[name].add_sample(self._sample(name, "timing"))
        if self._compiled_since(compiled_ms):
            self._open[name].flag("recompiled")
        self._after_timed_calls(name)

    def _after_timed_calls(self, name: str) -> None:
        self._look_for_leftovers(name)
        if self._is_out(name):
            self._caller.close(name)
            self._finish(name)

    def _is_out(self, name: str) -> bool:
        return self._open[name].status != Status.OK and not self._measure.time_wrong

    def _look_for_leftovers(self, name: str) -> None:
        """Flags what an implementation has left behind, and parts it from peers it disturbs."""
        switches, outcome = self._caller.switches, self._open.get(name)
        found = self._group.gather(
            (switches.changed_by(name), self._threads.newly_running(), switches.are_stuck)
        )
        changed, threads = (sorted({n for rank in found for n in rank[i]}) for i in (0, 1))
        if outcome and changed:
            outcome.remark("changed_switches", f"changes {', '.join(changed)}")
        if outcome and threads:
            outcome.remark("left_thread", f"leaves {', '.join(threads)} running")
        if threads or any(rank[2] for rank in found):
            self._is_disturbed = True
            if len(self._entries) > 1:
                if outcome and self._is_out(name):
                    self._finish(name)
                elif outcome:
                    self._send_apart(name)
                raise _ProcessLost

    def _note_sources(self, name: str) -> None:
        workload = self._job.point.workload
        targets = [*self._entries[name].targets, workload._target_, workload.backend]
        self._open[name].sources |= imported_files(targets)

    def _compiled_since(self, before_ms: float | None) -> float | None:
        now_ms = self._backend.compile_ms()
        return None if now_ms is None or before_ms is None else now_ms - before_ms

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
            for name, outcome in list(self._open.items()):
                with self._blaming(name):
                    outcome.energy_j = self._caller.energy_j(name, median(outcome.samples_ms))

    def _check_again(self) -> None:
        self._send(Step("changing the inputs and the reference"))
        self._settle_damage(self._judge.find_damage())
        if not self._open:
            return
        self._backend.release_memory()
        self._problem.change_inputs()
        for name, outcome in list(self._open.items()):
            with self._blaming(name):
                outputs = self._caller.call(name, "last call")[1]
                self._judge.in_full(outcome, outputs, outcome.recheck, AFTER_TIMING)
                del outputs
                if self._job.point.profile:
                    with self._caller.switches.of(name):
                        outcome.record_kernels(self._caller.trace(name))
                self._caller.close(name)
                self._finish(name)
                continue
            self._problem.restore_inputs()

    def _settle_damage(self, damage: str | None) -> None:
        """All passed alone, so only running apart can tell who has changed the inputs."""
        if damage:
            for name in list(self._open):
                if len(self._entries) > 1:
                    self._send_apart(name)
                else:
                    self._fail(name, Status.WRONG, damage)
            raise _ProcessLost

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """Turns an exception into this implementation's row."""
        try:
            yield
            return
        except Exception as error:
            print(f"--- {name} failed")
            traceback.print_exc()
            failure = classify(error, self._entries[name], self._backend)
            self._fail(name, *self._group.report(*failure))
        if self._group.is_dissolved or not self._backend.is_usable():
            raise _ProcessLost
        try:
            self._caller.close(name)
        except Exception:
            traceback.print_exc()
        self._look_for_leftovers(name)
        self._backend.release_memory()

    def _fail(
        self, name: str, status: Status, reason: str, cause: Cause = Cause.IMPLEMENTATION
    ) -> None:
        if status == Status.OOM and self._crowded:
            self._send_apart(name)
        else:
            self._open[name].fail(status, reason)
            self._open[name].drop_timings()
            self._finish(name, cause)

    def _finish(self, name: str, cause: Cause = Cause.IMPLEMENTATION) -> None:
        if self._is_out(name):
            self._open[name].drop_timings()
        self._send(Finished(self._open.pop(name), cause))

    def _send_apart(self, name: str) -> None:
        del self._open[name]
        self._send(Apart(name))
