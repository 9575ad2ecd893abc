"""One launch: its estimate, its points in turn, and its closing table and exit code."""

import shlex
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console

from bench.core.command import EXIT_FAILED
from bench.core.result import FAILURES, Outcome, Result, Status
from bench.report.rows import build_report
from bench.report.table import show_table
from bench.run import store
from bench.run.entries import Entry
from bench.run.messages import Checked, Finished, Job, Step
from bench.run.plan import Planned, label_points
from bench.run.progress import Progress, duration
from bench.run.provenance import source_digest
from bench.run.supervisor import Supervisor
from bench.run.task import Task, fit_to_device

LONG_LAUNCH_S = 300


class Launch:
    def __init__(self, plan: Sequence[Planned], provenance: dict[str, Any]) -> None:
        """Raises InputError if the output folder or the hardware cannot be used."""
        output_dir = store.require_writable(plan[0].point.output_dir)
        self._plan, self._provenance = plan, provenance
        self._tasks = [fit_to_device(planned) for planned in plan]
        self._labels = label_points([task.point for task in self._tasks])
        self._results: dict[Path, Result] = {}
        self._console = Console(highlight=False)
        runs = [task for task in self._tasks for _ in range(task.point.measure.replicates)]
        self._total_s = sum(task.estimate_s for task in runs)
        self.progress = Progress(self._console, self._total_s, len(runs))
        self.folder = store.make_launch_folder(output_dir)

    def announce(self, program: str) -> None:
        devices = ", ".join(dict.fromkeys(task.survey.device.name for task in self._tasks))
        count = len(self._tasks)
        lines = [
            f"{count} point{'s' * (count > 1)} on {devices}. "
            f"Estimate: about {duration(self._total_s)}."
        ]
        if self._total_s > LONG_LAUNCH_S:
            workload = shlex.quote(self._tasks[0].point.workload.name)
            lines.append(f"Quicker: {program} workload={workload} model=tiny measure=quick")
        for planned, task in zip(self._plan, self._tasks, strict=True):
            if planned.point.dtype == "auto" and task.point.dtype != "bf16":
                lines.append(
                    f"dtype=auto is {task.point.dtype} here: this device has no bf16 GEMM, "
                    "and dtype=bf16 would be many times slower."
                )
            elif not task.survey.has_fast_gemm and task.estimate_s > LONG_LAUNCH_S:
                lines.append(f"This device has no {task.point.dtype} GEMM; dtype=fp32 is quicker.")
            if task.single_call and task.runnable:
                lines.append(
                    "One call exceeds the time budget, so the checked call is the only sample; "
                    "measure.samples=N takes more."
                )
        for line in dict.fromkeys(lines):
            self.progress.say(line)

    def run_point(self, index: int) -> None:
        task, label = self._tasks[index], self._labels[index]
        replicates = task.point.measure.replicates
        for replicate in range(1, replicates + 1):
            run_label = label + f" run={replicate}" * (replicates > 1)
            self.progress.begin(task, run_label)
            folder = self.folder / store.safe_name(f"{len(self._results):03} {run_label}")
            self._results[folder] = self._blank_result(task, self._plan[index].overrides)
            self._run(task, folder)

    def summarise(self) -> int:
        """Prints the table and the failures' logs, and returns the exit code."""
        results = [result for result in self._results.values() if result.implementations]
        if results:
            self._console.line()
            show_table(build_report(results))
        statuses, failed = set(), False
        for folder, result in self._results.items():
            outcomes = result.implementations.values()
            statuses |= {outcome.status for outcome in outcomes}
            if failures := [outcome for outcome in outcomes if outcome.status in FAILURES]:
                failed |= any(not outcome.known_issue for outcome in failures)
                names = ", ".join(outcome.name for outcome in failures)
                self.progress.say(f"Failed: {names}. Log: {_short(folder / store.LOG_FILE)}")
        if statuses == {Status.UNAVAILABLE}:
            failed = True
            self.progress.say("Nothing could run here; python -m bench.doctor says what can.")
        self.progress.say(f"Results: {_short(self.folder)}")
        return EXIT_FAILED if failed else 0

    def _run(self, task: Task, folder: Path) -> None:
        result = self._results[folder]
        store.start_point_folder(folder, result)

        def observe(message: Step | Checked | Finished) -> None:
            if isinstance(message, Finished):
                result.implementations[message.outcome.name] = message.outcome
                store.save_result(folder, result)
            self.progress.observe(message)

        outcomes = {entry.name: _blank_outcome(entry) for entry in task.entries}
        for name, (status, reason) in task.refusals.items():
            outcomes[name].fail(status, reason)
            observe(Finished(outcomes.pop(name)))
        job = Job(task.point, task.runnable, outcomes, task.single_call, folder)
        Supervisor(job, observe).run()

    def _blank_result(self, task: Task, overrides: list[str]) -> Result:
        provenance = {
            "started": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "device": asdict(task.survey.device),
            "overrides": overrides,
            **self._provenance,
        }
        return Result(
            id=uuid.uuid4().hex,
            point=task.point.identity(),
            config=asdict(task.point),
            provenance=provenance,
            work=task.work,
            ceilings=task.survey.ceilings,
            floor_ms=task.floor_ms,
        )


def _blank_outcome(entry: Entry) -> Outcome:
    code = source_digest(entry.top_module)
    return Outcome(entry.name, entry.config, code, entry.versions(), entry.known_issue)


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
