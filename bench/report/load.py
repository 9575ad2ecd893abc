"""Finds and reads result files."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.core.backend import Ceilings, Device
from bench.core.check import Deviation
from bench.core.errors import InputError, describe
from bench.core.result import FORMAT_VERSION, RESULT_FILE, Outcome, Result, Status
from bench.core.workload import PhaseWork, Work
from bench.report.rows import build_report

MAX_FILE_BYTES = 256 * 2**20


def load_results(paths: Sequence[Path], warn: Callable[[str], None]) -> list[Result]:
    """Every readable result under these folders, once each; `warn` hears of the others."""
    results: dict[str, Result] = {}
    for _, result in each_result(paths, warn):
        # A copy taken in mid-run has fewer rows than its original.
        known = results.setdefault(result.id, result)
        if len(result.implementations) > len(known.implementations):
            results[result.id] = result
    if not results:
        raise InputError(f"{', '.join(map(str, paths))}: no readable {RESULT_FILE} found")
    return list(results.values())


def each_result(
    paths: Sequence[Path], warn: Callable[[str], None]
) -> Iterator[tuple[Path, Result]]:
    for file in _find(paths):
        try:
            result = read_result(file)
        except InputError as error:
            warn(f"{file}: skipped: {error}")
        else:
            yield file, result


def read_result(file: Path) -> Result:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB")
        record = json.loads(file.read_bytes())
        if (version := record["format_version"]) != FORMAT_VERSION:
            raise InputError(
                f"its format is {version} and this rlsweep reads {FORMAT_VERSION}; upgrade rlsweep"
            )
        result = _to_result(record)
        build_report([result])  # what cannot make rows must fail here, where the file is known
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror})") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"it is not whole, valid JSON ({describe(error)})") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"it is not an rlsweep result ({describe(error)})") from None
    return result


def _find(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
    for path in paths:
        yield from sorted(path.rglob(RESULT_FILE)) if path.is_dir() else [path]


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
    parts: dict[str, Any] = {
        stage: {name: Deviation(**found) for name, found in record[stage].items()}
        for stage in ("check", "recheck")
    }
    parts["status"] = Status(record["status"])
    outcome = Outcome(**record | parts)
    texts = [outcome.name, outcome.reason or "", outcome.known_issue or "", *outcome.flags]
    if not all(isinstance(text, str) for text in (*texts, *outcome.texts)):
        raise ValueError(f"{outcome.name} has a name, reason or flag that is not text")
    if not all(map(math.isfinite, outcome.metrics.values())):
        raise ValueError(f"{outcome.name} has a metric that is not a finite number")
    if not all(0 < ms < math.inf for ms in outcome.samples_ms):
        raise ValueError(f"{outcome.name} has a sample that is not a positive time")
    if outcome.status == Status.OK and not outcome.samples_ms:
        raise ValueError(f"{outcome.name} is ok but has no samples")
    return outcome
