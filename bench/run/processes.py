"""Worker processes: quick to start, easy to end, and never outliving the launcher."""

import faulthandler
import fcntl
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

Send = Callable[[Any], None]

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOAD = ("hydra.utils", "scipy.stats", "bench.run.trial")
STACK_DUMP_S = 0.3
EXIT_GRACE_S = 5


class WorkerDied(Exception):
    """The message says how."""


class Worker:
    def __init__(self, process: BaseProcess, messages: Connection) -> None:
        self._process, self._messages = process, messages

    def receive(self, timeout_s: float) -> Any:
        """The next message; raises TimeoutError or WorkerDied."""
        # The sentinel too, because the worker's own children can keep the pipe open.
        if not wait([self._messages, self._process.sentinel], timeout_s):
            assert self._process.pid
            os.kill(self._process.pid, signal.SIGUSR1)  # it logs where it hangs
            self._process.join(STACK_DUMP_S)
            raise TimeoutError
        with suppress(EOFError, OSError):
            if self._messages.poll():
                return self._messages.recv()
        self._process.join(EXIT_GRACE_S)
        raise WorkerDied(_describe_exit(self._process.exitcode))


@contextmanager
def start_worker(
    backend: str, log: Path, task: Callable[..., None], *arguments: object
) -> Iterator[Worker]:
    """Runs `task(send, *arguments)`. On exit, the worker and all that it started are ended."""
    _start_server(backend)
    messages, sender = _CONTEXT.Pipe(duplex=False)
    lifeline, held = _CONTEXT.Pipe(duplex=False)
    given = (sender, lifeline, log, dict(os.environ), task, arguments)
    process = _CONTEXT.Process(target=_serve, args=given)
    with messages, held:
        with sender, lifeline:
            process.start()
        assert process.pid
        try:
            yield Worker(process, messages)
        finally:
            process.kill()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _start_server(backend: str) -> None:
    """Workers fork from a process that has imported the framework but not touched the device."""
    package = import_module(backend)
    os.environ.update(package.PRELOAD_ENV)
    _CONTEXT.set_forkserver_preload([*_PRELOAD, *package.PRELOAD])
    # Inherited, so that Ctrl-C during the server's imports prints no traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    environment = dict(os.environ)
    os.environ["PYTHONSAFEPATH"] = "1"  # or a user's bench.py in the current folder would be run
    try:
        forkserver.ensure_running()
    finally:
        _set_environment(environment)
        signal.signal(signal.SIGINT, handler)


def _set_environment(environment: dict[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def _serve(
    sender: Connection,
    lifeline: Connection,
    log: Path,
    environment: dict[str, str],
    task: Callable[..., None],
    arguments: tuple[object, ...],
) -> None:
    os.setsid()
    # When the launcher's end closes, the kernel sends the group SIGIO, which is fatal: this
    # works even if the launcher was killed and the worker is stuck in a driver.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if lifeline.poll():
        os._exit(1)

    _set_environment(environment)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    multiprocessing.set_start_method(None, force=True)  # libraries expect a fresh process's
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    code = 1
    try:
        task(sender.send, *arguments)
        code = 0
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
    finally:
        os._exit(code)  # a normal exit would wait for threads that an implementation left


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "the worker closed its pipe"
    if code >= 0:
        return f"the worker exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " (as by the out-of-memory killer)" if -code == signal.SIGKILL else ""
    return f"the worker was killed by {name}{hint}"
