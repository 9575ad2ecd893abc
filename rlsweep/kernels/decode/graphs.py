"""CUDA graphs that share their memory, each captured when it is first needed."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor


class Graphs:
    def __init__(self) -> None:
        torch.cuda.empty_cache()  # a graph's pool cannot take blocks that PyTorch has cached
        self._stream = torch.cuda.Stream()
        # cuBLAS cannot start during a capture. Its workspace for our stream is left to the capture,
        # since torch.compile frees all workspaces, and only one in the graphs' pool stays ours.
        torch.cuda.current_blas_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, key: Hashable, function: Callable[[], Tensor]) -> Tensor:
        """The function's result, which the next run overwrites."""
        if key not in self._graphs:
            try:
                self._graphs[key] = self._capture(function)
            except torch.OutOfMemoryError:  # a capture cannot free cached blocks by itself
                torch.cuda.empty_cache()
                self._graphs[key] = self._capture(function)
        graph, result = self._graphs[key]
        graph.replay()
        return result

    def _capture(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """Unlike `torch.cuda.graph`, it does not wait for the steps that are already queued."""
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self._graphs.values()), None)
        with torch.cuda.stream(self._stream):
            # Triton may load a kernel meanwhile, and a trainer's other threads may use CUDA.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                return graph, function()
            finally:
                graph.capture_end()
