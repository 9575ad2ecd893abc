"""Hears the ranks as if they were one worker, and finds the rank to blame when they part ways."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from bench.core.result import Status
from bench.run.messages import Checked, Finished, Leaving, Step
from bench.run.ranks import wire
from bench.run.ranks.merge import merge_outcomes
from bench.run.team import name_ranks
from bench.run.workers import STACK_DUMP_S, WorkerDied, explain_death, wait_for

# After one rank's failure, for the others to report theirs. They may hang in a collective.
FAILURE_GRACE_S = 1
# Longer, since ranks that all decline an implementation need no restart.
UNAVAILABLE_GRACE_S = 10
PROBE_LIMIT_S = 1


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
        deadline_s = time.monotonic() + timeout_s
        while True:
            heard = self._hear(self._ranks, deadline_s)
            self._require_alive(heard)
            if setbacks := {r: m for r, m in heard.items() if isinstance(m, wire.Setback)}:
                self._settle(setbacks)
                deadline_s = time.monotonic() + timeout_s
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
                return replace(first, outcome=merge_outcomes([m.outcome for m in messages]))
            else:
                self.ended_together = isinstance(first, Leaving) and first.is_sound
                return first

    def _hear(self, ranks: Iterable[int], deadline_s: float) -> dict[int, Any]:
        """One message of each rank that speaks in time, in the order of their coming."""
        pending, heard = {self._ranks[rank]: rank for rank in ranks}, {}
        while pending:
            ready = wait_for(list(pending), self._stop, max(0, deadline_s - time.monotonic()))
            if not ready:
                break
            for connection in ready:
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    message = wire.Ended(None)
                heard[pending.pop(connection)] = message
                if isinstance(message, wire.Setback | wire.Ended):
                    declines = getattr(message, "status", None) == Status.UNAVAILABLE
                    grace_s = UNAVAILABLE_GRACE_S if declines else FAILURE_GRACE_S
                    deadline_s = min(deadline_s, time.monotonic() + grace_s)
        return heard

    def _require_alive(self, heard: Mapping[int, Any]) -> None:
        """A death outranks the others' errors, which may only be their lost connections."""
        ended = {rank: m.code for rank, m in heard.items() if isinstance(m, wire.Ended)}
        if not ended:
            return
        code = next(iter(ended.values()))
        alike = [rank for rank in ended if ended[rank] == code]
        raise WorkerDied(f"{self._name(alike)}: {explain_death(code, self._stop)}")

    def _settle(self, setbacks: Mapping[int, wire.Setback]) -> None:
        """Unless all decline, a collective may be half done, so only the culprit is heard on."""
        rank, first = next(iter(setbacks.items()))
        declining = [found for found in setbacks.values() if found.status == Status.UNAVAILABLE]
        if len(declining) == self._world_size:
            self.tell((first.status, first.reason, False))
            return
        alike = [other for other in setbacks if setbacks[other] == first]
        self._ranks = {rank: self._ranks[rank]}
        self.failure = f"{self._name(alike)}: {first.reason}"
        self.tell((first.status, self.failure, True))

    def _laggards(self, silent: Sequence[int]) -> list[int]:
        """Most of the silent only wait for these. One that cannot even answer is stuck itself."""
        self._signal(silent, wire.PROBE)
        heard = self._hear(silent, time.monotonic() + PROBE_LIMIT_S)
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
