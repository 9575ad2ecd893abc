"""Runs a launch's points as arrays of Slurm jobs."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from bench.core.command import warn
from bench.core.errors import InputError
from bench.core.hardware import ALL_GPUS
from bench.core.point import Point
from bench.report.load import each_result
from bench.run.messages import DeviceInfo, DeviceQuery
from bench.run.output import store
from bench.run.output.progress import describe_row, say
from bench.run.plan import Planned
from bench.run.plan.backlog import Backlog
from bench.run.plan.compose import compose_config
from bench.run.plan.hydra_jobs import calling_back, master_config
from bench.run.plan.tasks import Task
from bench.run.pool.interface import RunTask
from bench.run.pool.slurm.array import Endings, run_array
from bench.run.pool.slurm.job import Mailbox, Order, SlurmJob

MAX_ARRAY_JOBS = 1000  # within Slurm's default MaxArraySize
OWN_REFERENCE = re.compile(r"\$\{(?!hydra\.|hardware\.(slurm|nnodes))")


class SlurmPool:
    slots: int | None = None

    def __init__(
        self, plan: Sequence[Planned], folder: Path, config_dir: Path | None, asks_device: bool
    ) -> None:
        if plan[0].point.hardware.devices is not None:
            raise InputError("hardware.devices: is for this machine; Slurm gives each job its GPU")
        if any(p.point.hardware.launcher and not p.point.hardware.world_size for p in plan):
            raise InputError("hardware.world_size: give one, so that Slurm knows what to allocate")
        if any(ALL_GPUS in (p.point.hardware.mesh or ()) for p in plan):
            raise InputError("hardware.mesh: give both sizes, so that Slurm knows what to allocate")
        if not all(map(shutil.which, ("sbatch", "srun", "squeue", "scancel"))):
            raise InputError("hydra/launcher=slurm: finds no sbatch; launch from a login node")
        self._plan, self._folder = plan, folder
        self._config_dir, self._asks_device = config_dir, asks_device
        self._arrays = self._ended = 0
        self._devices: dict[DeviceQuery, DeviceInfo] = {}

    def device_info(self, point: Point) -> DeviceInfo:
        """A login node cannot tell, so this takes a job, which only resuming is worth."""
        query = DeviceQuery.of(point)
        if not self._asks_device:
            return DeviceInfo.unknown(query, "Slurm has not yet chosen a node")
        if query not in self._devices:
            say("Asking Slurm for a job, to learn which device and versions it gets.")
            planned = next(found for found in self._plan if found.point is point)
            (ending,) = self._submit([(planned, query)])
            if isinstance(ending.reply, str):
                raise InputError(f"{ending.reply}. Log: {store.short_path(ending.log)}")
            self._devices[query] = ending.reply
        return self._devices[query]

    def run(self, backlog: Backlog, run_task: RunTask) -> Iterator[str]:
        with calling_back(master_config(self._plan[0].overrides, self._folder)):
            for batch in _batches(backlog.tasks):
                try:
                    yield from self._run_batch(batch, run_task, len(backlog.tasks))
                except InputError as refusal:
                    if not self._ended:
                        raise
                    yield from (f"Unfinished: {task.label}: {refusal}" for task in batch)

    def _run_batch(self, batch: Sequence[Task], run_task: RunTask, total: int) -> Iterator[str]:
        with closing(self._submit([(task.planned, (run_task, task)) for task in batch])) as endings:
            for ending in endings:
                self._ended += 1
                task = batch[ending.index]
                say(f"[{self._ended}/{total}] {task.label}")
                folders = store.point_folders(self._folder, task.number)
                for _, result in each_result(folders, warn):
                    for outcome in result.implementations.values():
                        say(f"  {describe_row(outcome, task.point)}")
                if isinstance(ending.reply, str):
                    say(f"  unfinished: {ending.reply}")
                    log = store.short_path(ending.log)
                    yield f"Unfinished: {task.label}: {ending.reply}. Log: {log}"

    def _submit(self, jobs: Sequence[tuple[Planned, Order]]) -> Endings:
        self._arrays += 1
        mailbox = Mailbox(self._folder / "slurm" / f"array{self._arrays}")
        for index, (_, order) in enumerate(jobs):
            mailbox.put_order(index, order)
        job = SlurmJob(mailbox, self._folder, self._config_dir)
        return run_array(job, [planned.overrides for planned, _ in jobs])


def _launcher_config(planned: Planned) -> DictConfig:
    launcher: DictConfig = compose_config(planned.overrides, with_hydra=True).hydra.launcher
    return launcher


def _referred_keys(planned: Planned) -> list[str]:
    """Returns the launcher's settings that a user has made depend on the point."""
    settings = cast(dict[str, Any], OmegaConf.to_container(_launcher_config(planned)))
    return [key for key, value in settings.items() if OWN_REFERENCE.search(str(value))]


def _batches(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Groups the tasks, since the jobs of an array must ask for the same resources."""
    by_request: dict[str, list[Task]] = {}
    keys = _referred_keys(tasks[0].planned) if tasks else []
    for task in tasks:
        hardware = task.planned.point.hardware
        request = [hardware.slurm, hardware.nnodes]
        if keys:  # composing is slow
            launcher = _launcher_config(task.planned)
            request += [launcher[key] for key in keys]
        by_request.setdefault(repr(request), []).append(task)
    for group in by_request.values():
        for start in range(0, len(group), MAX_ARRAY_JOBS):
            yield group[start : start + MAX_ARRAY_JOBS]
