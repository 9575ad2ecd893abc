"""Runs points in the launcher's own process, for `debug=true`. Nothing isolates or limits them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

from bench.core.errors import InputError
from bench.core.point import Point
from bench.run.messages import DeviceInfo, DeviceQuery
from bench.run.output.progress import Progress
from bench.run.plan.backlog import Backlog
from bench.run.pool.interface import RunTask, Worker
from bench.run.pool.neighbours import announcing_use, devices_of
from bench.run.worker.probes import measure_device


class InlinePool:
    slots: int | None = 1

    def device_info(self, point: Point) -> DeviceInfo:
        return _device_info(DeviceQuery.of(point))

    def run(self, backlog: Backlog, run_task: RunTask) -> list[str]:
        progress = Progress(None, backlog.runs, 1)
        with announcing_use(d for task in backlog.tasks for d in devices_of(task.point, task.info)):
            for task in backlog.tasks:
                run_task(task, InlineWorkers(), progress)
        return []


class InlineWorkers:
    """Runs a worker's function to its end, and then hands out what it has sent."""

    topology: dict[str, Any] | None = None

    def __init__(self) -> None:
        self._messages: deque[Any] = deque()

    @contextmanager
    def start(
        self, log: Path, function: Callable[..., None], *arguments: object
    ) -> Iterator[Worker]:
        function(lambda message: self._messages.append(deepcopy(message)), *deepcopy(arguments))
        yield self

    def receive(self, timeout_s: float) -> Any:
        return self._messages.popleft()

    def release(self) -> None:
        """The launcher keeps the device until it ends."""

    def close(self) -> None:
        """There is no process to end."""


@cache
def _device_info(query: DeviceQuery) -> DeviceInfo:
    answers: list[DeviceInfo | InputError] = []
    measure_device(answers.append, query)
    if isinstance(answers[0], InputError):
        raise answers[0]
    return answers[0]
