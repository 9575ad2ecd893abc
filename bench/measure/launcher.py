"""Launches a bundle in a Python of its own, so the caller needs no guard and may have used CUDA."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.core.command import run_command
from bench.core.errors import InputError
from bench.core.result import Result
from bench.run.identity import BENCH


def launch_bundle(folder: Path, overrides: Sequence[str]) -> list[Result]:
    """Shows the progress on stderr. Returns the new results, and those that resume kept."""
    path = [str(Path(entry).absolute()) for entry in sys.path]
    path.sort(key=hides_harness)
    with tempfile.TemporaryDirectory(prefix="rlsweep-") as scratch:
        answer = Path(scratch, "answer")
        with subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                f"import {__name__} as m; m.main()",
                answer,
                folder,
                *overrides,
            ],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as launcher:
            line = ""
            try:
                # A notebook shows only what is written to Python's own streams.
                for line in launcher.stdout or ():
                    print(line, end="", file=sys.stderr, flush=True)
            except BaseException:
                launcher.terminate()
                launcher.communicate()
                raise
        if not answer.exists():
            raise RuntimeError(f"the launch ended with code {launcher.returncode}: {line.strip()}")
        results: list[Result] | InputError = pickle.loads(answer.read_bytes())
    if isinstance(results, InputError):
        raise results
    return results


def hides_harness(entry: str) -> bool:
    """Whether `import bench` would find a user's file in this entry of `sys.path`."""
    rivals = Path(entry, "bench.py"), Path(entry, "bench/__init__.py")
    return any(rival.exists() and rival.resolve().parent != BENCH for rival in rivals)


def main() -> None:
    from bench.run.launch import launch
    from bench.run.output.summary import Summary
    from bench.run.plan import plan_points
    from bench.run.plan.compose import composing

    answer, folder, overrides = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]

    def finish(summary: Summary) -> int:
        return reply([result for _, result in summary.results()])

    def reply(value: object) -> int:
        answer.write_bytes(pickle.dumps(value))
        return 0

    def run() -> int:
        try:
            plan = plan_points(overrides, True, folder)
            if plan[0].point.dry_run:
                raise InputError("dry_run=true: measure has nothing to return without running")
            argv = ["rlsweep", "--config-dir", str(folder), "-m", *overrides]
            with composing(folder):
                return launch(plan, argv, True, folder, finish)
        except InputError as error:
            return reply(error)

    run_command(run)
