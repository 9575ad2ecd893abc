"""Judges an implementation's outputs, in full before and after timing, and cheaply during it."""

import time
from collections import defaultdict
from itertools import count
from typing import Any

from bench.core.check import Deviation, explain_failures
from bench.core.result import Outcome, Status
from bench.core.workload import HasVariants, Problem
from bench.run.messages import Checked, Send, Step
from bench.run.worker.group import RankGroup

# Without a spot check, full checks may take as long as a row's timed calls did, and this much more.
CHECK_ALLOWANCE_MS = 250


class Judge:
    def __init__(self, send: Send, group: RankGroup, problem: Problem) -> None:
        self._send, self._group, self._problem = send, group, problem
        self._varying = problem if isinstance(problem, HasVariants) else None
        self._variants = count(1)
        self._spent_ms = defaultdict[str, float](float)  # in checks, beyond the calls' own time

    def in_full(
        self, outcome: Outcome, outputs: Any, record: dict[str, Deviation], when: str = ""
    ) -> None:
        self._send(Step("checking", outcome.name))
        record.update(self._problem.check(outputs))
        if reason := self._group.any_complaint(self._undo_damage() or explain_failures(record)):
            self._reject(outcome, when + reason)

    def rule(self, outcome: Outcome, found: dict[str, Deviation]) -> None:
        """Adds what another check has found to the row's first check."""
        outcome.check.update(found)
        if reason := self._group.any_complaint(explain_failures(found)):
            self._reject(outcome, reason)

    def vary_inputs(self) -> None:
        if self._varying:
            self._varying.vary_inputs(next(self._variants))

    def stop_varying(self) -> None:
        if self._varying:
            self._varying.vary_inputs(0)

    def timed_call(self, outcome: Outcome, outputs: Any, call_ms: float) -> str | None:
        """Returns the damage to the inputs, if that is why it failed: a peer may have done it."""
        name, found = outcome.name, {}
        self._send(Step("checking", name))
        self._spent_ms[name] -= call_ms
        if self._varying:
            found = self._varying.spot_check(outputs)
        # A check may hold collectives, so all ranks make it or none does.
        elif all(self._group.gather(self._spent_ms[name] < CHECK_ALLOWANCE_MS)):
            started_s = time.perf_counter()
            found = self._problem.check(outputs)
            self._spent_ms[name] += 1e3 * (time.perf_counter() - started_s)
        if not (reason := self._group.any_complaint(explain_failures(found))):
            return None
        self.stop_varying()
        if not (damage := self.find_damage()):
            self._reject(outcome, f"in a timed call: {reason}")
        return damage

    def find_damage(self) -> str | None:
        """Restores the inputs on all ranks, and says which had been changed."""
        return self._group.any_complaint(self._undo_damage())

    def _undo_damage(self) -> str | None:
        changed = self._problem.restore_inputs()
        return f"changed its inputs: {', '.join(changed)}" if changed else None

    def _reject(self, outcome: Outcome, reason: str) -> None:
        outcome.fail(Status.WRONG, reason)
        self._send(Checked(outcome))  # It goes on record at once, in case the next call dies.
