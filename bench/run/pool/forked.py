"""Forks workers that start quickly, are easy to end, and never outlive the launcher."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from bench.core.backend import load_backend
from bench.run.pool.clock import TICK_S, awake_s
from bench.run.pool.interface import Stopped, WorkerDied
from bench.run.worker.fork_server import run_fork_server
from bench.run.worker.process import kill_group, set_environment

CONTEXT = multiprocessing.get_context("forkserver")
PRELOAD = ("hydra.utils", "scipy.special", "bench.run.worker.fork_server", "bench.run.worker.job")
STACK_DUMP_S = 0.3
EXIT_GRACE_S = 5
STOP_GRACE_S = 2  # a scheduler ends a job's processes one by one, and may reach this one last
RELEASE_LIMIT_S = 60  # for a killed worker to give up its device
IMPORT_LIMIT_S = 300


def start_server(backend: str | None) -> None:
    """Starts the process that imports the framework for all workers. Needs the main thread."""
    preload = list(PRELOAD)
    if backend:
        package = load_backend(backend)
        os.environ.update(package.PRELOAD_ENV)
        preload += package.PRELOAD
    CONTEXT.set_forkserver_preload(preload)
    # The server inherits this, so that Ctrl-C during its imports prints no traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    environment = dict(os.environ)
    os.environ.update(same_imports())  # Python 3.11's server ignores the launcher's sys.path.
    try:
        forkserver.ensure_running()
    finally:
        set_environment(environment)
        signal.signal(signal.SIGINT, handler)


def same_imports() -> dict[str, str]:
    """Returns the variables with which a new Python imports the same files as this one."""
    return {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}


class ForkedWorker:
    def __init__(
        self, pid: int, messages: Connection, control: Connection, stop: Connection | None
    ) -> None:
        self._pid, self._messages, self._control, self._stop = pid, messages, control, stop
        self.exit_code: int | None = None

    def has_news(self, timeout_s: float | None) -> bool:
        # The parent's word too, because the worker's own children can keep the pipe open.
        return bool(wait_for([self._messages, self._control], self._stop, timeout_s))

    def receive(self, timeout_s: float | None) -> Any:
        """Returns the next message, or raises TimeoutError, WorkerDied or Stopped."""
        if not self.has_news(timeout_s):
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGUSR1)  # it logs where it hangs
            self._await_exit(STACK_DUMP_S)
            raise TimeoutError
        with suppress(EOFError, OSError):
            if self._messages.poll():
                return self._messages.recv()
        self._await_exit(EXIT_GRACE_S)
        raise died(self.exit_code, self._stop)

    def kill(self) -> None:
        kill_group(self._pid)

    def await_end(self) -> bool:
        """Waits after `kill`, and returns whether the worker is gone and its device free."""
        self._await_exit(RELEASE_LIMIT_S)
        return self.exit_code is not None

    def _await_exit(self, timeout_s: float) -> None:
        with suppress(EOFError, OSError):
            if self.exit_code is None and wait_for([self._control], None, timeout_s):
                self.exit_code = self._control.recv()


class ForkedWorkers:
    """Starts workers, one at a time, that find `targets` imported.

    A target whose import fails, hangs or spoils forking is left for each worker to import.
    With a `device_kind`, each starts that device's driver while it waits for its job.
    Once `stop` is readable, whatever waits raises Stopped.
    """

    topology: dict[str, Any] | None = None

    def __init__(
        self,
        backend: str | None,
        environment: Mapping[str, str],
        targets: Sequence[str] = (),
        stop: Connection | None = None,
        device_kind: str | None = None,
    ) -> None:
        self._backend, self._environment, self._stop = backend, dict(environment), stop
        self._targets, self._device_kind = list(targets), device_kind
        self._control: Connection | None = None
        self._dying: ForkedWorker | None = None
        self._cleanup = ExitStack()

    @contextmanager
    def start(
        self, log: Path, function: Callable[..., None], *arguments: object
    ) -> Iterator[ForkedWorker]:
        """On exit, the worker and all that it started are killed."""
        control = self._ready_fork_server(log)
        messages, sender = CONTEXT.Pipe(duplex=False)
        lifeline, held = CONTEXT.Pipe(duplex=False)
        request = pickle.dumps((function, arguments))
        with messages, held:
            with sender, lifeline:
                pid = self._fork(control, (log, request), [sender, lifeline])
            worker = ForkedWorker(pid, messages, control, self._stop)
            try:
                yield worker
            finally:
                worker.kill()
                self._dying = worker

    def release(self) -> None:
        """Waits for the last worker's end, which takes long enough to do other things in."""
        worker, self._dying = self._dying, None
        if worker and not worker.await_end():
            self.close()

    def close(self) -> None:
        self.release()
        self._control = None
        self._cleanup.close()

    def _fork(self, control: Connection, request: object, pipes: Sequence[Connection]) -> int:
        try:
            control.send(request)
            for pipe in pipes:
                send_handle(control, pipe.fileno(), 0)
            wait_for([control], self._stop, None)
            return int(control.recv())
        except (EOFError, OSError):
            self.close()
            wait_for([], self._stop, STOP_GRACE_S)
            raise WorkerDied("no worker could be started") from None

    def _ready_fork_server(self, log: Path) -> Connection:
        self.release()
        # An idle fork server is silent, unless it has died.
        while self._control is None or self._control.poll():
            self.close()
            control = self._start_fork_server(log)
            culprit = next((name for name in self._targets if not self._imports(control)), None)
            if culprit is None:
                self._control = control
                break
            self._targets.remove(culprit)
        return self._control

    def _start_fork_server(self, log: Path) -> Connection:
        control, theirs = CONTEXT.Pipe()
        lifeline, held = CONTEXT.Pipe(duplex=False)
        given = (theirs, lifeline, log, self._environment, self._backend, self._targets)
        process = CONTEXT.Process(target=run_fork_server, args=(*given, self._device_kind))
        for pipe in (control, held):
            self._cleanup.enter_context(pipe)
        with theirs, lifeline:
            process.start()
        assert process.pid
        self._cleanup.callback(process.join, EXIT_GRACE_S)
        self._cleanup.callback(kill_group, process.pid)
        return control

    def _imports(self, control: Connection) -> bool:
        with suppress(EOFError, OSError):
            return bool(wait_for([control], self._stop, IMPORT_LIMIT_S) and control.recv())
        return False


