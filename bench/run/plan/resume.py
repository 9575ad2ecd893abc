"""What earlier launches into a folder have already settled."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

from bench.core.command import warn
from bench.core.result import Outcome, Status
from bench.report.load import each_result
from bench.report.rows import replicate_key
from bench.run.entries import Entry
from bench.run.plan.tasks import Task

# The rest may go otherwise next time: errors, crashes, timeouts, and a worker's refusals.
FINAL = frozenset({Status.OK, Status.OOM, Status.WRONG})


@dataclass(frozen=True, slots=True)
class _Record:
    file: Path
    status: Status


class History:
    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self._records: dict[bytes, dict[str, _Record]] = {}  # by result, as copies count once
        for file, result in each_result(list(folders), warn):
            for outcome in result.implementations.values():
                cold_l2 = result.config["measure"]["cold_l2"]
                key = _key(result.point, result.provenance["device"], outcome, cold_l2)
                self._records.setdefault(key, {})[result.id] = _Record(file, outcome.status)

    def __bool__(self) -> bool:
        return bool(self._records)

    def finished(self, task: Task, entry: Entry) -> list[Path]:
        """Returns the files of this row's stored replicates that need no retry."""
        if not self:
            return []
        point, device = task.point, asdict(task.info.device)
        key = _key(point.identity(), device, task.blank_outcome(entry), point.measure.cold_l2)
        final = FINAL | {task.refusals[entry.name][0]} if entry.name in task.refusals else FINAL
        return [
            found.file for found in self._records.get(key, {}).values() if found.status in final
        ]


def _key(
    point: dict[str, object], device: dict[str, object], outcome: Outcome, cold_l2: bool
) -> bytes:
    return hashlib.sha256(replicate_key(point, device, outcome, cold_l2).encode()).digest()
