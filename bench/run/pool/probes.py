"""Asks a worker about a device or an implementation, so that the launcher never loads either."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.entries import Entry
from bench.run.messages import DeviceInfo, DeviceQuery
from bench.run.pool.forked import IMPORT_LIMIT_S, start_worker
from bench.run.pool.interface import WorkerDied
from bench.run.worker.probes import load_entries, measure_device, unusable

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
MEASURE_LIMIT_S = 600
NO_LOG = Path(os.devnull)


def environment_for(gpu: str | None) -> dict[str, str]:
    return {} if gpu is None else {VISIBLE_DEVICES: gpu}


@cache
def device_info(query: DeviceQuery, gpu: str | None) -> DeviceInfo:
    """`gpu` is an entry of CUDA_VISIBLE_DEVICES. The main thread must make the first call."""
    try:
        with start_worker(
            query.backend, environment_for(gpu), NO_LOG, measure_device, query
        ) as worker:
            found: DeviceInfo | InputError = worker.receive(MEASURE_LIMIT_S)
    except (WorkerDied, TimeoutError) as error:
        found = unusable(query, error)
    if isinstance(found, InputError):
        raise found if gpu is None else InputError(f"hardware.devices: GPU {gpu}: {found}")
    return found


def find_obstacles(point: Point, entries: Sequence[Entry]) -> dict[str, str | None]:
    """Returns what keeps each entry from running, or None for one that loads."""
    device = device_info(DeviceQuery.of(point), None).device
    obstacles = {entry.name: entry.obstacle(device) for entry in entries}
    untried = [entry for entry in entries if not obstacles[entry.name]]
    while untried:
        backend = point.workload.backend
        with start_worker(backend, {}, NO_LOG, load_entries, point, untried) as worker:
            while untried:
                name = untried.pop(0).name
                try:
                    obstacles[name] = worker.receive(IMPORT_LIMIT_S)
                except (WorkerDied, TimeoutError) as error:
                    obstacles[name] = f"fails to load: {str(error) or 'it hangs'}"
                    break
    return obstacles
