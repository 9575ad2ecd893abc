"""Runs points on this machine. Each device is a slot, which runs one point at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from multiprocessing.connection import Connection

from omegaconf import DictConfig

from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.messages import DeviceInfo, DeviceQuery
from bench.run.output.progress import Progress
from bench.run.plan import Planned
from bench.run.plan.backlog import Backlog
from bench.run.plan.hydra_jobs import EndJob, calling_back, hydra_job
from bench.run.plan.tasks import Task, require_gpus
from bench.run.pool.clock import TICK_S
from bench.run.pool.forked import CONTEXT, ForkedWorkers, start_server
from bench.run.pool.interface import RunTask, Workers
from bench.run.pool.neighbours import announcing_use, devices_of
from bench.run.pool.probes import VISIBLE_DEVICES, device_info, environment_for
from bench.run.pool.ranks.nodes import Nodes, gather_for
from bench.run.pool.ranks.workers import RankWorkers

MAX_FORK_SERVERS = 3  # of a slot, for a sweep that alternates between sets of implementations


class LocalPool:
    def __init__(self, plan: Sequence[Planned], config: DictConfig) -> None:
        if len({planned.point.workload.backend for planned in plan}) > 1:
            start_server(None)  # It then imports no framework, so no worker inherits another's.
        self._config, self._gpus = config, select_gpus(plan[0].point.hardware.devices)
        self._gathering = gather_for([planned.point.hardware for planned in plan])
        self.slots: int | None = len(self._gpus)

    def device_info(self, point: Point) -> DeviceInfo:
        first, *others = (device_info(DeviceQuery.of(point), gpu) for gpu in self._gpus)
        for gpu, other in zip(self._gpus[1:], others, strict=True):
            if other.device.name != first.device.name:
                raise InputError(
                    f"hardware.devices: GPU {self._gpus[0]} is {first.device.name} and GPU {gpu} "
                    f"is {other.device.name}; their points could not be compared, so launch on "
                    "each kind"
                )
        require_gpus(point, first)
        return first

    def run(self, backlog: Backlog, run_task: RunTask) -> list[str]:
        progress = Progress(backlog.estimate_s, backlog.runs, len(self._gpus))
        with self._gathering as nodes:
            if backlog.tasks:
                with (
                    calling_back(self._config) as callbacks,
                    progress.showing(),
                    announcing_use(self._devices(backlog.tasks)),
                    open_slots(self._gpus, nodes) as slots,
                ):
                    for task in backlog.tasks:
                        with hydra_job(self._config, callbacks, task, run_task) as end_job:
                            slots.submit(run_task, task, progress, end_job)
        return []

    def _devices(self, tasks: Sequence[Task]) -> Iterator[str]:
        for task, gpu in product(tasks, self._gpus):
            yield from devices_of(task.point, device_info(DeviceQuery.of(task.planned.point), gpu))


def select_gpus(indices: Sequence[int] | None) -> list[str | None]:
    """Returns each slot's CUDA_VISIBLE_DEVICES. None leaves that variable as it is."""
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


class Slot:
    def __init__(self, gpu: str | None, nodes: Nodes, stop: Connection) -> None:
        self._gpu, self._nodes, self._stop = gpu, nodes, stop
        self._workers: dict[str, Workers] = {}

    def run(
        self, run_task: RunTask, task: Task, progress: Progress, environment: Mapping[str, str]
    ) -> list[str]:
        # GPUs of one kind differ in their measured ceilings.
        info = device_info(DeviceQuery.of(task.planned.point), self._gpu)
        task = replace(task, info=info, placement={**task.placement, "gpu": self._gpu})
        workers = self._workers_for(task, {**environment, **environment_for(self._gpu)})
        return run_task(task, workers, progress)

    def close(self) -> None:
        while self._workers:
            self._workers.popitem()[1].close()

    def _workers_for(self, task: Task, environment: Mapping[str, str]) -> Workers:
        backend, hardware = task.point.workload.backend, task.point.hardware
        targets = list(dict.fromkeys(entry.config["_target_"] for entry in task.runnable))
        ranks = hardware.launcher and (hardware.world_size, hardware.nnodes, hardware.share_device)
        key = repr((backend, hardware.device, ranks, ranks and hardware.mesh, targets, environment))
        for other in self._workers.keys() - {key}:
            self._workers[other].release()
        if key not in self._workers:
            if len(self._workers) == MAX_FORK_SERVERS:
                self._workers.pop(next(iter(self._workers))).close()
            self._workers[key] = (
                RankWorkers(backend, hardware, environment, self._nodes, self._stop)
                if hardware.launcher
                else ForkedWorkers(backend, environment, targets, self._stop, hardware.device)
            )
        return self._workers[key]


class Slots:
    """Runs points in threads, where no signal can interrupt the saving of a result."""

    def __init__(self, slots: Sequence[Slot], threads: ThreadPoolExecutor) -> None:
        self._free, self._threads = list(slots), threads
        self._busy: dict[Future[list[str]], tuple[Slot, EndJob]] = {}

    def submit(
        self, run_task: RunTask, task: Task, progress: Progress, end_job: EndJob = lambda _: None
    ) -> None:
        """Starts a task in the present environment, and returns when a slot is free again."""
        slot = self._free.pop(0)
        future = self._threads.submit(slot.run, run_task, task, progress, dict(os.environ))
        self._busy[future] = slot, end_job
        if not self._free:
            self._collect()

    def drain(self) -> None:
        while self._busy:
            self._collect()

    def abandon(self, cause: BaseException) -> None:
        for _, end_job in self._busy.values():
            end_job(cause)

    def _collect(self) -> None:
        # After a suspension, a signal may land in another thread, which does not wake this one.
        while not (done := wait(self._busy, TICK_S, FIRST_COMPLETED).done):
            pass
        for future in done:
            failures = ", ".join(future.result())
            slot, end_job = self._busy.pop(future)
            self._free.append(slot)
            end_job(RuntimeError(f"failed: {failures}") if failures else None)


@contextmanager
def open_slots(gpus: Sequence[str | None], nodes: Nodes) -> Iterator[Slots]:
    """On exit, all tasks have finished or, after an exception, have been stopped."""
    stop, running = CONTEXT.Pipe(duplex=False)
    slots = [Slot(gpu, nodes, stop) for gpu in gpus]
    threads = ThreadPoolExecutor(len(slots))
    opened = Slots(slots, threads)
    try:
        # Closing `running` makes `stop` readable, before the executor waits for its threads.
        with stop, threads, running:
            yield opened
            opened.drain()
    except BaseException as cause:
        opened.abandon(cause)
        raise
    finally:
        for slot in slots:
            slot.close()
