"""A process that does the workers' imports once, and forks a fresh worker on each request."""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import NoReturn

from hydra.utils import get_object

from bench.core.errors import describe
from bench.run.processes import run_detached, set_environment


def run_nursery(
    control: Connection,
    lifeline: Connection,
    log: Path,
    environment: Mapping[str, str],
    backend: str | None,
    targets: Sequence[str],
) -> NoReturn:
    """Answers each target with whether workers can still be forked, then serves requests."""

    def serve() -> None:
        set_environment(environment)
        for module in import_module(backend).PRELOAD if backend else ():
            with suppress(ImportError):  # a worker will say so
                import_module(module)
        for target in targets:
            assert backend
            control.send(_preload(backend, target))
        gc.freeze()  # or each collection in a worker walks, and copies, all that was imported
        with suppress(EOFError):
            while True:
                _fork_worker(control, lifeline)

    run_detached(lifeline.fileno(), log, serve)


def _preload(backend: str, target: str) -> bool:
    try:
        with import_module(backend).keeping_forkable():
            get_object(target)
        if threading.active_count() > 1:
            raise RuntimeError("it started a thread, which a fork would lose")
    except Exception as error:
        print(f"--- each worker will import {target} for itself: {describe(error)}")
        return False
    return True


def _fork_worker(control: Connection, own_lifeline: Connection) -> None:
    log, request = control.recv()
    messages, lifeline = recv_handle(control), recv_handle(control)
    pid = os.fork()
    if pid == 0:
        control.close()
        own_lifeline.close()
        run_detached(lifeline, log, partial(_run_task, messages, request))
    os.close(messages)
    os.close(lifeline)
    control.send(pid)
    control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _run_task(messages: int, request: bytes) -> None:
    # Unpickled here, since that can import a user's module.
    task: Callable[..., None]
    task, arguments = pickle.loads(request)
    task(Connection(messages, readable=False).send, *arguments)
