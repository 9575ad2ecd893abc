"""One side's launcher. It plans like any launch, and then runs whatever it is told to.

The two sides may be different releases under different Pythons, so only plain values pass. A
text is an error.
"""

from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.core.command import run_command
from bench.core.errors import InputError
from bench.core.result import Status
from bench.report.load import read_result
from bench.run.identity import OWN_PACKAGES, locate
from bench.run.launch import run_task
from bench.run.output.progress import Progress
from bench.run.output.provenance import launch_provenance
from bench.run.plan import Planned, plan_points
from bench.run.plan.backlog import make_backlog
from bench.run.plan.compose import composing
from bench.run.plan.hydra_jobs import job_environment, master_config, uses_slurm
from bench.run.plan.resume import History
from bench.run.plan.tasks import Task
from bench.run.pool.interface import Workers
from bench.run.pool.local import LocalPool, open_slots
from bench.run.pool.neighbours import devices_of
from bench.run.pool.ranks.nodes import Nodes


def serve(control: Connection, order: dict[str, Any]) -> None:
    def guarded() -> int:
        try:
            _serve(control, order)
        except InputError as error:
            control.send(str(error))
        except EOFError:  # The command has ended.
            pass
        return 0

    run_command(guarded)


def _serve(control: Connection, order: dict[str, Any]) -> None:
    config_dir = Path(order["config_dir"]).absolute() if order["config_dir"] else None
    plan, results = plan_points(order["overrides"], True, config_dir), Path(order["results"])
    flags = ["--config-dir", order["config_dir"]] if config_dir else []
    provenance = launch_provenance(["rlsweep", *flags, "-m", *order["overrides"]])
    with composing(config_dir):
        config = master_config(plan[0].overrides, results)
        _require_one_device(plan, uses_slurm(config))
        with job_environment(config), open_slots([None], Nodes()) as slots:
            tasks = make_backlog(plan, LocalPool(plan, config).device_info, History()).tasks
            by_key = {" ".join(task.planned.overrides): task for task in tasks}
            control.send({key: _describe(task, order) for key, task in by_key.items()})
            while True:
                key, names, pair, turns = control.recv()
                folder, task = results / f"pair_{pair}", by_key[key]

                def run(
                    task: Task, workers: Workers, progress: Progress, to: Path = folder
                ) -> list[str]:
                    failures = run_task(to, provenance, task, workers, progress)
                    workers.release()
                    return failures

                about = {**order["about"], "pair": f"{order['id']}/{pair}", "in_turns": bool(turns)}
                skipped = {entry.name: 1 for entry in task.entries if entry.name not in names}
                task = replace(task, finished=skipped, placement={"ab": about}, turns=turns)
                slots.submit(run, task, Progress(None, 1, 1))
                control.send(_statuses(folder, Path(order["root"]), Path(order["checkout"])))


def _describe(task: Task, order: dict[str, Any]) -> tuple[Any, ...]:
    """Returns its label and rows, and then its devices for a command whose release reads them."""
    devices = devices_of(task.point, task.info) if order.get("asks_devices") else []
    return task.label, [entry.name for entry in task.entries], *devices


def _require_one_device(plan: list[Planned], on_slurm: bool) -> None:
    for point in (planned.point for planned in plan):
        asked = {
            "hydra/launcher": on_slurm,
            "hardware.devices": point.hardware.devices,
            "hardware.nnodes": point.hardware.nnodes > 1,
            **{key: getattr(point, key) for key in ("find_max", "resume", "dry_run", "debug")},
        }
        for key in filter(asked.get, asked):
            raise InputError(f"{key}: ab cannot use it; it measures fixed points, here and now")


def _statuses(folder: Path, root: Path, checkout: Path) -> dict[str, str]:
    """Raises InputError if a row's sources show that it ran the checkout's code, not its own."""
    (file,) = folder.glob("*/result.json")
    rows = read_result(file).implementations
    for row in rows.values():
        for name in row.sources if row.status != Status.UNAVAILABLE else ():
            path = locate(name)
            is_harness = name.partition("/")[0] in OWN_PACKAGES and not (root / name).exists()
            is_own = path.is_relative_to(root) or "site-packages" in path.parts
            if path.is_relative_to(checkout) and not (is_own or is_harness):
                raise InputError(
                    f"{row.name} imported {path}, which is not this side's own; put its package "
                    "at the top of the project, or its folder on PYTHONPATH"
                )
    return {name: str(row.status) for name, row in rows.items()}
