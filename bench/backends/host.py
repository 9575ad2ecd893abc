"""The machine's own cores and memory, whatever the framework."""

import resource
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from statistics import median

import psutil

PULSE_STEPS = 5000
PULSE_INTERVAL_S = 0.01


class LoadMonitor:
    """Flags other processes that took a quarter of the machine. `friends` are not others.

    A virtual machine's neighbours show in no counter, so it also times a fixed piece of work.
    """

    def __init__(self, friends: Sequence[int] = ()) -> None:
        self._friends = friends
        self._started_s = time.monotonic()
        self._others_s = self._others_cpu_s()
        self._pulses_ms: list[float] = []
        self._next_pulse_s = 0.0

    def poll(self) -> None:
        if (started_s := time.perf_counter()) > self._next_pulse_s:
            sum(number * number for number in range(PULSE_STEPS))  # no library's upgrade moves it
            self._pulses_ms.append(1e3 * (time.perf_counter() - started_s))
            self._next_pulse_s = started_s + PULSE_INTERVAL_S

    def pulse_ms(self) -> float | None:
        return median(self._pulses_ms) if self._pulses_ms else None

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
