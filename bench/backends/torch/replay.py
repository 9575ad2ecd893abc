"""Timing a CUDA graph, without what it costs to start one and to time it."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import linear_regression, median
from typing import Any, Self

import torch

from bench.backends.torch.private import spin
from bench.core.backend import Sample

HEAD_START_CYCLES = 1_000_000  # the GPU idles while the host queues a replay and its events
EMPTY_KERNELS = (1, 2, 4, 8, 16, 32)
EMPTY_REPLAYS = 9


def capture(call: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread uses CUDA meanwhile.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = call()
    return graph, outputs


def replay_ms(graph: torch.cuda.CUDAGraph, line_up: Callable[[], None] = lambda: None) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    spin(HEAD_START_CYCLES)
    line_up()
    start.record()
    graph.replay()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end))


def empty_graph_ms(kernels: int) -> float:
    def launch() -> None:
        for _ in range(kernels):
            spin(0)

    graph, _ = capture(launch)
    return median(replay_ms(graph) for _ in range(EMPTY_REPLAYS))


@dataclass(frozen=True)
class Overhead:
    """The line through the times of graphs of empty kernels."""

    replay_ms: float
    kernel_ms: float

    @classmethod
    def measure(cls, graph_ms: Callable[[int], float] = empty_graph_ms) -> Self:
        times = [graph_ms(count) for count in EMPTY_KERNELS]
        line = linear_regression(EMPTY_KERNELS, times)
        # A device that others use gives no line.
        is_line = line.slope > 0 and 0 < line.intercept < min(times)
        return cls(line.intercept, line.slope) if is_line else cls(0.0, 0.0)

    def taken_from(self, ms: float) -> float:
        """What each kernel costs stays in: fewer launches are a real gain."""
        return max(ms - self.replay_ms, min(ms, self.kernel_ms))


@dataclass(frozen=True)
class Replay:
    graph: torch.cuda.CUDAGraph
    outputs: Any
    overhead: Overhead
    line_up: Callable[[], None]

    def __call__(self) -> tuple[Sample, Any]:
        ms = replay_ms(self.graph, self.line_up)
        return Sample(self.overhead.taken_from(ms), {}), self.outputs

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self.graph.replay()
        torch.cuda.synchronize()
