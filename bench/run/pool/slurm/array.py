"""Submits one array of jobs through hydra-submitit-launcher, and watches it to its end.

That launcher raises at the first job that fails, cancels nothing, and without Slurm's accounting
waits for ever on a job that was killed. So it runs in a worker, and the queue is read from here.
"""

import signal
import subprocess
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from submitit.core.utils import FailedJobError, JobPaths, UncompletedJobError

from bench.core.command import warn
from bench.core.errors import InputError, describe
from bench.run.messages import Send
from bench.run.plan.compose import composing
from bench.run.plan.hydra_jobs import job_overrides, make_launcher, master_config
from bench.run.pool.forked import ForkedWorker, same_imports, start_worker
from bench.run.pool.interface import WorkerDied
from bench.run.pool.slurm.job import Mailbox, SlurmJob

SUBMIT_LOG = "submit.log"
# From Slurm 22.05 to 23.02, srun does not inherit the job's --cpus-per-task.
PASS_CPUS_ON = '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"'
REPLY_POLL_S = 0.5
QUEUE_POLL_S = (1, 30)  # at first, and at most: the controller is shared
# How long an ended job may stay silent: it may be requeued, or its reply be slow to show on NFS.
GRACE_S, COMPLETED_GRACE_S = 3, 90
GONE = "no longer listed"
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT", GONE,
}  # fmt: skip


@dataclass(frozen=True)
class Ending:
    index: int
    reply: Any  # a text if the job failed
    log: Path


Endings = Generator[Ending, None, None]


def run_array(job: SlurmJob, overrides: Sequence[Sequence[str]]) -> Endings:
    """Yields each job's end as it comes. If it is left early, the jobs are cancelled."""
    log = job.mailbox.folder / SUBMIT_LOG
    with start_worker(None, same_imports(), log, _submit, job, overrides) as submitter:
        name, log_folder = _hear_from(submitter, log)
        queue = _Queue(name, log_folder, len(overrides))
        try:
            while queue.pending:
                if submitter.has_news(REPLY_POLL_S):
                    _hear_from(submitter, log)
                    queue.is_submitted = True
                yield from queue.endings(job.mailbox, log)
        finally:
            if queue.pending:
                submitter.kill()  # first, so that it submits nothing more
                queue.cancel()


class _Queue:
    def __init__(self, name: str, log_folder: str, count: int) -> None:
        self._name, self._log_folder = name, log_folder
        self.pending = set(range(count))
        self.is_submitted = False
        self._started_s = self._next_poll_s = time.monotonic()
        self._ids: dict[int, str] = {}
        self._ended: dict[int, tuple[str, float]] = {}  # the state, and since when

    def endings(self, mailbox: Mailbox, fallback_log: Path) -> Iterator[Ending]:
        replied = mailbox.replied() & self.pending
        lost = self._poll() if time.monotonic() >= self._next_poll_s else {}
        for index in sorted(replied | lost.keys()):
            self.pending.remove(index)
            job_id = self._ids.get(index)
            log = JobPaths(self._log_folder, job_id).stdout if job_id else fallback_log
            reply = mailbox.reply(index) if index in replied else f"its job is {lost[index]}"
            yield Ending(index, reply, log)

    def cancel(self) -> None:
        done = _slurm("scancel", f"--name={self._name}")
        if done.returncode:
            warn(f"the jobs named {self._name} were not cancelled: {done.stderr.strip()}")

    def _poll(self) -> dict[int, str]:
        """Returns the jobs that ended a while ago, with their states."""
        now, (first, most) = time.monotonic(), QUEUE_POLL_S
        self._next_poll_s = now + min(first + (now - self._started_s) / 20, most)
        options = ("--noheader", "--array", "--states=all", "--format=%i %T")
        done = _slurm("squeue", f"--name={self._name}", *options)
        states = {}
        for job_id, state, *_ in map(str.split, done.stdout.splitlines()):
            index = int(job_id.partition("_")[2] or 0)
            self._ids[index], states[index] = job_id, state
        self.is_submitted |= bool(states)
        if done.returncode or not self.is_submitted:  # a busy controller is asked again
            return {}
        self._ended = {
            index: self._ended.get(index, (state, now))
            for index in self.pending
            if (state := states.get(index, GONE)) in ENDED
        }
        return {
            index: state
            for index, (state, since_s) in self._ended.items()
            if now - since_s > (COMPLETED_GRACE_S if state == "COMPLETED" else GRACE_S)
        }


def _slurm(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)


def _submit(send: Send, job: SlurmJob, overrides: Sequence[Sequence[str]]) -> None:
    """Sends the jobs' name and log folder; later an error, or None if it has stopped waiting."""
    try:
        with composing(job.config_dir):
            config = master_config(overrides[0], job.launch_folder)
            settings = config.hydra.launcher
            _yield_to_rivals(settings)
            settings.setup = [PASS_CPUS_ON, *(settings.setup or ())]
            # Unique, because the launcher tells no one its jobs' ids.
            settings.name = f"{settings.name}_{job.launch_folder.name}_{job.mailbox.folder.name}"
            launcher = make_launcher(config, job)
            send((settings.name, settings.submitit_folder))
            launcher.launch([job_overrides(point) for point in overrides], 0)
        send(None)
    except (FailedJobError, UncompletedJobError) as error:
        is_refusal = isinstance(error.__cause__, subprocess.CalledProcessError)
        send(_refusal(" ".join(str(error).split())) if is_refusal else None)
    except Exception as error:
        send(_refusal(describe(error)))
    signal.pause()  # its end would read as a crash


def _yield_to_rivals(settings: DictConfig) -> None:
    """sbatch refuses one resource asked for in two ways, so `hardware.slurm` gives way."""
    rivals = {
        "mem_gb": settings.mem_per_cpu or settings.mem_per_gpu,
        "cpus_per_task": settings.cpus_per_gpu,
        "gpus_per_node": settings.gpus_per_task or "gpu" in (settings.gres or ""),
    }
    for key, rival in rivals.items():
        if rival and OmegaConf.is_interpolation(settings, key):
            settings[key] = None


def _hear_from(submitter: ForkedWorker, log: Path) -> Any:
    try:
        message = submitter.receive(None)
    except WorkerDied as death:
        raise _refusal(f"{death}. Log: {log}") from None
    if isinstance(message, InputError):
        raise message
    return message


def _refusal(cause: str) -> InputError:
    return InputError(f"hydra/launcher=slurm: {cause}")
