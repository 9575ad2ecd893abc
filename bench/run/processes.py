"""What every process of a launch shares: where it forks from, its log, and its end."""

import faulthandler
import fcntl
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing import forkserver
from pathlib import Path
from typing import NoReturn

CONTEXT = multiprocessing.get_context("forkserver")
_PRELOAD = ("hydra.utils", "scipy.special", "bench.run.nursery", "bench.run.trial")


def start_server(backend: str | None) -> None:
    """A process that has imported the framework but not touched the device. Main thread only."""
    preload = list(_PRELOAD)
    if backend:
        package = import_module(backend)
        os.environ.update(package.PRELOAD_ENV)
        preload += package.PRELOAD
    CONTEXT.set_forkserver_preload(preload)
    # Inherited, so that Ctrl-C during the server's imports prints no traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    environment = dict(os.environ)
    os.environ["PYTHONSAFEPATH"] = "1"  # or a user's bench.py in the current folder would be run
    try:
        forkserver.ensure_running()
    finally:
        set_environment(environment)
        signal.signal(signal.SIGINT, handler)


def start_shared_server(backends: Collection[str]) -> None:
    """Of several frameworks it imports none, so that no worker inherits another's."""
    if len(set(backends)) > 1:
        start_server(None)


def is_isolating(backend: str) -> bool:
    return bool(getattr(import_module(backend), "ISOLATES", False))


def set_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def run_detached(lifeline: int, log: Path, task: Callable[[], None]) -> NoReturn:
    """The life of a new process: in a group of its own, which dies when `lifeline` closes."""
    code = 1
    try:
        os.setsid()
        # When the launcher's end closes, the kernel sends the group SIGIO, which is fatal: this
        # works even if the launcher was killed and this process is stuck in a driver.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with suppress(BlockingIOError):
            os.read(lifeline, 1)
            os._exit(code)  # it had closed already
        log_to(log)
        multiprocessing.set_start_method(None, force=True)  # libraries expect a fresh process's
        task()
        code = 0
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            code = error.code or 0
    finally:
        os._exit(code)  # a normal exit would wait for threads that an implementation left


def log_to(log: Path) -> None:
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.__stdout__.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)


def kill_group(pid: int) -> None:
    """The process too, in case it has yet to make its group."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "the worker closed its pipe, or its parent died"
    if code >= 0:
        return f"the worker exited with code {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = " (as by the out-of-memory killer)" if -code == signal.SIGKILL else ""
    return f"the worker was killed by {name}{hint}"
