"""What PyTorch's backends share, whatever the device."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import torch
import torch.compiler.config
import torch.distributed as dist

from bench.backends.torch import private
from bench.backends.torch.ranks import world
from bench.backends.torch.trace import tracing
from bench.core.backend import CACHE_FLUSH_BYTES, Ceilings, Kernel, Sample
from bench.core.phases import record_phases, sum_phases

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CEILING_REPEATS = 4
LONG_ENOUGH_MS = 15


class TorchBackend(ABC):
    torch_device: torch.device
    largest_gemm: int
    copy_bytes: int
    burst_calls: int  # calls to a sample of a ceiling, so that launch latency does not count
    out_of_memory_texts: tuple[str, ...]  # of failures that arrive as a plain RuntimeError

    def __init__(self) -> None:
        # Past its default of 8 shapes a function would stop being compiled.
        torch.compiler.config.recompile_limit = 256
        # After a fork, PyTorch rebuilds a thread pool at its first use, without a lock. Threads
        # that get there together, as transformers' loaders do, fail with "Invalid thread pool".
        torch.set_num_threads(torch.get_num_threads())

    @abstractmethod
    def mark(self) -> Any:
        """Returns a reading of the device's clock."""

    @abstractmethod
    def elapsed_ms(self, start: Any, end: Any) -> float: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def line_up(self) -> None:
        """Waits for all ranks, so that no rank's time includes its wait for another to begin."""
        if world.ranks[1:]:
            dist.all_reduce(torch.zeros(1, device=self.torch_device))

    def time(self, call: Callable[[], Any]) -> tuple[Sample, Any]:
        self.synchronize()
        self.line_up()
        with record_phases(self.mark) as spans:
            start = self.mark()
            outputs = call()
            world.calls_returned += 1
            self.synchronize()  # so that work left on other streams is counted
            end = self.mark()
        self.synchronize()
        return Sample(self.elapsed_ms(start, end), sum_phases(spans, self.elapsed_ms)), outputs

    def compile_ms(self) -> float | None:
        return private.compile_ms()

    def measure_ceilings(self, dtype: str) -> Ceilings:
        rates = [
            self._gemm_rate(DTYPES[dtype], product)
            for product in (lambda a, b: a @ b.T, lambda a, b: a @ b, lambda a, b: a.T @ b)
        ]
        source = torch.rand(self.copy_bytes // 4, device=self.torch_device)
        copy_ms = self._best_ms(partial(torch.empty_like(source).copy_, source))
        return Ceilings(max(rates), 2e3 * self.copy_bytes / copy_ms, harmonic_mean(rates))

    def flush_cache(self) -> None:
        # Read last: lines left dirty would be written back during the timed call.
        torch.ones(CACHE_FLUSH_BYTES // 4, device=self.torch_device).sum()

    def size_of(self, outputs: Any) -> int:
        leaves = private.tree_leaves(outputs)
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            text in str(error) for text in self.out_of_memory_texts
        )

    def trace(self, path: Path) -> AbstractContextManager[list[Kernel]]:
        return tracing(path, self.torch_device)

    def _gemm_rate(self, dtype: torch.dtype, product: Callable[..., torch.Tensor]) -> float:
        size = 256
        while True:
            # Random values: zeros draw less power and run faster than real data.
            left, right = torch.randn(2, size, size, device=self.torch_device).to(dtype)
            ms = self._best_ms(partial(product, left, right))
            if ms > LONG_ENOUGH_MS or size >= self.largest_gemm:
                return 2e3 * size**3 / ms
            size *= 2

    def _best_ms(self, call: Callable[[], Any]) -> float:
        def burst() -> None:
            for _ in range(self.burst_calls):
                call()

        return min(self.time(burst)[0].ms for _ in range(CEILING_REPEATS)) / self.burst_calls


def framework_versions() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__)}
