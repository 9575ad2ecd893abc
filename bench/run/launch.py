"""One launch: plans what is left to do, runs each point in a pool, and stores every row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bench.core.command import EXIT_FAILED, exit_code_of
from bench.core.result import FAILURES
from bench.run.find_max import find_max
from bench.run.identity import forget_files
from bench.run.messages import Finished, Sized
from bench.run.output import store
from bench.run.output.progress import Progress, announce
from bench.run.output.provenance import launch_provenance
from bench.run.output.summary import Summary
from bench.run.plan import Planned
from bench.run.plan.backlog import make_backlog
from bench.run.plan.hydra_jobs import job_environment, master_config, uses_slurm
from bench.run.plan.resume import History
from bench.run.plan.tasks import Task
from bench.run.pool.inline import InlinePool
from bench.run.pool.interface import Pool, Workers
from bench.run.pool.local import LocalPool
from bench.run.pool.supervisor import supervise


def launch(
    plan: Sequence[Planned],
    argv: Sequence[str],
    multirun: bool,
    config_dir: Path | None,
    finish: Callable[[Summary], int] = Summary.finish,
) -> int:
    """Returns the exit code. Raises InputError if the output folder or hardware is unusable."""
    asked = plan[0].point
    forget_files()
    check_sweeps = {p.point.workload.name: p.point.workload.check_sweep for p in plan}
    with store.open_output_dir(asked) as output_dir:
        folder = store.name_launch_folder(output_dir)
        summary = Summary(folder, argv, check_sweeps, is_stored=not asked.debug)
        try:
            history = History([output_dir] if asked.resume else [])
            with _open_pool(plan, folder, multirun, config_dir, bool(history)) as pool:
                backlog = make_backlog(plan, pool.device_info, history)
                summary.earlier = backlog.earlier
                announce(backlog, pool.slots, argv)
                run = partial(run_task, folder, launch_provenance(argv))
                for line in pool.run(backlog, run):
                    summary.unfinished.append(line)
        except KeyboardInterrupt as stop:
            return summary.stop("Interrupted; the finished rows are saved.", exit_code_of(stop))
        except BrokenPipeError:
            raise
        except OSError as error:
            cause = f"unable to write in {store.short_path(folder)}: {error}"
            return summary.stop(f"error: stopped, {cause}.", EXIT_FAILED)
        return finish(summary)


def run_task(
    folder: Path, provenance: dict[str, Any], task: Task, workers: Workers, progress: Progress
) -> list[str]:
    """Takes one point from its workers to its result files, and returns the rows that failed.

    Every pool calls this.
    """
    measure = find_max if task.point.find_max else supervise
    runs, failures = task.runs(), []
    for run in runs:
        shown = progress.begin(run)
        file = store.ResultFile(folder, run, provenance)
        with closing(measure(run, workers, file.folder)) as messages:
            for message in messages:
                if isinstance(message, Sized):
                    file.resize(message)
                    continue
                try:
                    # A row is saved before it is shown, so a closed terminal cannot lose it.
                    if isinstance(message, Finished):
                        file.add(row := message.outcome, workers.topology)
                        if row.status in FAILURES and not row.known_issue:
                            failures.append(f"{row.name} ({row.status})")
                finally:
                    shown.observe(message)
        # A replicate needs fresh processes, and CUPTI's hooks would slow the next point.
        if run is not runs[-1] or (task.point.profile and task.info.device.kind == "gpu"):
            workers.release()
    return failures


@contextmanager
def _open_pool(
    plan: Sequence[Planned], folder: Path, multirun: bool, config_dir: Path | None, resumes: bool
) -> Iterator[Pool]:
    config = master_config(plan[0].overrides, folder, multirun or len(plan) > 1)
    if uses_slurm(config):
        from bench.run.pool.slurm.pool import SlurmPool  # submitit is an extra

        yield SlurmPool(plan, folder, config_dir, asks_device=resumes)
    else:
        with job_environment(config):
            yield InlinePool() if plan[0].point.debug else LocalPool(plan, config)