@contextmanager
def start_worker(
    backend: str | None,
    environment: Mapping[str, str],
    log: Path,
    function: Callable[..., None],
    *arguments: object,
) -> Iterator[ForkedWorker]:
    """Starts a single worker, with `environment` added to this process's."""
    start_server(backend)
    workers = ForkedWorkers(backend, {**os.environ, **environment})
    with closing(workers), workers.start(log, function, *arguments) as worker:
        yield worker


def died(code: int | None, stop: Connection | None, who: str = "") -> WorkerDied:
    """Describes a worker's death. Raises Stopped if a scheduler was ending the whole launch."""
    if code in (None, -signal.SIGTERM):
        wait_for([], stop, STOP_GRACE_S)
    if code is None:
        how = "closed its pipe, or its parent died"
    elif code >= 0:
        how = f"exited with code {code}"
    else:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        how = f"was killed by {name}" + " (as by the out-of-memory killer)" * (name == "SIGKILL")
    return WorkerDied(f"{who}: the worker {how}".removeprefix(": "), code)


def wait_for(pipes: Sequence[Any], stop: Connection | None, timeout_s: float | None) -> list[Any]:
    """Returns the pipes that are readable. Raises Stopped if `stop` is."""
    deadline_s = awake_s() + (math.inf if timeout_s is None else timeout_s)
    while True:
        left_s = max(0, deadline_s - awake_s())
        ready = wait([*pipes, stop] if stop else pipes, min(left_s, TICK_S))
        if stop in ready:
            raise Stopped
        if ready or not left_s:
            return ready
