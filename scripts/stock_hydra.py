"""The same check and timing as rlsweep's, as a stock Hydra app: all points in one process."""

import gc
import os
import tempfile
import time
from pathlib import Path

import hydra
from omegaconf import DictConfig

from bench.core.result import Outcome, Status
from bench.run.entries import select_entries
from bench.run.messages import Finished, Job
from bench.run.plan.compose import CONF_DIR, CONFIG_NAME, HYDRA_VERSION, to_point
from bench.run.plan.hydra_jobs import name_launch_folder
from bench.run.worker.job import run_job


@hydra.main(str(CONF_DIR), CONFIG_NAME, HYDRA_VERSION)
def run_point(config: DictConfig) -> None:
    print("[point]", flush=True)
    point = to_point(config)
    entries = select_entries(point.workload.implementations, point.only)
    outcomes = {entry.name: Outcome(entry.name, entry.config, "", {}) for entry in entries}
    messages: list[object] = []
    started_s = time.perf_counter()
    run_job(messages.append, Job(point, entries, outcomes, False, Path(os.devnull)))
    print("work_s", time.perf_counter() - started_s, flush=True)
    gc.collect()
    gc.freeze()  # as rlsweep does after the imports, or collections are slow
    statuses = [found.outcome.status for found in messages if isinstance(found, Finished)]
    if statuses != [Status.OK] * len(entries):
        raise RuntimeError(f"not all rows are ok: {statuses}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        name_launch_folder(Path(folder))
        run_point()
