"""The folders and files of a launch."""

import itertools
import json
import re
import secrets
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from bench.core.errors import InputError
from bench.core.files import safe_name, write_atomically
from bench.core.point import Point
from bench.core.result import RESULT_FILE, Outcome, Result
from bench.run.messages import Sized
from bench.run.plan.tasks import Task

LOG_FILE = "worker.log"
CONFIG_FILE = "config.yaml"


class ResultFile:
    """The result of one run. It is written again, whole, as each row is added."""

    def __init__(self, launch_folder: Path, task: Task, provenance: dict[str, Any]) -> None:
        self.folder = _start_point_folder(launch_folder, task)
        started = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._result = Result(
            id=uuid.uuid4().hex,
            point=task.point.identity(),
            config=asdict(task.point),
            provenance={
                "started": started,
                "device": asdict(task.info.device),
                "host_cpu": task.info.host_cpu,
                "overrides": task.planned.overrides,
                **task.placement,
                **provenance,
            },
            work=task.work,
            ceilings=task.info.ceilings,
            floor_ms=task.floor_ms,
        )

    def resize(self, sized: Sized) -> None:
        result = self._result
        result.point, result.config = sized.point.identity(), asdict(sized.point)
        result.work, result.floor_ms = sized.work, sized.work.floor_ms(result.ceilings)
        if sized.tries is not None:
            result.provenance["tries"] = sized.tries

    def add(self, outcome: Outcome, topology: dict[str, Any] | None) -> None:
        self._result.implementations[outcome.name] = outcome
        if topology:
            self._result.provenance["topology"] = topology
        save_result(self.folder, self._result)


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


@contextmanager
def open_output_dir(point: Point) -> Iterator[Path]:
    if point.debug:
        with tempfile.TemporaryDirectory(prefix="rlsweep-") as folder:
            yield Path(folder)
    else:
        yield require_writable(point.output_dir)


def require_writable(output_dir: str) -> Path:
    try:
        folder = Path(output_dir).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\0")
    except (OSError, RuntimeError) as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.args[-1]
        raise InputError(
            f"output_dir={output_dir}: cannot be written ({cause}); choose another folder"
        ) from None
    return folder


def name_launch_folder(output_dir: Path) -> Path:
    """The random part keeps apart launches of the same second."""
    return output_dir / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"


def _start_point_folder(launch_folder: Path, task: Task) -> Path:
    """Makes a new folder, even where labels are cut short or Slurm runs a job again."""
    name = safe_name(f"{task.number:03} {task.label}")
    for attempt in itertools.count(1):
        folder = launch_folder / (name + f"_{attempt}" * (attempt > 1))
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    config = json.loads(json.dumps(asdict(task.point), default=str))  # as result.json has it
    write_atomically(folder / CONFIG_FILE, yaml.safe_dump(config, sort_keys=False))
    (folder / LOG_FILE).touch()
    return folder


def point_folders(launch_folder: Path, number: int) -> list[Path]:
    return sorted(launch_folder.glob(f"{number:03}_*"))


def save_result(folder: Path, result: Result) -> None:
    record = {"format_version": result.format_version} | asdict(result)
    write_atomically(folder / RESULT_FILE, result_text(record))


def result_text(record: dict[str, Any]) -> str:
    """Indents all but the lists of numbers, whose indentation would be half of the file."""
    text = json.dumps(record, indent=1, default=str) + "\n"
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
