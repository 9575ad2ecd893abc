"""The devices of this machine as lanes, each of which runs one point at a time."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing.connection import Connection

from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.processes import CONTEXT
from bench.run.ranks.group import Ranks
from bench.run.ranks.nodes import Nodes
from bench.run.workers import Workers

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
MAX_NURSERIES = 3  # for a sweep that alternates between sets of implementations


def select_gpus(indices: Sequence[int] | None) -> list[str | None]:
    """Each lane's CUDA_VISIBLE_DEVICES; None leaves it as it is."""
    if indices is None:
        return [None]
    if (allowed := os.environ.get(VISIBLE_DEVICES)) is None:
        return [str(index) for index in indices]
    names = [name.strip() for name in allowed.split(",") if name.strip()]
    if max(indices) >= len(names):
        raise InputError(
            f"hardware.devices: has {max(indices)}, but counts from 0 within "
            f"{VISIBLE_DEVICES}={allowed}, which lists {len(names)}"
        )
    return [names[index] for index in indices]


def environment_for(gpu: str | None) -> dict[str, str]:
    return {} if gpu is None else {VISIBLE_DEVICES: gpu}


class Lane:
    def __init__(self, gpu: str | None, nodes: Nodes, stop: Connection) -> None:
        self.gpu, self._nodes, self._stop = gpu, nodes, stop
        self._environment: dict[str, str] = {}
        self._workers: dict[str, Workers | Ranks] = {}

    def adopt(self, environment: Mapping[str, str]) -> None:
        """For the next point: Hydra's `job.env_set` holds only while a job is being started."""
        self._environment = {**environment, **environment_for(self.gpu)}

    def workers(self, point: Point, targets: Sequence[str]) -> Workers | Ranks:
        """For a point that is `on_device`."""
        backend, hardware, environment = point.workload.backend, point.hardware, self._environment
        ranks = hardware.launcher and (hardware.world_size, hardware.nnodes, hardware.share_device)
        key = repr((backend, hardware.device, ranks, ranks and hardware.mesh, targets, environment))
        for other, workers in self._workers.items():
            if isinstance(workers, Workers):
                workers.settle()
            elif other != key:
                workers.close()  # even idle ranks hold their devices
        if key not in self._workers:
            if len(self._workers) == MAX_NURSERIES:
                self._workers.pop(next(iter(self._workers))).close()
            self._workers[key] = (
                Ranks(backend, hardware, environment, self._nodes, self._stop)
                if hardware.launcher
                else Workers(backend, environment, targets, self._stop, hardware.device)
            )
        return self._workers[key]

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()


class Lanes:
    """Points run in threads, where no signal can interrupt the saving of a result."""

    def __init__(self, lanes: Sequence[Lane], pool: ThreadPoolExecutor) -> None:
        self._free, self._pool = list(lanes), pool
        self._busy: dict[Future[None], Lane] = {}

    def run(self, work: Callable[[Lane], None]) -> None:
        """Starts `work`, and returns when a lane is free again: with one lane, when it is done."""
        lane = self._free.pop(0)
        lane.adopt(os.environ)
        self._busy[self._pool.submit(work, lane)] = lane
        if not self._free:
            self._collect()

    def drain(self) -> None:
        while self._busy:
            self._collect()

    def _collect(self) -> None:
        for future in wait(self._busy, return_when=FIRST_COMPLETED).done:
            self._free.append(self._busy.pop(future))
            future.result()


@contextmanager
def open_lanes(gpus: Sequence[str | None], nodes: Nodes) -> Iterator[Lanes]:
    """On exit, all work has finished or, after an exception, been stopped."""
    stop, running = CONTEXT.Pipe(duplex=False)
    lanes = [Lane(gpu, nodes, stop) for gpu in gpus]
    try:
        # Closing `running` makes `stop` readable, before the pool waits for its threads.
        with stop, ThreadPoolExecutor(len(lanes)) as pool, running:
            opened = Lanes(lanes, pool)
            yield opened
            opened.drain()
    finally:
        for lane in lanes:
            lane.close()
