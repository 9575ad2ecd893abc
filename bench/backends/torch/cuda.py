"""PyTorch on one CUDA device."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch

from bench.backends.energy import energy_meter
from bench.backends.nvidia import NvmlMonitor, driver_version
from bench.backends.torch.common import TorchBackend, framework_versions
from bench.backends.torch.ranks import world
from bench.backends.torch.replay import Overhead, Replay, capture
from bench.core.backend import Device, EnergyMeter, Sample
from bench.core.phases import record_moments
from bench.core.result import SHARED_DEVICE


class CudaBackend(TorchBackend):
    timer = "cuda_events"
    replay_timer = "cuda_graph"
    torch_device = torch.device("cuda")
    largest_gemm = 8192
    copy_bytes = 2**30
    burst_calls = 4
    out_of_memory_texts = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")

    def __init__(self) -> None:
        import triton

        super().__init__()
        properties = torch.cuda.get_device_properties(self.torch_device)
        self._uuid = f"GPU-{properties.uuid}"  # NVML's indices ignore CUDA_VISIBLE_DEVICES
        versions = {
            **framework_versions(),
            "triton": triton.__version__,
            "cuda": str(torch.version.cuda),
            "driver": driver_version(),
        }
        self.device = Device("gpu", properties.name, properties.total_memory, versions)
        self.gpus = torch.cuda.device_count()
        self._loader = threading.Thread(target=_load_cublas, args=[torch.cuda.current_device()])
        self._loader.start()

    @property
    def uuids(self) -> list[str]:
        return [f"GPU-{torch.cuda.get_device_properties(gpu).uuid}" for gpu in range(self.gpus)]

    def time(self, call: Callable[[], Any]) -> tuple[Sample, Any]:
        self._loader.join()
        return super().time(call)

    def record(self, call: Callable[[], Any]) -> Callable[[], tuple[Sample, Any]]:
        return Replay(*capture(call), self._replay_overhead, self.line_up)

    @cached_property
    def _replay_overhead(self) -> Overhead:
        return Overhead.measure()

    def mark(self) -> torch.Event:
        event = torch.Event(self.torch_device, enable_timing=True)  # lighter than torch.cuda's
        event.record()
        return event

    def elapsed_ms(self, start: torch.Event, end: torch.Event) -> float:
        return float(start.elapsed_time(end))

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def has_fast_gemm(self, dtype: str) -> bool:
        return dtype != "bf16" or torch.cuda.is_bf16_supported(including_emulation=False)

    @contextmanager
    def meter_memory(self) -> Iterator["PeakMeter"]:
        self._loader.join()
        meter = PeakMeter()
        meter.forget_peak()
        with record_moments(meter.note, meter.note_peak):
            yield meter
        meter.take_peak()

    @contextmanager
    def limit_memory(self, limit_bytes: int) -> Iterator[None]:
        torch.cuda.empty_cache()  # cached blocks would be served past the limit
        # The reference leaves small tensors in large segments, whose rest is no one's use.
        limit_bytes += torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / self.device.memory_bytes))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    def release_memory(self) -> int:
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated()

    def is_usable(self) -> bool:
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # asserts and illegal accesses fail every later call
            return False
        return True

    def meter_energy(self) -> EnergyMeter | None:
        return None if world.shares_gpus else energy_meter(self._uuid)

    def monitor(self, *own_pids: int) -> NvmlMonitor:
        flags = [SHARED_DEVICE] * world.shares_gpus
        own_processes = 1 + len(world.neighbours) + len(own_pids)
        return NvmlMonitor(self._uuid, own_processes=own_processes, flags=flags)


def _load_cublas(device: int) -> None:
    """Its first GEMMs take 0.2 s, which can pass while the inputs are made."""
    with suppress(RuntimeError):  # whatever needs a GEMM will say so
        torch.cuda.set_device(device)
        torch.cuda.synchronize()  # gives this thread the context, or cuBLAS would warn
        for dtype in (torch.float32, torch.bfloat16):
            matrix = torch.empty(64, 64, dtype=dtype, device=device)
            torch.mm(matrix, matrix.T)


class PeakMeter:
    def __init__(self) -> None:
        self.before_bytes, self.peak_bytes = torch.cuda.memory_allocated(), 0
        self.held_bytes: dict[str, int] = {}

    def note(self, name: str) -> None:
        # torch.compile's graphs free cuBLAS's workspace, which was there before.
        self.held_bytes[name] = max(0, torch.cuda.memory_allocated() - self.before_bytes)

    def note_peak(self, name: str) -> None:
        latest = self.take_peak()
        if name:
            self.held_bytes[name] = latest

    def take_peak(self) -> int:
        """Returns the peak since this was last called, and counts it towards the whole one."""
        latest = max(0, torch.cuda.max_memory_allocated() - self.before_bytes)
        self.peak_bytes = max(self.peak_bytes, latest)
        torch.cuda.reset_peak_memory_stats()
        return latest

    def forget_peak(self) -> None:
        self.peak_bytes = 0
        torch.cuda.reset_peak_memory_stats()
