"""Makes each implementation's calls under its own switches, and announces them beforehand."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from bench.core.backend import (
    Backend,
    HasEnergyMeter,
    Kernel,
    MemoryMeter,
    Repeating,
    Sample,
    load_backend,
)
from bench.core.check import Deviation
from bench.core.errors import first_line
from bench.core.files import safe_name
from bench.core.workload import HasMiniature, HasProbe, HasWork, Problem
from bench.run.messages import Job, Send, Step
from bench.run.worker.global_state import Switches
from bench.run.worker.group import RankGroup
from bench.run.worker.implementation import Implementation, import_target

TimedCall = Callable[[], tuple[Sample, Any]]

BURSTS_IN_WINDOW = 8  # of replays, between which the ranks agree whether to go on


class Caller:
    def __init__(
        self, send: Send, job: Job, group: RankGroup, backend: Backend, problem: Problem
    ) -> None:
        self._send, self._job, self._group = send, job, group
        self._backend, self._problem = backend, problem
        self._entries = {entry.name: entry for entry in job.entries}
        self._implementations: dict[str, Implementation] = {}
        self.is_replayed = (
            problem if isinstance(problem, HasWork) else job.point.workload
        ).replayed
        self.switches = Switches(load_backend(job.point.workload.backend))

    def load(self, name: str) -> None:
        self._send(Step("importing", name))
        with self.switches.importing(name, self._entries[name].config["_target_"]):
            import_target(self._entries[name])

    def set_up(self, name: str) -> float:
        self._send(Step("setting up", name, limited=True))
        arguments = self._problem.setup_arguments()
        with self.switches.of(name):
            started_s = time.perf_counter()
            self._implementations[name] = Implementation(self._entries[name])
            self._implementations[name].step("setup", *arguments)
            return 1e3 * (time.perf_counter() - started_s)

    def call(self, name: str, activity: str, probe: bool = False) -> tuple[Sample, Any]:
        """Calls without a cache flush, which takes memory that a meter would count."""
        with self.switches.of(name):
            return self._time(self._prepare(name, activity, probe))

    def sample(self, name: str, activity: str) -> tuple[Sample, Any]:
        with self.switches.of(name):
            timed_call = self._prepare(name, activity)
            self.cool_cache()
            return self._time(timed_call)

    def time(self, timed_call: TimedCall) -> Sample:
        self.cool_cache()
        return self._time(timed_call)[0]

    def add_process_memory(self, name: str, meter: MemoryMeter) -> None:
        self._implementations[name].add_process_memory(meter)

    @property
    def pids(self) -> list[int]:
        return [pid for built in self._implementations.values() for pid in built.pids]

    def compiled_since(self, before_ms: float | None) -> float | None:
        now_ms = self._backend.compile_ms()
        return None if now_ms is None or before_ms is None else now_ms - before_ms

    def cool_cache(self) -> None:
        if self._job.point.measure.cold_l2:
            self._backend.flush_cache()

    def record(self, name: str) -> None:
        self._send(Step("recording its graph", name, limited=True))
        implementation = self._implementations[name]
        with self.switches.of(name):
            implementation.step("reset")
            call = self._problem.prepare(implementation.function)
            try:
                with implementation.capturing():
                    implementation.replay = self._backend.record(call)
            except RuntimeError as error:
                cause = first_line(error.__context__ or error)  # Ending the capture fails too.
                raise RuntimeError(f"it cannot be recorded in a CUDA graph: {cause}") from error

    def close(self, name: str) -> None:
        if implementation := self._implementations.pop(name, None):
            self._send(Step("closing", name, limited=True))
            implementation.replay = None  # its graph may use what closing frees
            with self.switches.of(name):
                implementation.step("close")

    def check_miniature(self, name: str, problem: HasMiniature) -> dict[str, Deviation]:
        self._send(Step("checking its miniature", name, limited=True))
        with self.switches.of(name):
            return problem.check_miniature(lambda: Implementation(self._entries[name]).function)

    def energy_j(self, name: str, call_ms: float) -> float | None:
        """Measures the energy of the work done once, over calls in a row that fill the window."""
        window_s, implementation = self._job.point.measure.energy_s, self._implementations[name]
        replay = implementation.replay
        # Replays made one at a time would leave the device mostly idle.
        can_fill = not replay or (isinstance(replay, Repeating) and not implementation.has("reset"))
        backend = self._backend
        meter = backend.meter_energy() if can_fill and isinstance(backend, HasEnergyMeter) else None
        if not all(self._group.gather(meter is not None)):
            return None
        assert meter
        burst = math.ceil(1e3 * window_s / BURSTS_IN_WINDOW / (call_ms * self._job.repeats))
        calls, end_s = 0, time.perf_counter() + window_s
        with self.switches.of(name), meter:
            while not any(self._group.gather(calls > 0 and time.perf_counter() > end_s)):
                timed_call = self._prepare(name, "measuring energy")
                if isinstance(replay, Repeating):
                    replay.repeat(burst)
                else:
                    timed_call()
                calls += burst if replay else 1
        joules = self._group.gather(meter.joules)
        return None if None in joules else sum(filter(None, joules)) / calls / self._job.repeats

    def trace(self, name: str) -> list[Kernel]:
        """Returns the first rank's kernels, longest first, for the work done once."""
        path, repeats = self._job.folder / f"trace-{safe_name(name)}.json", self._job.repeats
        with self.switches.of(name):
            call = self._prepare_call(name, "tracing")
        if isinstance(replay := self._implementations[name].replay, Repeating):
            call = partial(replay.repeat, 1)

        def traced() -> list[Kernel] | None:
            with nullcontext() if self._group.rank else self._backend.trace(path) as kernels:
                call()
                self._send(Step("writing its trace", name))
            return kernels

        # Inside the timer, whose own kernels and collectives then stay out of the trace.
        self.cool_cache()
        with self.switches.of(name):
            found = self._group.gather(self._backend.time(traced)[1])[0] or []
        return [
            Kernel(kernel.name, kernel.calls / repeats, kernel.ms / repeats) for kernel in found
        ]

    def _prepare(self, name: str, activity: str, probe: bool = False) -> TimedCall:
        call = self._prepare_call(name, activity, probe)
        return self._implementations[name].replay or partial(self._backend.time, call)

    def _prepare_call(self, name: str, activity: str, probe: bool = False) -> Callable[[], Any]:
        self._send(Step(activity, name, limited=True))
        implementation = self._implementations[name]
        implementation.step("reset")
        if probe and isinstance(self._problem, HasProbe):
            return self._problem.prepare_probe(implementation.function)
        return self._problem.prepare(implementation.function)

    def _time(self, timed_call: TimedCall) -> tuple[Sample, Any]:
        """Every rank gets the slowest one's sample, so that all take the same number."""
        sample, outputs = timed_call()
        samples = self._group.gather(sample)
        if samples[1:]:
            slowest = max(samples, key=lambda found: found.ms)
            sample = replace(slowest, ranks_ms=tuple(found.ms for found in samples))
        return sample.each_of(self._job.repeats), outputs
