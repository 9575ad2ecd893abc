"""PyTorch on the CPU."""

import gc
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import psutil
import torch

from bench.backends.host import LoadMonitor, limit_to_free_memory
from bench.backends.torch.common import TorchBackend, framework_versions
from bench.backends.torch.private import recording_operators
from bench.backends.torch.ranks import world
from bench.core.backend import Device, Sample
from bench.core.phases import record_moments

# The instructions without which PyTorch's 16-bit GEMMs are 5 to 100 times slower than fp32.
GEMM_FEATURES = {"bf16": ("avx512_bf16", "amx_bf16", "bf16"), "fp16": ("avx512_fp16", "amx_fp16")}
PEAK_MARKER = "rlsweep::forget_peak"
MOMENT_MARKER = "rlsweep::moment::"
SPAN_MARKER = "rlsweep::span::"


class CpuBackend(TorchBackend):
    timer = replay_timer = "perf_counter"
    torch_device = torch.device("cpu")
    largest_gemm = 4096
    copy_bytes = 256 * 2**20
    burst_calls = 1
    out_of_memory_texts = ("DefaultCPUAllocator: ", "std::bad_alloc")

    def __init__(self) -> None:
        super().__init__()
        model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        name = f"{model} ({torch.get_num_threads()} threads)"
        self.device = Device("cpu", name, psutil.virtual_memory().total, framework_versions())
        limit_to_free_memory(1 + len(world.neighbours))

    def mark(self) -> float:
        return time.perf_counter()

    def elapsed_ms(self, start: float, end: float) -> float:
        return 1e3 * (end - start)

    def synchronize(self) -> None:
        """CPU operators have finished when they return."""

    def record(self, call: Callable[[], Any]) -> Callable[[], tuple[Sample, Any]]:
        return partial(self.time, call)  # a CPU has no graphs

    def has_fast_gemm(self, dtype: str) -> bool:
        features = torch.cpu.get_capabilities()
        return dtype == "fp32" or any(features.get(name) for name in GEMM_FEATURES[dtype])

    @contextmanager
    def meter_memory(self) -> Iterator["AllocationMeter"]:
        meter = AllocationMeter()
        with (
            torch.autograd.profiler.profile(profile_memory=True) as profiler,
            recording_operators(False),  # a decoder runs millions, and only allocations count
            record_moments(
                lambda name: _leave_marker(MOMENT_MARKER + name),
                lambda name: _leave_marker(SPAN_MARKER + name),
            ),
        ):
            yield meter
        assert profiler.kineto_results is not None
        in_use = span_peak = 0
        for event in sorted(profiler.kineto_results.events(), key=lambda event: event.start_ns()):
            if event.name() == "[memory]":
                in_use += event.nbytes()
                meter.peak_bytes, span_peak = max(meter.peak_bytes, in_use), max(span_peak, in_use)
            elif event.name() == PEAK_MARKER:
                meter.peak_bytes = span_peak = in_use
            elif event.name().startswith(SPAN_MARKER):
                if name := event.name().removeprefix(SPAN_MARKER):
                    meter.held_bytes[name] = span_peak
                span_peak = in_use
            elif event.name().startswith(MOMENT_MARKER):
                meter.held_bytes[event.name().removeprefix(MOMENT_MARKER)] = in_use

    def limit_memory(self, limit_bytes: int) -> AbstractContextManager[None]:
        return nullcontext()  # the CPU allocator has no limit

    def release_memory(self) -> int:
        gc.collect()
        return psutil.Process().memory_info().rss

    def is_usable(self) -> bool:
        return True

    def monitor(self, *own_pids: int) -> LoadMonitor:
        return LoadMonitor([*own_pids, *(rank.pid for rank in world.neighbours)])


class AllocationMeter:
    """The CPU allocator keeps no peak, so its events are replayed from the profiler."""

    def __init__(self) -> None:
        self.peak_bytes = 0
        self.held_bytes: dict[str, int] = {}

    def forget_peak(self) -> None:
        _leave_marker(PEAK_MARKER)


def _leave_marker(name: str) -> None:
    with recording_operators(True), torch.profiler.record_function(name):
        pass
