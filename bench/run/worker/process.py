"""Gives each process of a launch its environment and log, and ends it with the launcher."""

import faulthandler
import fcntl
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_BEFORE_IMPORTS = dict(os.environ)  # The workers' parent imports this module before a framework.


def set_environment(environment: Mapping[str, str]) -> None:
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


def with_imports_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Adds what this process's imports have set, as JAX sets a TPU's flags; they do not run again.

    A variable that the launcher has changed since then keeps the launcher's value.
    """
    return dict(environment) | {
        name: value
        for name, value in os.environ.items()
        if environment.get(name) == _BEFORE_IMPORTS.get(name)
    }


def run_detached(lifeline: int, log: Path, task: Callable[[], None]) -> NoReturn:
    """Runs `task` in a new process group, which dies when `lifeline` closes, and then exits."""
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
    """Also kills the process itself, in case it has yet to make its group."""
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def reachable(log: Path) -> Path:
    """A node that does not share the launch's folder prints what it would log."""
    return log if log.exists() else Path("/dev/stderr")
