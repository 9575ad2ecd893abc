"""The one interface to local workers, ranks and Slurm."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from bench.core.point import Point
from bench.run.messages import DeviceInfo
from bench.run.output.progress import Progress
from bench.run.plan.backlog import Backlog
from bench.run.plan.tasks import Task


class WorkerDied(Exception):
    """The message says how. A negative exit code is a signal's number."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Stopped(BaseException):
    """The launch is ending, and nothing is to blame."""


class Worker(Protocol):
    """One process, or a group of ranks that speak as one."""

    def receive(self, timeout_s: float) -> Any:
        """Returns the next message, or raises Stopped, WorkerDied or TimeoutError.

        A TimeoutError's text names the ranks to blame, if there are any.
        """


class Workers(Protocol):
    """Starts the workers of a point, one at a time."""

    topology: dict[str, Any] | None  # of the ranks, once they have started

    def start(
        self, log: Path, function: Callable[..., None], *arguments: object
    ) -> AbstractContextManager[Worker]:
        """Runs `function(send, *arguments)`. Ranks also pass it their `group`."""

    def release(self) -> None:
        """Returns when the device is free. The next worker is a fresh process."""

    def close(self) -> None: ...


RunTask = Callable[[Task, Workers, Progress], list[str]]  # returns the rows that failed


class Pool(Protocol):
    """Decides where and when each point runs."""

    slots: int | None  # how many points run at once; None where a queue decides

    def device_info(self, point: Point) -> DeviceInfo:
        """Describes the device that a point will get. Raises InputError if it is unusable."""

    def run(self, backlog: Backlog, run_task: RunTask) -> Iterable[str]:
        """Calls `run_task` for each task, and gives a line for each that did not finish."""
