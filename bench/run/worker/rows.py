"""Settles a worker's rows: each finishes, fails, or is sent to a worker of its own."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from bench.core.backend import Backend
from bench.core.result import Status
from bench.run.messages import Apart, Cause, Finished, Job, Send
from bench.run.worker.caller import Caller
from bench.run.worker.global_state import Threads
from bench.run.worker.group import RankGroup
from bench.run.worker.implementation import (
    classify,
)
from bench.run.worker.imports import imported_files


class ProcessLost(BaseException):
    """Ends the trial, since only a new process can go on fairly or use the device at all."""


class Rows:
    def __init__(self, send: Send, job: Job, group: RankGroup, backend: Backend) -> None:
        self._send, self._job, self._group, self._backend = send, job, group, backend
        self._entries = {entry.name: entry for entry in job.entries}
        self.open = dict(job.outcomes)  # neither finished nor sent apart
        self.is_crowded = False  # Memory is held that is not the running implementation's.
        self.is_disturbed = False  # An implementation has left a thread or a switch behind.

    def watch(self, caller: Caller) -> None:
        """From here on, what changes in the process is the implementations' doing."""
        self._caller, self._threads = caller, Threads()

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turns an exception into this implementation's row."""
        try:
            yield
            return
        except Exception as error:
            print(f"--- {name} failed")
            traceback.print_exc()
            failure = classify(error, self._entries[name], self._backend)
            self.fail(name, *self._group.report(*failure))
        if self._group.is_dissolved or not self._backend.is_usable():
            raise ProcessLost
        try:
            self._caller.close(name)
        except Exception:
            traceback.print_exc()
        self.look_for_leftovers(name)
        self._backend.release_memory()

    def fail(
        self, name: str, status: Status, reason: str, cause: Cause = Cause.IMPLEMENTATION
    ) -> None:
        if status == Status.OOM and self.is_crowded:
            self._send_apart(name)
        else:
            self.open[name].fail(status, reason)
            self.open[name].drop_timings()
            self.finish(name, cause)

    def finish(self, name: str, cause: Cause = Cause.IMPLEMENTATION) -> None:
        if self.is_out(name):
            self.open[name].drop_timings()
        self._send(Finished(self.open.pop(name), cause))

    def _send_apart(self, name: str) -> None:
        del self.open[name]
        self._send(Apart(name))

    def is_out(self, name: str) -> bool:
        return self.open[name].status != Status.OK and not self._job.point.measure.time_wrong

    def settle_damage(self, damage: str | None) -> None:
        """All passed alone, so only running apart can tell who has changed the inputs."""
        if damage:
            for name in list(self.open):
                if len(self._entries) > 1:
                    self._send_apart(name)
                else:
                    self.fail(name, Status.WRONG, damage)
            raise ProcessLost

    def look_for_leftovers(self, name: str) -> None:
        """Flags what an implementation has left behind, and parts it from peers it disturbs."""
        switches, outcome = self._caller.switches, self.open.get(name)
        own = switches.changed_by(name), self._threads.newly_running(), switches.are_stuck
        found = self._group.gather(own)
        changed = sorted({switch for names, _, _ in found for switch in names})
        threads = sorted({thread for _, names, _ in found for thread in names})
        if outcome and changed:
            outcome.remark("changed_switches", f"changes {', '.join(changed)}")
        if outcome and threads:
            outcome.remark("left_thread", f"leaves {', '.join(threads)} running")
        if threads or any(are_stuck for _, _, are_stuck in found):
            self.is_disturbed = True
            if len(self._entries) > 1:
                if outcome and self.is_out(name):
                    self.finish(name)
                elif outcome:
                    self._send_apart(name)
                raise ProcessLost

    def note_sources(self, name: str) -> None:
        workload = self._job.point.workload
        targets = [*self._entries[name].targets, workload._target_, workload.backend]
        self.open[name].sources |= imported_files(targets)
