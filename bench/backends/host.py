"""The machine's own cores and memory, whatever the framework."""

import resource
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil


class LoadMonitor:
    """Flags other processes that took a quarter of the machine. `friends` are not others."""

    def __init__(self, friends: Sequence[int] = ()) -> None:
        self._friends = friends
        self._started_s = time.monotonic()
        self._others_s = self._others_cpu_s()

    def poll(self) -> None:
        """The kernel's counters add up by themselves."""

    def flags(self) -> set[str]:
        # The counters tick in hundredths of a second, so short spans are not judged closely.
        capacity_s = max(time.monotonic() - self._started_s, 1) * (psutil.cpu_count() or 1)
        busy = self._others_cpu_s() - self._others_s > capacity_s / 4
        return {"other_processes"} if busy else set()

    def _others_cpu_s(self) -> float:
        machine, own_s = psutil.cpu_times(), 0.0
        for pid in (None, *self._friends):
            with suppress(psutil.NoSuchProcess):  # in another container of the same name
                own = psutil.Process(pid).cpu_times()
                own_s += own.user + own.system + own.children_user + own.children_system
        return machine.user + machine.nice + machine.system - own_s


def limit_to_free_memory(sharers: int) -> None:
    """Makes an allocation past this process's share raise, before the kernel kills something."""
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = psutil.Process().memory_info().data + psutil.virtual_memory().available // sharers
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
