"""A worker's job: check each implementation alone, time them together, and check again."""

import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bench.core.backend import Sample
from bench.core.check import Deviation, explain_failures
from bench.core.result import Status
from bench.core.sampling import take_turns
from bench.core.workload import Describing, Probing, Problem
from bench.run.contender import (
    Contender,
    classify,
    classify_for_all,
    import_target,
    limiting_memory,
    require_within_limit,
)
from bench.run.messages import Apart, Checked, Finished, Job, Leaving, Step
from bench.run.store import safe_name
from bench.run.survey import open_backend
from bench.run.workers import Send

# Of the device's memory: with more than this left behind by others, an `oom` is not believed.
LEFTOVER_SHARE = 0.002
YARDSTICK = "\0"  # prefixes their names in the rounds, where no implementation's can clash
AFTER_TIMING = "after timing, on changed inputs: "


class _DeviceLost(BaseException):
    """Ends the trial: only a new process can use the device again."""


def run_trial(send: Send, job: Job) -> None:
    Trial(send, job).run()
    send(Leaving())


class Trial:
    def __init__(self, send: Send, job: Job) -> None:
        self._send, self._job, self._measure = send, job, job.point.measure
        self._entries = {entry.name: entry for entry in job.entries}
        self._open = dict(job.outcomes)  # neither finished nor sent apart
        self._contenders: dict[str, Contender] = {}
        self._crowded = False  # whether memory is held that is not the running implementation's
        self._backend = open_backend(job.point.workload.backend, job.point.hardware)

    def run(self) -> None:
        point = self._job.point
        try:
            self._send(Step("making the inputs and the reference"))
            self._problem: Problem = point.workload.build(point, self._backend.device)
            self._check_each_alone()
            if self._open:
                self._crowded = len(self._open) > 1
                self._warm_up()
                self._time_in_rounds()
                self._check_again()
        except _DeviceLost:
            pass
        except Exception as error:
            traceback.print_exc()
            for name in list(self._open):
                self._fail(name, *classify_for_all(error, self._backend))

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
            self._crowded = self._backend.release_memory() - resident > allowance

    def _check_alone(self, name: str) -> None:
        backend, hardware, outcome = self._backend, self._job.point.hardware, self._open[name]
        self._send(Step("importing", name))
        import_target(self._entries[name])
        outcome.timer, outcome.cold_l2 = backend.timer, self._measure.cold_l2
        monitor = backend.monitor()
        with backend.meter_memory() as meter:
            with limiting_memory(backend, hardware):
                outcome.setup_ms = self._set_up(name)
                compiled_ms = backend.compile_ms()
                first, outputs = self._call(name, "first call", probe=True)
            outcome.first_call_ms = first.ms
            outcome.compile_ms = backend.compile_ms() - compiled_ms
            if not self._job.single_call:
                self._judge(name, outputs, outcome.check)
                del outputs
                # The first call's peak includes autotuning; the second is what a user sees.
                meter.forget_peak()
                with limiting_memory(backend, hardware):
                    outputs = self._call(name, "measuring memory")[1]
        outcome.record_memory(meter, self._problem.input_bytes, backend.size_of(outputs))
        require_within_limit(self._problem.input_bytes + meter.peak_bytes, hardware)
        if self._job.single_call:
            monitor.poll()
            outcome.flag("single_call", *monitor.flags())
            # Compilation cannot be taken out of the phases, so they are kept only without it.
            phases_ms = {} if outcome.compile_ms else first.phases_ms
            outcome.add_sample(Sample(first.ms - outcome.compile_ms, phases_ms))
            self._judge(name, outputs, outcome.check)
        elif outcome.status == Status.OK and isinstance(self._problem, Probing | Describing):
            self._judge(name, outputs, outcome.check)  # in the form that is timed
        if outcome.status == Status.OK and isinstance(self._problem, Describing):
            outcome.metrics = self._problem.metrics(outputs)
            outcome.texts = self._problem.texts(outputs)
        self._close(name)

    def _warm_up(self) -> None:
        for name, outcome in list(self._open.items()):
            with self._blaming(name):
                self._set_up(name)
                call_ms = 0.0
                while len(outcome.warmup_ms) < self._measure.warmup_calls(call_ms):
                    call_ms = self._call(name, "warming up")[0].ms
                    outcome.warmup_ms.append(call_ms)

    def _time_in_rounds(self) -> None:
        yardsticks = self._problem.yardsticks()
        samples = {name: outcome.samples_ms for name, outcome in self._open.items()}
        for name, call in yardsticks.items():
            if self._time_yardstick(name, call) is not None:  # its warm-up
                samples[YARDSTICK + name] = []
        monitor = self._backend.monitor()
        for turn in take_turns(samples, self._measure):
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
                    samples[turn].append(ms)
            monitor.poll()
        for outcome in self._open.values():
            outcome.flag(*monitor.flags())
            outcome.yardsticks_ms = {
                name: samples[YARDSTICK + name]
                for name in yardsticks
                if YARDSTICK + name in samples
            }

    def _take_sample(self, name: str) -> None:
        compiled_ms = self._backend.compile_ms()
        self._open[name].add_sample(self._call(name, "timing")[0])
        if self._backend.compile_ms() > compiled_ms:
            self._open[name].flag("recompiled")

    def _time_yardstick(self, name: str, call: Callable[[], Any]) -> float | None:
        """None where it does not fit: that costs a column, not the rows."""
        self._send(Step(f"timing the yardstick {name}"))
        try:
            return self._time(call)[0].ms
        except Exception as error:
            if not self._backend.is_out_of_memory(error):
                raise
            return None

    def _check_again(self) -> None:
        self._send(Step("changing the inputs and the reference"))
        if changed := self._problem.restore_inputs():
            # All passed alone, so only running apart can tell whose doing this is.
            for name in list(self._open):
                if len(self._entries) > 1:
                    self._send_apart(name)
                else:
                    self._fail(name, Status.WRONG, _describe_damage(changed))
        if not self._open:
            return
        self._backend.release_memory()
        self._problem.change_inputs()
        for name, outcome in list(self._open.items()):
            with self._blaming(name):
                self._judge(name, self._call(name, "last call")[1], outcome.recheck, AFTER_TIMING)
                if self._job.point.profile:
                    with self._backend.trace(self._job.folder / f"trace-{safe_name(name)}.json"):
                        self._call(name, "tracing")
                self._close(name)
                if outcome.status == Status.WRONG and not self._measure.time_wrong:
                    outcome.drop_timings()
                self._finish(name)
                continue
            self._problem.restore_inputs()

    def _set_up(self, name: str) -> float:
        self._send(Step("setting up", name, limited=True))
        started_s = time.perf_counter()
        self._contenders[name] = Contender(self._entries[name])
        self._contenders[name].step("setup", *self._problem.setup_arguments())
        return 1e3 * (time.perf_counter() - started_s)

    def _call(self, name: str, activity: str, probe: bool = False) -> tuple[Sample, Any]:
        self._send(Step(activity, name, limited=True))
        contender = self._contenders[name]
        contender.step("reset")
        if probe and isinstance(self._problem, Probing):
            return self._time(self._problem.prepare_probe(contender.function))
        return self._time(self._problem.prepare(contender.function))

    def _time(self, call: Callable[[], Any]) -> tuple[Sample, Any]:
        if self._measure.cold_l2:
            self._backend.flush_cache()
        return self._backend.time(call)

    def _close(self, name: str) -> None:
        if contender := self._contenders.pop(name, None):
            self._send(Step("closing", name, limited=True))
            contender.step("close")

    def _judge(self, name: str, outputs: Any, record: dict[str, Deviation], when: str = "") -> None:
        self._send(Step("checking", name))
        record.update(self._problem.check(outputs))
        changed = self._problem.restore_inputs()
        if reason := _describe_damage(changed) if changed else explain_failures(record):
            self._open[name].fail(Status.WRONG, when + reason)
            self._send(Checked(self._open[name]))  # on record at once, in case the next call dies

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        """Turns an exception into this implementation's row."""
        try:
            yield
            return
        except Exception as error:
            print(f"--- {name} failed")
            traceback.print_exc()
            self._fail(name, *classify(error, self._entries[name], self._backend))
        if not self._backend.is_usable():
            raise _DeviceLost
        try:
            self._close(name)
        except Exception:
            traceback.print_exc()
        self._backend.release_memory()

    def _fail(self, name: str, status: Status, reason: str) -> None:
        if status == Status.OOM and self._crowded:
            self._send_apart(name)
        else:
            self._open[name].fail(status, reason)
            self._open[name].drop_timings()
            self._finish(name)

    def _finish(self, name: str) -> None:
        self._send(Finished(self._open.pop(name)))

    def _send_apart(self, name: str) -> None:
        del self._open[name]
        self._send(Apart(name))


def _describe_damage(changed: list[str]) -> str:
    return f"changed its inputs: {', '.join(changed)}"
