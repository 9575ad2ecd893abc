"""Starts the ranks of a distributed point, and hands them its jobs."""

import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.core.backend import load_backend
from bench.core.hardware import TORCHRUN, HardwareConfig
from bench.run.pool.clock import awake_s
from bench.run.pool.forked import RELEASE_LIMIT_S, wait_for
from bench.run.pool.interface import WorkerDied
from bench.run.pool.ranks.lockstep import Lockstep
from bench.run.pool.ranks.nodes import POLL_S, Nodes
from bench.run.pool.ranks.torchrun import RankOrder
from bench.run.worker import wire
from bench.run.worker.group import name_ranks

START_LIMIT_S = 600


class RankWorkers:
    """Starting ranks is slow, so the same ones serve point after point until one fails."""

    def __init__(
        self,
        backend: str,
        hardware: HardwareConfig,
        environment: Mapping[str, str],
        nodes: Nodes,
        stop: Connection,
    ) -> None:
        self._backend, self._hardware, self._nodes, self._stop = backend, hardware, nodes, stop
        self._environment = dict(environment.items() - nodes.environment.items())
        self._connections: list[Connection] = []
        self._cleanup = ExitStack()
        self.topology: dict[str, Any] | None = None

    @contextmanager
    def start(
        self, log: Path, function: Callable[..., None], *arguments: object
    ) -> Iterator[Lockstep]:
        lockstep = None
        try:
            if wait_for(self._connections, self._stop, 0):  # an idle rank is silent unless dead
                self.close()
            if not self._connections:
                self._open(log)
            lockstep = Lockstep(self._connections, self._stop)
            lockstep.tell(log)
            lockstep.tell((function, arguments))
            yield lockstep
        finally:
            if not (lockstep and lockstep.ended_together) or load_backend(self._backend).ISOLATES:
                self.close()

    def close(self) -> None:
        """Returns when every rank has given up its device."""
        connections, self._connections = self._connections, []
        with self._cleanup:
            for connection in connections:
                with suppress(OSError):
                    connection.send_bytes(wire.STOP)
            deadline_s = awake_s() + RELEASE_LIMIT_S
            for connection in connections:
                with connection, suppress(EOFError, OSError):
                    while wait_for([connection], None, deadline_s - awake_s()):
                        connection.recv_bytes()

    release = close  # Even idle ranks hold their devices.

    def _open(self, log: Path) -> None:
        hardware, host = self._hardware, self._nodes.host
        with wire.listen((host, 0)) as listener:
            with wire.listen((host, 0)) as placeholder:
                free_port = placeholder.getsockname()[1]
            shape = (hardware.nnodes, hardware.ranks_per_node)
            address, uses_torchrun = listener.getsockname()[:2], hardware.launcher == TORCHRUN
            order = RankOrder(*shape, address, free_port, self._environment, log, uses_torchrun)
            self._admit(listener, self._cleanup.enter_context(self._nodes.running(order)))
        lockstep = Lockstep(self._connections, self._stop)
        lockstep.tell((self._backend, hardware))
        try:
            self.topology = lockstep.receive(START_LIMIT_S)
        except TimeoutError as error:
            raise WorkerDied(f"{error}: did not join in {START_LIMIT_S} s") from None
        except WorkerDied as death:
            raise WorkerDied(lockstep.failure or str(death)) from None

    def _admit(self, listener: socket.socket, require_agents: Callable[[], None]) -> None:
        world_size, by_rank = self._hardware.ranks, dict[int, Connection]()
        deadline_s = awake_s() + START_LIMIT_S
        try:
            while missing := [rank for rank in range(world_size) if rank not in by_rank]:
                if awake_s() > deadline_s:
                    late = name_ranks(missing, world_size)
                    raise WorkerDied(f"{late}: did not start in {START_LIMIT_S} s")
                if not wait_for([listener], self._stop, POLL_S):
                    require_agents()
                elif caller := wire.accept(listener, self._nodes.secret):
                    connection, rank = caller
                    by_rank[rank] = connection
        finally:
            self._connections = [by_rank[rank] for rank in sorted(by_rank)]
