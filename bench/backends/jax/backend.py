"""JAX's timer, meters and traces: one code path for every kind of device."""

import gc
import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from bench.backends import nvidia
from bench.backends.energy import energy_meter
from bench.backends.host import LoadMonitor, limit_to_free_memory
from bench.backends.jax.ceilings import measure_ceilings
from bench.backends.jax.compiler import CompileClock
from bench.backends.jax.hosts import host_state, line_up
from bench.backends.jax.memory import (
    AllocatorMeter,
    ResidentMeter,
    bytes_per_device,
    wait_for_devices,
)
from bench.backends.jax.mesh import make_mesh
from bench.core.backend import (
    CACHE_FLUSH_BYTES,
    Ceilings,
    Device,
    EnergyMeter,
    MemoryMeter,
    Monitor,
    Sample,
)
from bench.core.cpu import cpu_model
from bench.core.errors import InputError
from bench.core.hardware import HardwareConfig
from bench.core.phases import record_moments, record_phases, sum_phases

OUT_OF_MEMORY_TEXTS = ("RESOURCE_EXHAUSTED", "Out of memory", "std::bad_alloc")
BF16_CAPABILITY = 8.0


class JaxBackend:
    timer = replay_timer = "block_until_ready"

    def __init__(self, hardware: HardwareConfig) -> None:
        self._mesh = make_mesh(hardware)
        self._devices = self._mesh.local_devices
        self._clock = CompileClock()
        self.device = _describe(self._devices)
        self.gpus = jax.local_device_count() if self.device.kind == "gpu" else 0
        self._meter = ResidentMeter if self.device.kind == "cpu" else AllocatorMeter
        if self.device.kind == "cpu":
            limit_to_free_memory(1 + len(host_state.neighbours))

    @property
    def uuids(self) -> list[str]:
        return [nvidia.uuid_of(d.local_hardware_id) for d in jax.local_devices()[: self.gpus]]

    def has_fast_gemm(self, dtype: str) -> bool:
        if self.device.kind == "gpu":
            return dtype != "bf16" or float(self._devices[0].compute_capability) >= BF16_CAPABILITY
        return dtype == "fp32" or self.device.kind == "tpu"

    def measure_ceilings(self, dtype: str) -> Ceilings:
        return measure_ceilings(self._mesh, dtype)

    def time(self, call: Callable[[], Any]) -> tuple[Sample, Any]:
        wait_for_devices()
        line_up()
        self._clock.listen()
        with record_phases(_mark_ms) as spans:
            start_ms = 1e3 * time.perf_counter()
            outputs = call()
            host_state.calls_returned += 1
            end_ms = _mark_ms()
        phases_ms = sum_phases(spans, lambda begun, ended: ended - begun)
        return Sample(end_ms - start_ms, phases_ms), outputs

    def record(self, call: Callable[[], Any]) -> Callable[[], tuple[Sample, Any]]:
        return partial(self.time, call)  # XLA makes its own graphs

    def compile_ms(self) -> float:
        return self._clock.total_ms()

    def flush_cache(self) -> None:
        for device in self._devices:
            # Read last: lines left dirty would be written back during the timed call.
            jnp.ones(CACHE_FLUSH_BYTES // 4, device=device).sum().block_until_ready()

    @contextmanager
    def meter_memory(self) -> Iterator[MemoryMeter]:
        meter = self._meter(self._devices)
        with record_moments(meter.note):
            yield meter
        meter.finish()

    def limit_memory(self, limit_bytes: int) -> AbstractContextManager[None]:
        return nullcontext()  # the allocator's limit is fixed when it starts

    def size_of(self, outputs: Any) -> int:
        return bytes_per_device(outputs)

    def release_memory(self) -> int:
        gc.collect()
        return self._meter(self._devices).in_use()

    def is_out_of_memory(self, error: BaseException) -> bool:
        is_reported = any(text in str(error) for text in OUT_OF_MEMORY_TEXTS)
        return is_reported or isinstance(error, MemoryError)

    def is_usable(self) -> bool:
        return False  # an array that failed would fail every later wait

    def monitor(self, *own_pids: int) -> Monitor:
        if self.device.kind == "cpu":
            return LoadMonitor([*own_pids, *host_state.neighbours])
        if self.device.kind == "tpu":
            return nvidia.NvmlMonitor(flags=["unmonitored"])
        return nvidia.NvmlMonitor(*(nvidia.uuid_of(d.local_hardware_id) for d in self._devices))

    def meter_energy(self) -> EnergyMeter | None:
        if self.device.kind != "gpu":
            return None
        return energy_meter(*(nvidia.uuid_of(d.local_hardware_id) for d in self._devices))

    @contextmanager
    def trace(self, path: Path) -> Iterator[None]:
        """A folder, for XProf or TensorBoard, that holds a file for Perfetto too."""
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # its events would crowd out the device's
        with jax.profiler.trace(
            path.with_suffix(""), create_perfetto_trace=True, profiler_options=options
        ):
            yield
            wait_for_devices()


def _mark_ms() -> float:
    wait_for_devices()
    return 1e3 * time.perf_counter()


def _describe(devices: list[Any]) -> Device:
    first = devices[0]
    versions = {"python": platform.python_version(), "jax": jax.__version__}
    if flags := os.environ.get("XLA_FLAGS"):
        versions["XLA_FLAGS"] = flags  # they change the compiler as a release would
    if first.platform == "cpu":
        name = f"{cpu_model()} ({len(os.sched_getaffinity(0))} threads)"
        return Device("cpu", name, psutil.virtual_memory().total // len(devices), versions)
    if not first.memory_stats():
        raise InputError("XLA_PYTHON_CLIENT_ALLOCATOR: that allocator counts no memory; unset it")
    if first.platform == "gpu":
        versions["driver"] = nvidia.driver_version()
    return Device(first.platform, first.device_kind, first.memory_stats()["bytes_limit"], versions)
