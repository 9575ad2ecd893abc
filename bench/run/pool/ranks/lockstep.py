"""Hears the ranks as if they were one worker, and finds the rank to blame when they part ways."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from bench.core.check import worst_of
from bench.core.result import Outcome, Status
from bench.run.messages import Checked, Finished, Leaving, Step
from bench.run.pool.clock import awake_s
from bench.run.pool.forked import STACK_DUMP_S, died, wait_for
from bench.run.pool.interface import WorkerDied
from bench.run.worker import wire
from bench.run.worker.group import name_ranks

# After one rank's failure, for the others to report theirs. They may hang in a collective.
FAILURE_GRACE_S = 1
# Longer, since ranks that all decline an implementation need no restart.
UNAVAILABLE_GRACE_S = 10
PROBE_LIMIT_S = 1
LARGEST = ("setup_ms", "first_call_ms", "compile_ms", "peak_memory_bytes", "extra_memory_bytes")


class Lockstep:
    """Takes one message from each rank at a time. They must all be of one kind."""

    def __init__(self, connections: Sequence[Connection], stop: Connection) -> None:
        self._ranks, self._stop = dict(enumerate(connections)), stop
        self._world_size = len(connections)
        self.ended_together = False
        self.failure: str | None = None  # what parted them

    def tell(self, message: object) -> None:
        for connection in self._ranks.values():
            with suppress(OSError):  # the next `receive` says who has gone
                connection.send(message)

    def receive(self, timeout_s: float) -> Any:
        deadline_s = awake_s() + timeout_s
        while True:
            heard = self._hear(self._ranks, deadline_s)
            self._require_alive(heard)
            if failures := {r: m for r, m in heard.items() if isinstance(m, wire.Failure)}:
                self._settle(failures)
                deadline_s = awake_s() + timeout_s
                continue
            if silent := [rank for rank in self._ranks if rank not in heard]:
                laggards = self._laggards(silent)
                self._signal(laggards[:1], wire.DUMP_STACK)  # several would garble the log
                time.sleep(STACK_DUMP_S)
                raise TimeoutError(self._name(laggards))
            first, *others = messages = [heard[rank] for rank in self._ranks]
            if any(_kind(message) != _kind(first) for message in others):
                raise WorkerDied("the ranks fell out of step")
            if isinstance(first, wire.Share):
                self.tell([message.value for message in messages])
            elif isinstance(first, Checked | Finished):
                return replace(first, outcome=_merged([m.outcome for m in messages]))
            else:
                self.ended_together = isinstance(first, Leaving) and first.is_sound
                return first

    def _hear(self, ranks: Iterable[int], deadline_s: float) -> dict[int, Any]:
        """Returns one message from each rank that answers in time, in order of arrival."""
        pending, heard = {self._ranks[rank]: rank for rank in ranks}, {}
        while pending:
            ready = wait_for(list(pending), self._stop, deadline_s - awake_s())
            if not ready:
                break
            for connection in ready:
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    message = wire.Ended(None)
                heard[pending.pop(connection)] = message
                if isinstance(message, wire.Failure | wire.Ended):
                    declines = getattr(message, "status", None) == Status.UNAVAILABLE
                    grace_s = UNAVAILABLE_GRACE_S if declines else FAILURE_GRACE_S
                    deadline_s = min(deadline_s, awake_s() + grace_s)
        return heard

    def _require_alive(self, heard: Mapping[int, Any]) -> None:
        """A death outranks the others' errors, which may only be their lost connections."""
        ended = {rank: m.code for rank, m in heard.items() if isinstance(m, wire.Ended)}
        if not ended:
            return
        code = next(iter(ended.values()))
        alike = [rank for rank in ended if ended[rank] == code]
        raise died(code, self._stop, self._name(alike))

    def _settle(self, failures: Mapping[int, wire.Failure]) -> None:
        """Unless all decline, a collective may be half done, so only the culprit is heard on."""
        rank, first = next(iter(failures.items()))
        declining = [found for found in failures.values() if found.status == Status.UNAVAILABLE]
        if len(declining) == self._world_size:
            self.tell((first.status, first.reason, False))
            return
        alike = [other for other in failures if failures[other] == first]
        self._ranks = {rank: self._ranks[rank]}
        self.failure = f"{self._name(alike)}: {first.reason}"
        self.tell((first.status, self.failure, True))

    def _laggards(self, silent: Sequence[int]) -> list[int]:
        """Returns the ranks that the others wait for. One that cannot answer a probe is stuck."""
        self._signal(silent, wire.PROBE)
        heard = self._hear(silent, awake_s() + PROBE_LIMIT_S)
        counts = {r: m.counts for r, m in heard.items() if isinstance(m, wire.Progress)}
        least = [rank for rank in counts if counts[rank] == min(counts.values())]
        return [rank for rank in silent if rank not in heard] or least or list(silent)

    def _signal(self, ranks: Sequence[int], order: bytes) -> None:
        for rank in ranks:
            with suppress(OSError):
                self._ranks[rank].send_bytes(order)

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, self._world_size)


def _kind(message: object) -> object:
    return message if isinstance(message, Step) else type(message)


def _merged(outcomes: Sequence[Outcome]) -> Outcome:
    """Takes the worst of each figure. The ranks already agree on the status and the samples."""
    largest: dict[str, Any] = {
        name: max((v for o in outcomes if (v := getattr(o, name)) is not None), default=None)
        for name in LARGEST
    }
    peaks = [o.peak_memory_bytes for o in outcomes if o.peak_memory_bytes is not None]
    held = sorted(item for outcome in outcomes for item in outcome.held_memory_bytes.items())
    return replace(
        outcomes[0],
        **largest,
        check=worst_of([outcome.check for outcome in outcomes]),
        recheck=worst_of([outcome.recheck for outcome in outcomes]),
        sources={file: digest for o in outcomes for file, digest in o.sources.items()},
        flags=sorted({flag for outcome in outcomes for flag in outcome.flags}),
        held_memory_bytes=outcomes[0].held_memory_bytes | dict(held),
        rank_peak_memory_bytes=peaks if len(peaks) == len(outcomes) > 1 else [],
    )
