"""Finds and reads result files."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from bench.core.backend import Ceilings, Device, Kernel
from bench.core.check import Deviation
from bench.core.errors import InputError, describe
from bench.core.result import FORMAT_VERSION, RESULT_FILE, Outcome, Result, Status
from bench.core.workload import PhaseWork, Work
from bench.report.bulk import bulk_map
from bench.report.rows import Report, report_of_runs
from bench.report.runs import Run, runs_of

MAX_FILE_BYTES = 256 * 2**20

T = TypeVar("T")
Warn = Callable[[str], None]


def load_results(paths: Sequence[Path], warn: Warn) -> list[Result]:
    """Every readable result under these folders, once each; `warn` hears of the others."""
    found = (result for _, result in each_result(paths, warn))
    return _once_each(((r.id, len(r.implementations), r) for r in found), paths)


def load_report(
    paths: Sequence[Path], warn: Warn, baselines: Sequence[str] = (), *, owns_process: bool = False
) -> Report:
    """Returns the report of `load_results`, without ever holding those in memory.

    With `owns_process`, many files are read faster, by forking and by freezing the collector.
    """
    files, found = list(_find(paths, warn)), []
    with bulk_map(len(files)) if owns_process else nullcontext(map) as each:
        for file, runs in zip(files, each(_runs_or_refusal, files), strict=True):
            if isinstance(runs, InputError):
                warn(f"{file}: skipped: {runs}")
            elif runs:
                found.append((runs[0].origin.id, len(runs), runs))
        return report_of_runs([run for runs in _once_each(found, paths) for run in runs], baselines)


def each_result(paths: Sequence[Path], warn: Warn) -> Iterator[tuple[Path, Result]]:
    for file in _find(paths, warn):
        try:
            result = read_result(file)
        except InputError as error:
            warn(f"{file}: skipped: {error}")
        else:
            yield file, result


def read_result(file: Path) -> Result:
    return _read(file)[0]


def _once_each(found: Iterable[tuple[str, int, T]], paths: Sequence[Path]) -> list[T]:
    """Of ids, row counts and values. A copy taken in mid-run has fewer rows than its original."""
    fullest: dict[str, tuple[int, T]] = {}
    for name, rows, value in found:
        if name not in fullest or rows > fullest[name][0]:
            fullest[name] = rows, value
    if not fullest:
        raise InputError(f"{', '.join(map(str, paths))}: no readable {RESULT_FILE} found")
    return [value for _, value in fullest.values()]


def _runs_or_refusal(file: Path) -> list[Run] | InputError:
    try:
        return _read(file)[1]
    except InputError as error:
        return InputError(str(error))  # without the traceback, which holds the file


def _read(file: Path) -> tuple[Result, list[Run]]:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
        record = json.loads(file.read_bytes())
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise InputError(
                f"its format is {version} and this rlsweep reads {FORMAT_VERSION}; upgrade rlsweep"
            )
        result = _to_result(record)
        return result, runs_of(result)  # what cannot make rows must fail where the file is known
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"it is not whole, valid JSON ({describe(error)})") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"it is not an rlsweep result ({describe(error)})") from None


def _find(paths: Sequence[Path], warn: Warn) -> Iterator[Path]:
    def skip(error: OSError) -> None:
        warn(f"{error.filename}: skipped: it cannot be read ({error.strerror})")

    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        for folder, inner, files in os.walk(path, onerror=skip):
            inner.sort()
            if RESULT_FILE in files:
                yield Path(folder, RESULT_FILE)


def _to_result(record: dict[str, Any]) -> Result:
    Device(**record["provenance"]["device"])
    parts: dict[str, Any] = {
        "id": str(record["id"]),
        "work": _to_work(record["work"]),
        "ceilings": Ceilings(**record["ceilings"]),
        "implementations": {
            name: _to_outcome(outcome) for name, outcome in record["implementations"].items()
        },
    }
    return Result(**record | parts)


def _to_work(record: dict[str, Any]) -> Work:
    phases = {name: PhaseWork(**work) for name, work in record.get("phases", {}).items()}
    return replace(Work(**record), phases=phases)


def _to_outcome(record: dict[str, Any]) -> Outcome:
    outcome = Outcome(**record)
    outcome.status = Status(record["status"])
    outcome.check = {name: Deviation(**found) for name, found in record["check"].items()}
    outcome.recheck = {name: Deviation(**found) for name, found in record["recheck"].items()}
    outcome.top_kernels = [Kernel(**found) for found in record.get("top_kernels", ())]
    return outcome
