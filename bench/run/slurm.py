"""A launch's points as arrays of Slurm jobs."""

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
from bench.report.load import each_result
from bench.run import store
from bench.run.compose import compose_config
from bench.run.plan import Planned
from bench.run.progress import describe_row, say
from bench.run.runner import Assignment
from bench.run.slurm_array import Endings, run_array
from bench.run.slurm_job import Mailbox, Order, SlurmJob
from bench.run.survey import Question, Survey

MAX_ARRAY_JOBS = 1000  # within Slurm's default MaxArraySize
OWN_REFERENCE = re.compile(r"\$\{(?!hydra\.|hardware\.(slurm|nnodes))")


class Cluster:
    def __init__(
        self,
        plan: Sequence[Planned],
        folder: Path,
        provenance: dict[str, Any],
        config_dir: Path | None,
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
        self._provenance, self._config_dir = provenance, config_dir
        self._arrays = self._ended = 0
        self._surveys: dict[Question, Survey] = {}

    def survey(self, question: Question) -> Survey:
        """By a job of its own, since a login node cannot tell."""
        if question not in self._surveys:
            say("Asking Slurm for a job, to learn which device and versions it gets.")
            planned = next(found for found in self._plan if Question.of(found.point) == question)
            (ending,) = self._submit([(planned, question)])
            if isinstance(ending.reply, str):
                raise InputError(f"{ending.reply}. Log: {store.short_path(ending.log)}")
            self._surveys[question] = ending.reply
        return self._surveys[question]

    def run(self, assignments: Sequence[Assignment], unfinished: list[str]) -> None:
        """Adds to `unfinished` a line for each point that did not finish."""
        for batch in _batches(assignments):
            try:
                unfinished.extend(self._run_batch(batch, len(assignments)))
            except InputError as refusal:
                if not self._ended:
                    raise
                unfinished.extend(f"Unfinished: {found.label}: {refusal}" for found in batch)

    def _run_batch(self, batch: Sequence[Assignment], total: int) -> Iterator[str]:
        with closing(self._submit([(found.planned, found) for found in batch])) as endings:
            for ending in endings:
                self._ended += 1
                assignment = batch[ending.index]
                say(f"[{self._ended}/{total}] {assignment.label}")
                folders = store.point_folders(self._folder, assignment.number)
                for _, result in each_result(folders, warn):
                    for outcome in result.implementations.values():
                        say(f"  {describe_row(outcome, assignment.planned.point)}")
                if isinstance(ending.reply, str):
                    say(f"  unfinished: {ending.reply}")
                    log = store.short_path(ending.log)
                    yield f"Unfinished: {assignment.label}: {ending.reply}. Log: {log}"

    def _submit(self, jobs: Sequence[tuple[Planned, Order]]) -> Endings:
        self._arrays += 1
        mailbox = Mailbox(self._folder / "slurm" / f"array{self._arrays}")
        for index, (_, order) in enumerate(jobs):
            mailbox.put_order(index, order)
        job = SlurmJob(mailbox, self._folder, self._provenance, self._config_dir)
        return run_array(job, [planned.overrides for planned, _ in jobs])


def _launcher_config(planned: Planned) -> DictConfig:
    launcher: DictConfig = compose_config(planned.overrides, with_hydra=True).hydra.launcher
    return launcher


def _referred_keys(planned: Planned) -> list[str]:
    """The launcher's settings that a user has made depend on the point."""
    settings = cast(dict[str, Any], OmegaConf.to_container(_launcher_config(planned)))
    return [key for key, value in settings.items() if OWN_REFERENCE.search(str(value))]


def _batches(assignments: Sequence[Assignment]) -> Iterator[list[Assignment]]:
    """The jobs of an array ask for the same resources."""
    by_request: dict[str, list[Assignment]] = {}
    keys = _referred_keys(assignments[0].planned) if assignments else []
    for assignment in assignments:
        hardware = assignment.planned.point.hardware
        request = [hardware.slurm, hardware.nnodes]
        if keys:  # composing is slow
            launcher = _launcher_config(assignment.planned)
            request += [launcher[key] for key in keys]
        by_request.setdefault(repr(request), []).append(assignment)
    for group in by_request.values():
        for start in range(0, len(group), MAX_ARRAY_JOBS):
            yield group[start : start + MAX_ARRAY_JOBS]
