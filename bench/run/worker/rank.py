"""Starts one rank as the child of a relay process, which talks to the launcher for it.

The relay outlives its rank, so that it can say how the rank ended, and so that torchrun does not
end the others before the launcher knows which was first.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn, TypeVar

from bench.core.backend import load_backend
from bench.core.errors import InputError, describe
from bench.core.result import Status
from bench.run.worker import wire
from bench.run.worker.group import RankGroup
from bench.run.worker.imports import noting_imports
from bench.run.worker.process import kill_group, log_to, reachable, run_detached

T = TypeVar("T")
POLL_S = 0.5  # a rank's own children can keep its pipes open after its death


class ConnectedGroup(RankGroup):
    def __init__(self, launcher: Connection) -> None:
        self._launcher, self.rank = launcher, int(os.environ["RANK"])

    def gather(self, value: T) -> list[T]:
        self._launcher.send(wire.Share(value))
        return list(self._launcher.recv())

    def report(self, status: Status, reason: str) -> tuple[Status, str]:
        print(f"--- on rank {self.rank}: {reason}")
        self._launcher.send(wire.Failure(status, reason))
        status, reason, self.is_dissolved = self._launcher.recv()
        return status, reason


def main(address: wire.Address, log: Path) -> None:
    secret = os.environ.pop(wire.SECRET_VARIABLE)
    (jobs, their_jobs), (probes, their_probes), (lifeline, held) = Pipe(), Pipe(), Pipe(False)

    def live() -> NoReturn:
        held.close()
        run_detached(lifeline.fileno(), log, partial(_serve, their_jobs, their_probes))

    rank = multiprocessing.get_context("fork").Process(target=live)
    rank.start()
    assert rank.pid
    their_jobs.close()
    try:
        launcher = wire.connect(address, secret, int(os.environ["RANK"]))
        with suppress(EOFError, OSError):  # the launcher has gone
            _relay(launcher, rank, jobs, probes)
    finally:
        kill_group(rank.pid)
        rank.join()  # the connection closes only now, when the device is free


def _relay(launcher: Connection, rank: BaseProcess, jobs: Connection, probes: Connection) -> None:
    assert rank.pid
    while (ready := wait([launcher, jobs, probes], POLL_S)) or rank.is_alive():
        order = launcher.recv_bytes() if launcher in ready else None
        if order == wire.STOP:
            return
        try:
            for pipe in (jobs, probes):
                if pipe in ready:
                    launcher.send_bytes(pipe.recv_bytes())
            if order == wire.PROBE:
                probes.send(None)
            elif order == wire.DUMP_STACK:
                os.kill(rank.pid, signal.SIGUSR1)
            elif order:
                jobs.send_bytes(order)
        except (EOFError, ConnectionError):
            break
    rank.join(POLL_S)
    launcher.send(wire.Ended(rank.exitcode))
    while launcher.poll(None) and launcher.recv_bytes() != wire.STOP:
        pass


def _serve(launcher: Connection, probes: Connection) -> None:
    """Joins the other ranks, and then runs one job after another."""
    group = ConnectedGroup(launcher)
    package, hardware = launcher.recv()
    backend = load_backend(package)
    try:
        launcher.send(backend.join_ranks(hardware))
    except Exception as error:
        group.report(Status.ERROR, str(error) if isinstance(error, InputError) else describe(error))
        raise
    gc.freeze()  # or each collection between rows walks all that was imported
    threading.Thread(target=_answer, args=(probes, backend.count_progress), daemon=True).start()
    while True:
        log_to(reachable(launcher.recv()))
        with noting_imports():  # Unpickling can import a user's module.
            function, arguments = launcher.recv()
        function(launcher.send, *arguments, group=group)
        backend.forget_job()


def _answer(probes: Connection, count_progress: Callable[[], tuple[int, ...]]) -> NoReturn:
    while True:
        probes.recv()
        probes.send(wire.Progress(count_progress()))


if __name__ == "__main__":
    main((sys.argv[1], int(sys.argv[2])), Path(sys.argv[3]))
