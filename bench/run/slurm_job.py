"""What runs inside a Slurm job, and the files through which the launcher talks to it."""

import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from bench.core.command import stopping_on_sigterm
from bench.core.errors import InputError, describe
from bench.core.files import write_atomically
from bench.run.compose import allow_imports_from
from bench.run.lanes import open_lanes
from bench.run.progress import Progress, say
from bench.run.runner import Assignment, Runner
from bench.run.survey import Question, survey

Order = Assignment | Question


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

    def put_reply(self, index: int, reply: object) -> None:
        write_atomically(self.folder / f"{index}.reply", pickle.dumps(reply))

    def replied(self) -> set[int]:
        return {int(file.stem) for file in self.folder.glob("*.reply")}

    def reply(self, index: int) -> Any:
        """A Survey, None for a finished point, or a text on why the job failed."""
        return pickle.loads((self.folder / f"{index}.reply").read_bytes())


@dataclass(frozen=True)
class SlurmJob:
    """The function that Hydra runs on the compute node."""

    mailbox: Mailbox
    launch_folder: Path
    provenance: dict[str, Any]
    config_dir: Path | None

    def __call__(self, config: DictConfig) -> None:
        index = HydraConfig.get().job.num
        allow_imports_from(self.config_dir)  # and the launcher's folder, where Slurm starts it
        try:
            # submitit ignores SIGTERM, and a cancelled job would blame its dying workers.
            with stopping_on_sigterm():
                reply = self._carry_out(self.mailbox.order(index))
        except submitit.core.utils.UncompletedJobError:
            reply = "it reached hydra.launcher.timeout_min"
        except Exception as error:
            reply = str(error) if isinstance(error, InputError) else describe(error)
            say(reply)
        self.mailbox.put_reply(index, reply)

    def _carry_out(self, order: Order) -> object:
        if isinstance(order, Question):
            return survey(order, None)
        survey(Question.of(order.planned.point), None)  # from the main thread
        provenance = self.provenance | {"slurm_job": submitit.JobEnvironment().job_id}
        progress = Progress(None, sum(map(bool, order.runs)), 1)
        with open_lanes([None]) as lanes:
            lanes.run(partial(Runner(self.launch_folder, provenance, progress).run, order))
        return None
