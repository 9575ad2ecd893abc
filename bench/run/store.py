"""The folders and files of a launch."""

import itertools
import json
import re
import secrets
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from bench.core.errors import InputError
from bench.core.files import write_atomically
from bench.core.point import Point
from bench.core.result import RESULT_FILE, Result

LOG_FILE = "worker.log"
CONFIG_FILE = "config.yaml"
MAX_NAME_LENGTH = 100


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text)[:MAX_NAME_LENGTH]


def short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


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


def start_point_folder(launch_folder: Path, number: int, label: str, point: Point) -> Path:
    """Always a new one, though labels are cut short and Slurm can run a job again."""
    name = safe_name(f"{number:03} {label}")
    for attempt in itertools.count(1):
        folder = launch_folder / (name + f"_{attempt}" * (attempt > 1))
        with suppress(FileExistsError):
            folder.mkdir()
            break
    config = json.loads(json.dumps(asdict(point), default=str))  # as result.json has it
    write_atomically(folder / CONFIG_FILE, yaml.safe_dump(config, sort_keys=False))
    (folder / LOG_FILE).touch()
    return folder


def point_folders(launch_folder: Path, number: int) -> list[Path]:
    return sorted(launch_folder.glob(f"{number:03}_*"))


def save_result(folder: Path, result: Result) -> None:
    record = {"format_version": result.format_version} | asdict(result)
    write_atomically(folder / RESULT_FILE, result_text(record))


def result_text(record: dict[str, Any]) -> str:
    """Indented, but for lists of numbers, whose indentation would be half of the file."""
    text = json.dumps(record, indent=1, default=str) + "\n"
    return re.sub(r"\[\n[-+\d.e,\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
