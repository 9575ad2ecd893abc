"""The energy that NVIDIA GPUs use, from their own counters."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import pynvml

POLL_INTERVAL_S = 0.004


class NvmlEnergyMeter:
    """A counter moves only every 20 to 100 ms, so its two ends would miss up to a step each.

    A thread notes when it moves. The power between the first and last move stands for the whole.
    """

    def __init__(self, handles: Sequence[Any]) -> None:
        self.joules: float | None = None
        self._handles = handles
        self._moves: list[list[tuple[float, int]]] = [[] for _ in handles]  # seconds, millijoules
        self._is_over = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._started_s = time.perf_counter()
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        elapsed_s = time.perf_counter() - self._started_s
        self._is_over.set()
        self._watcher.join()
        # The first reading is no move: nothing says when the counter took that value.
        if all(len(moves) > 2 and moves[-1][1] > moves[1][1] for moves in self._moves):
            ends = [(moves[1], moves[-1]) for moves in self._moves]
            watts = sum((last[1] - first[1]) / 1e3 / (last[0] - first[0]) for first, last in ends)
            self.joules = watts * elapsed_s

    def _watch(self) -> None:
        with suppress(pynvml.NVMLError):
            while not self._is_over.wait(POLL_INTERVAL_S):
                for handle, moves in zip(self._handles, self._moves, strict=True):
                    millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
                    if not moves or millijoules != moves[-1][1]:
                        moves.append((time.perf_counter(), millijoules))


def energy_meter(*uuids: str) -> NvmlEnergyMeter | None:
    """None where there is no counter: before Volta, on MIG slices and on some virtual GPUs."""
    try:
        handles = [pynvml.nvmlDeviceGetHandleByUUID(uuid) for uuid in uuids]
        for handle in handles:
            pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)
    except pynvml.NVMLError:
        return None
    return NvmlEnergyMeter(handles) if handles else None
