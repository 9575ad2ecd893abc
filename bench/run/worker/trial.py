"""Checks each implementation alone, times them together, and checks them again."""

import pickle
import traceback
from contextlib import suppress

from bench.core.backend import Backend, Sample
from bench.core.result import Status
from bench.core.workload import HasMetrics, HasMiniature, HasProbe, HasTexts, HasWork, Problem
from bench.run.messages import Cause, Checked, Job, Send, Sized, Solved, Stage, Step
from bench.run.worker.caller import Caller
from bench.run.worker.group import RankGroup
from bench.run.worker.implementation import (
    classify_for_all,
    limiting_memory,
    require_within_limit,
)
from bench.run.worker.imports import imported_files, noting_imports
from bench.run.worker.judge import Judge
from bench.run.worker.rounds import Rounds
from bench.run.worker.rows import ProcessLost, Rows

# Of the device's memory: with more than this left behind by others, an `oom` is not believed.
LEFTOVER_SHARE = 0.002
AFTER_TIMING = "after timing, on changed inputs: "


class Trial:
    def __init__(self, send: Send, job: Job, group: RankGroup, backend: Backend) -> None:
        self._send, self._job, self._group, self._measure = send, job, group, job.point.measure
        self._backend, self._rows = backend, Rows(send, job, group, backend)

    def run(self) -> bool:
        """Returns whether this process is fit for another job."""
        try:
            if self._job.stage == Stage.SOLVE:
                self._solve()
            else:
                self._measure_all()
        except ProcessLost:
            return False
        except Exception as error:
            traceback.print_exc()
            failure = self._group.report(*classify_for_all(error, self._backend))
            for name in list(self._rows.open):
                self._rows.note_sources(name)
                self._rows.fail(name, *failure, Cause.WORKLOAD)
        return not (self._group.is_dissolved or self._rows.is_disturbed)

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
            if isinstance(self._problem, HasWork):
                self._send(Sized(job.point, self._problem.work()))
            self._caller = Caller(self._send, job, self._group, self._backend, self._problem)
            self._judge = Judge(self._send, self._group, self._problem)
            self._rows.watch(self._caller)
            if job.stage != Stage.TIME:
                self._check_each_alone()
        if self._rows.open and job.stage != Stage.CHECK:
            parts = self._rows, self._caller, self._judge
            Rounds(self._send, job, self._group, self._backend, *parts).run(self._problem)
            self._check_again()

    def _check_each_alone(self) -> None:
        resident = self._backend.release_memory()
        allowance = LEFTOVER_SHARE * self._backend.device.memory_bytes
        for name in list(self._rows.open):
            with self._rows.blaming(name):
                try:
                    self._check_alone(name)
                finally:
                    self._rows.note_sources(name)
                self._rows.look_for_leftovers(name)
                if self._job.single_call or self._rows.is_out(name):
                    self._rows.finish(name)
                else:
                    self._send(Checked(self._rows.open[name]))
            self._send(Step("clearing up", name))
            self._problem.restore_inputs()
            leftover = self._backend.release_memory() - resident
            self._rows.is_crowded = any(self._group.gather(leftover > allowance))

    def _check_alone(self, name: str) -> None:
        backend, hardware, outcome = self._backend, self._job.point.hardware, self._rows.open[name]
        self._caller.load(name)
        outcome.timer = backend.replay_timer if self._caller.is_replayed else backend.timer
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
            outcome.compile_ms = self._caller.compiled_since(compiled_ms)
            if not self._job.single_call:
                self._judge.in_full(outcome, outputs, outcome.check)
                del outputs
                # The first call's peak includes autotuning; the second is what a user sees.
                meter.forget_peak()
                with limiting_memory(backend, hardware):
                    outputs = self._caller.call(name, "measuring memory")[1]
        self._caller.add_process_memory(name, meter)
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
        elif outcome.status == Status.OK and self._caller.is_replayed:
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
        if outcome.status == Status.OK and isinstance(self._problem, HasMiniature):
            self._judge.rule(outcome, self._caller.check_miniature(name, self._problem))

    def _check_again(self) -> None:
        self._send(Step("changing the inputs and the reference"))
        self._rows.settle_damage(self._judge.find_damage())
        if not self._rows.open:
            return
        self._backend.release_memory()
        self._problem.change_inputs()
        for name, outcome in list(self._rows.open.items()):
            with self._rows.blaming(name):
                outputs = self._caller.call(name, "last call")[1]
                self._judge.in_full(outcome, outputs, outcome.recheck, AFTER_TIMING)
                del outputs
                if self._job.point.profile:
                    outcome.record_kernels(self._caller.trace(name))
                self._caller.close(name)
                self._rows.finish(name)
                continue
            self._problem.restore_inputs()
