"""Does the workers' imports once, and forks a fresh worker on each request."""

import gc
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import NoReturn

from hydra.utils import get_object

from bench.core.backend import load_backend
from bench.core.errors import describe
from bench.run.worker.global_state import Switches
from bench.run.worker.imports import imported_files, noting_imports
from bench.run.worker.process import run_detached, set_environment, with_imports_variables

Ready = Callable[[], None]


def run_fork_server(
    control: Connection,
    lifeline: Connection,
    log: Path,
    environment: Mapping[str, str],
    backend: str | None,
    targets: Sequence[str],
    device_kind: str | None,
) -> NoReturn:
    """Answers each target with whether workers can still be forked, then serves requests."""

    def serve() -> None:
        set_environment(with_imports_variables(environment))
        with noting_imports():
            for module in load_backend(backend).PRELOAD if backend else ():
                with suppress(ImportError):  # a worker will say so
                    import_module(module)
            for target in targets:
                assert backend
                control.send(_preload(backend, target))
        gc.freeze()  # or each collection in a worker walks, and copies, all that was imported
        with suppress(EOFError):
            _serve(control, lifeline, partial(_get_ready, backend, device_kind))

    run_detached(lifeline.fileno(), log, serve)


def _preload(backend: str, target: str) -> bool:
    try:
        package = load_backend(backend)
        switches = Switches(package)
        with switches.importing(target, target), package.keeping_forkable():
            get_object(target)
        imported_files([target, backend])  # It takes their digests, before anyone can edit them.
        if switches.are_stuck:
            raise RuntimeError("it changes a global switch that cannot be put back")
        if threading.active_count() > 1:
            raise RuntimeError("it started a thread, which a fork would lose")
    except Exception as error:
        print(f"--- each worker will import {target} for itself: {describe(error)}")
        return False
    return True


def _get_ready(backend: str | None, device_kind: str | None) -> None:
    if backend and device_kind:
        load_backend(backend).start_driver(device_kind)


def _serve(control: Connection, own_lifeline: Connection, get_ready: Ready) -> NoReturn:
    fork = partial(_Standby, [control, own_lifeline], get_ready)
    standby = fork([])
    while True:
        order, messages, lifeline = control.recv(), recv_handle(control), recv_handle(control)
        while not standby.accept(order, [messages, lifeline]):
            standby = fork([])
        os.close(messages)
        control.send(pid := standby.pid)
        standby = fork([lifeline])
        os.close(lifeline)
        control.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


class _Standby:
    """A worker forked ahead of its task. It is idle until the one before it is dismissed."""

    def __init__(self, foreign: Sequence[Connection], get_ready: Ready, earlier: list[int]) -> None:
        self._channel, theirs = Pipe()
        self.pid = os.fork()
        if self.pid:
            theirs.close()
            return
        try:
            for pipe in (*foreign, self._channel):
                pipe.close()
            for lifeline in earlier:
                wait([lifeline, theirs])
                os.close(lifeline)
            get_ready()
            with theirs:
                log, request = theirs.recv()
                messages, lifeline = recv_handle(theirs), recv_handle(theirs)
            run_detached(lifeline, log, partial(_run_request, messages, request))
        finally:
            os._exit(1)

    def accept(self, order: object, descriptors: Sequence[int]) -> bool:
        """Returns False if the worker has died while it waited."""
        with self._channel:
            try:
                self._channel.send(order)
                for descriptor in descriptors:
                    send_handle(self._channel, descriptor, self.pid)
            except ConnectionError:
                os.waitpid(self.pid, 0)
                return False
        return True


def _run_request(messages: int, request: bytes) -> None:
    function: Callable[..., None]
    with noting_imports():  # Unpickling can import a user's module, so it is done here.
        function, arguments = pickle.loads(request)
    function(Connection(messages, readable=False).send, *arguments)
