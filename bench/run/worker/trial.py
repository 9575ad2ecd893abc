"""Checks each implementation alone, times them together, and checks them again."""

import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from statistics import median
from typing import Any

from bench.core.backend import Backend, Sample
from bench.core.check import Deviation, explain_failures
from bench.core.result import Status, rounded
from bench.core.sampling import take_turns
from bench.core.workload import HasMetrics, HasProbe, HasTexts, HasVariants, HasYardsticks, Problem
from bench.run.messages import Apart, Cause, Checked, Finished, Job, Send, Solved, Stage, Step
from bench.run.worker.caller import Caller
from bench.run.worker.group import ALONE, RankGroup
from bench.run.worker.implementation import (
    classify,
    classify_for_all,
    import_target,
    limiting_memory,
    require_within_limit,
)

# Of the device's memory: with more than this left behind by others, an `oom` is not believed.
LEFTOVER_SHARE = 0.002
YARDSTICK = "\0"  # prefixes their names in the rounds, where no implementation's can clash
AFTER_TIMING = "after timing, on changed inputs: "


class _DeviceLost(BaseException):
    """Ends the trial: only a new process can use the device again."""


class Trial:
    def __init__(self, send: Send, job: Job, group: RankGroup, backend: Backend) -> None:
        self._send, self._job, self._group, self._measure = send, job, group, job.point.measure
        self._is_replayed = job.point.workload.replayed
        self._entries = {entry.name: entry for entry in job.entries}
        self._open = dict(job.outcomes)  # neither finished nor sent apart
        self._variants = count(1)
        self._crowded = False  # whether memory is held that is not the running implementation's
        self._backend = backend

    def run(self) -> bool:
        """Returns whether the device is fit for another job."""
        try:
            if self._job.stage == Stage.SOLVE:
                self._solve()
            else:
                self._measure_all()
        except _DeviceLost:
            return False
        except Exception as error:
            traceback.print_exc()
            failure = self._group.report(*classify_for_all(error, self._backend))
            for name in list(self._open):
                self._fail(name, *failure, Cause.WORKLOAD)
        return not self._group.is_dissolved

    def _solve(self) -> None:
        self._send(Step("making the reference"))
        solution = self._job.point.workload.solve(self._job.point, self._backend.device)
        self._send(Solved(None if solution is None else pickle.dumps(solution)))

    def _measure_all(self) -> None:
        job = self._job
        self._send(Step("making the inputs" + " and the reference" * (not job.solution)))
        builder = pickle.loads(job.solution) if job.solution else job.point.workload
        self._problem: Problem = builder.build(job.point, self._backend.device)
        self._caller = Caller(self._send, job, self._group, self._backend, self._problem)
        if job.stage != Stage.TIME:
            self._check_each_alone()
        if self._open and job.stage != Stage.CHECK:
            self._crowded = len(self._open) > 1
            self._warm_up()
            self._time_in_rounds()
            if isinstance(self._problem, HasVariants):
                self._problem.vary_inputs(0)
            self._measure_energy()
            self._check_again()

    def _check_each_alone(self) -> None:
        resident = self._backend.release_memory()
        allowance = LEFTOVER_SHARE * self._backend.device.memory_bytes
        for name in list(self._open):
            with self._blaming(name):
                self._check_alone(name)
                outcome = self._open[name]
                timed = outcome.status == Status.OK or self._measure.time_wrong
                if not timed:
                    outcome.drop_timings()
                if timed and not self._job.single_call:
                    self._send(Checked(outcome))
                else:
                    self._finish(name)
            self._send(Step("clearing up", name))
            self._problem.restore_inputs()
            leftover = self._backend.release_memory() - resident
            self._crowded = any(self._group.gather(leftover > allowance))

    def _check_alone(self, name: str) -> None:
        backend, hardware, outcome = self._backend, self._job.point.hardware, self._open[name]
        self._send(Step("importing", name))
        import_target(self._entries[name])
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
                self._judge(name, outputs, outcome.check)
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
            self._judge(name, outputs, outcome.check)
        elif outcome.status == Status.OK and self._is_replayed:
            del outputs
            self._caller.record(name)
            outputs = self._caller.call(name, "first replay")[1]
            self._judge(name, outputs, outcome.check)
        elif outcome.status == Status.OK and isinstance(
            self._problem, HasProbe | HasMetrics | HasTexts
        ):
            self._judge(name, outputs, outcome.check)  # in the form that is timed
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
                self._caller.set_up(name)
                if self._is_replayed or self._job.stage == Stage.TIME:
                    self._caller.sample(name, "warming up")  # what is done once must not be timed
                if self._is_replayed:
                    self._caller.record(name)
                call_ms = 0.0
                while len(outcome.warmup_ms) < self._measure.warmup_calls(call_ms):
                    call_ms = self._sample(name, "warming up").ms
                    outcome.warmup_ms.append(call_ms)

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
        if not isinstance(self._problem, HasVariants):
            return self._caller.sample(name, activity)[0]
        self._problem.vary_inputs(next(self._variants))
        sample, outputs = self._caller.sample(name, activity)
        self._send(Step("checking", name))
        found = self._problem.spot_check(outputs)
        if reason := self._group.any_complaint(explain_failures(found)):
            self._open[name].fail(Status.WRONG, f"in a timed call: {reason}")
        return sample

    def _take_sample(self, name: str) -> None:
        compiled_ms = self._backend.compile_ms()
        self._open[name].add_sample(self._sample(name, "timing"))
        if self._compiled_since(compiled_ms):
            self._open[name].flag("recompiled")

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
        if damage := self._group.any_complaint(self._undo_damage()):
            # All passed alone, so only running apart can tell whose doing this is.
            for name in list(self._open):
                if len(self._entries) > 1:
                    self._send_apart(name)
                else:
                    self._fail(name, Status.WRONG, damage)
        if not self._open:
            return
        self._backend.release_memory()
        self._problem.change_inputs()
        for name, outcome in list(self._open.items()):
            with self._blaming(name):
                self._judge(
                    name, self._caller.call(name, "last call")[1], outcome.recheck, AFTER_TIMING
                )
                if self._job.point.profile:
                    outcome.record_kernels(self._caller.trace(name))
                self._caller.close(name)
                if outcome.status == Status.WRONG and not self._measure.time_wrong:
                    outcome.drop_timings()
                self._finish(name)
                continue
            self._problem.restore_inputs()

    def _judge(self, name: str, outputs: Any, record: dict[str, Deviation], when: str = "") -> None:
        self._send(Step("checking", name))
        record.update(self._problem.check(outputs))
        if reason := self._group.any_complaint(self._undo_damage() or explain_failures(record)):
            self._open[name].fail(Status.WRONG, when + reason)
            self._send(Checked(self._open[name]))  # on record at once, in case the next call dies

    def _undo_damage(self) -> str | None:
        changed = self._problem.restore_inputs()
        return f"changed its inputs: {', '.join(changed)}" if changed else None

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
            raise _DeviceLost
        try:
            self._caller.close(name)
        except Exception:
            traceback.print_exc()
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
        self._send(Finished(self._open.pop(name), cause))

    def _send_apart(self, name: str) -> None:
        del self._open[name]
        self._send(Apart(name))
