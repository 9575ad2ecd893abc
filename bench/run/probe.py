"""Whether implementations load here, tried in a worker so that a broken library harms nothing."""

import os
from collections.abc import Sequence
from pathlib import Path

from bench.core.point import Point
from bench.run.contender import Contender, classify
from bench.run.entries import Entry
from bench.run.survey import Question, open_backend, survey
from bench.run.workers import IMPORT_LIMIT_S, Send, WorkerDied, start_worker


def find_obstacles(point: Point, entries: Sequence[Entry]) -> dict[str, str | None]:
    """For each entry, what keeps it from running, or None."""
    device = survey(Question.of(point), None).device
    obstacles = {entry.name: entry.obstacle(device) for entry in entries}
    untried = [entry for entry in entries if not obstacles[entry.name]]
    while untried:
        with start_worker(
            point.workload.backend, {}, Path(os.devnull), _load, point, untried
        ) as worker:
            while untried:
                name = untried.pop(0).name
                try:
                    obstacles[name] = worker.receive(IMPORT_LIMIT_S)
                except (WorkerDied, TimeoutError) as error:
                    obstacles[name] = f"fails to load: {str(error) or 'it hangs'}"
                    break
    return obstacles


def _load(send: Send, point: Point, entries: Sequence[Entry]) -> None:
    backend = open_backend(point.workload.backend, point.hardware)
    for entry in entries:
        try:
            Contender(entry)
        except Exception as error:
            send(classify(error, entry, backend)[1])
        else:
            send(None)
