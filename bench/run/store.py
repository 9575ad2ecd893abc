"""The folders and files of a launch."""

import json
import re
import secrets
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import yaml

from bench.core.errors import InputError
from bench.core.files import write_atomically
from bench.core.result import RESULT_FILE, Result

LOG_FILE = "worker.log"
CONFIG_FILE = "config.yaml"
MAX_NAME_LENGTH = 100


def safe_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.=,-]+", "_", text)[:MAX_NAME_LENGTH]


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


def make_launch_folder(output_dir: Path) -> Path:
    """The random part keeps apart launches of the same second."""
    folder = output_dir / f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    folder.mkdir()
    return folder


def start_point_folder(folder: Path, result: Result) -> None:
    folder.mkdir()
    write_atomically(folder / CONFIG_FILE, yaml.safe_dump(result.config, sort_keys=False))
    (folder / LOG_FILE).touch()


def save_result(folder: Path, result: Result) -> None:
    record = {"format_version": result.format_version} | asdict(result)
    write_atomically(folder / RESULT_FILE, json.dumps(record, indent=1, default=str) + "\n")
