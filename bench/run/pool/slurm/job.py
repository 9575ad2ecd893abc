"""What runs inside a Slurm job, and the files through which the launcher talks to it."""

import os
import pickle
import secrets
import socket
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from bench.core.command import stopping_on_signals
from bench.core.errors import InputError, describe
from bench.core.files import write_atomically
from bench.run.messages import DeviceQuery
from bench.run.output.progress import Progress, say
from bench.run.plan.compose import allow_imports_from
from bench.run.plan.hydra_jobs import EndJob
from bench.run.plan.tasks import Task, fit_to_device, require_gpus
from bench.run.pool.clock import awake_s
from bench.run.pool.interface import RunTask
from bench.run.pool.local import open_slots
from bench.run.pool.probes import device_info
from bench.run.pool.ranks.nodes import JOIN_LIMIT_S, POLL_S, Nodes, follow, gather_nodes
from bench.run.worker.wire import Address

Order = tuple[RunTask, Task] | DeviceQuery


@dataclass(frozen=True)
class Mailbox:
    """Orders go by file, since submitit pickles one function whole for each job of an array."""

    folder: Path

    def put_order(self, index: int, order: Order) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self.folder / f"{index}.order", pickle.dumps(order))

    def order(self, index: int) -> Order:
        order: Order = pickle.loads((self.folder / f"{index}.order").read_bytes())
        return order

    def put_invitation(self, index: int, secret: str, address: Address) -> None:
        write_atomically(self._invitation(index), pickle.dumps((address, secret)), mode=0o600)

    def await_invitation(self, index: int) -> tuple[Address, str] | None:
        """Waits for the first node's address and secret. Returns None if it needs no others."""
        deadline_s = awake_s() + JOIN_LIMIT_S
        while index not in self.replied() and awake_s() < deadline_s:
            if self._invitation(index).exists():
                address, secret = pickle.loads(self._invitation(index).read_bytes())
                return address, secret
            time.sleep(POLL_S)
        return None

    def _invitation(self, index: int) -> Path:
        return self.folder / f"{index}.{os.environ.get('SLURM_RESTART_COUNT', 0)}.invitation"

    def put_reply(self, index: int, reply: object) -> None:
        write_atomically(self.folder / f"{index}.reply", pickle.dumps(reply))

    def replied(self) -> set[int]:
        return {int(file.stem) for file in self.folder.glob("*.reply")}

    def reply(self, index: int) -> Any:
        """Returns a DeviceInfo, None for a finished point, or a text on why the job failed."""
        return pickle.loads((self.folder / f"{index}.reply").read_bytes())


@dataclass(frozen=True)
class SlurmJob:
    """The function that Hydra runs on each of a job's nodes."""

    mailbox: Mailbox
    launch_folder: Path
    config_dir: Path | None

    def __call__(self, config: DictConfig) -> None:
        index = HydraConfig.get().job.num
        allow_imports_from(self.config_dir)  # and the launcher's folder, where Slurm starts it
        if node := submitit.JobEnvironment().global_rank:
            with stopping_on_signals():
                if invitation := self.mailbox.await_invitation(index):
                    follow(node, *invitation)
            return
        errors: list[BaseException | None] = []
        try:
            # submitit ignores SIGTERM, and a cancelled job would blame its dying workers.
            with stopping_on_signals():
                reply = self._carry_out(index, errors.append)
        except submitit.core.utils.UncompletedJobError:
            reply = "it reached hydra.launcher.timeout_min"
        except Exception as error:
            reply = str(error) if isinstance(error, InputError) else describe(error)
            say(reply)
        self.mailbox.put_reply(index, reply)
        # Hydra catches these, and tells its callbacks that the job failed.
        if isinstance(reply, str):
            raise RuntimeError(reply)
        for failure in filter(None, errors):
            raise failure

    def _carry_out(self, index: int, end_job: EndJob) -> object:
        order = self.mailbox.order(index)
        if isinstance(order, DeviceQuery):
            return device_info(order, None)
        run_task, task = order
        # Only now is the device known, and with it what can run.
        info = device_info(DeviceQuery.of(task.planned.point), None)
        require_gpus(task.planned.point, info)
        task = replace(
            fit_to_device(task.planned, info),
            number=task.number,
            label=task.label,
            finished=task.finished,
            placement={"slurm_job": submitit.JobEnvironment().job_id},
        )
        gathering = self._gathering(index, task.point.hardware.nnodes)
        with gathering as nodes, open_slots([None], nodes) as slots:
            slots.submit(run_task, task, Progress(None, len(task.runs()), 1), end_job)
        return None

    def _gathering(self, index: int, count: int) -> AbstractContextManager[Nodes]:
        if count == 1:
            return nullcontext(Nodes())
        secret = secrets.token_hex()
        invite = partial(self.mailbox.put_invitation, index, secret)
        return gather_nodes(count, (socket.gethostname(), 0), secret, invite)
