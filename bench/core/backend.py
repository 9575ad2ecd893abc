"""What the harness needs from a framework on a device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from bench.core.errors import Unavailable
from bench.core.hardware import HardwareConfig

CACHE_FLUSH_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Device:
    kind: str  # "cpu", "gpu" or "tpu"
    name: str  # on a mesh, these and the ceilings are of one device
    memory_bytes: int
    versions: dict[str, str]  # the framework, its compiler, the driver


@dataclass(frozen=True)
class Ceilings:
    gemm_flops_per_s: float  # in the fastest operand layout
    copy_bytes_per_s: float  # read plus written
    mixed_gemm_flops_per_s: float  # over the layouts of a training step; for estimates


@dataclass(frozen=True)
class Sample:
    ms: float
    phases_ms: dict[str, float]
    ranks_ms: tuple[float, ...] = ()  # where there are several, of which this is the slowest

    def each_of(self, repeats: int) -> "Sample":
        phases_ms = {name: ms / repeats for name, ms in self.phases_ms.items()}
        return Sample(self.ms / repeats, phases_ms, tuple(ms / repeats for ms in self.ranks_ms))


@dataclass(frozen=True)
class Kernel:
    """All the launches of one kernel in a traced call; on a CPU, of one operator."""

    name: str
    calls: float
    ms: float


class MemoryMeter(Protocol):
    peak_bytes: int  # above what was in use on entry; set on exit
    held_bytes: dict[str, int]  # likewise, at each moment of `note_memory`

    def forget_peak(self) -> None: ...


class EnergyMeter(Protocol):
    joules: float | None  # set on exit, unless the span was too short to tell

    def __enter__(self) -> Self: ...

    def __exit__(self, *error: object) -> None: ...


@runtime_checkable
class HasEnergyMeter(Protocol):
    """A backend whose devices may count their energy."""

    def meter_energy(self) -> EnergyMeter | None: ...


@runtime_checkable
class Repeating(Protocol):
    """What `Backend.record` returns, where it can also run untimed with no gaps."""

    def repeat(self, times: int) -> None:
        """Returns when the device has finished."""


class Monitor(Protocol):
    """Watches for what distorts timings."""

    def poll(self) -> None: ...

    def flags(self) -> set[str]: ...


@runtime_checkable
class HasPulse(Protocol):
    """A monitor that times fixed work of its own, to show how fast the machine was just then."""

    def pulse_ms(self) -> float | None: ...


class Backend(Protocol):
    device: Device
    timer: str
    replay_timer: str

    def has_fast_gemm(self, dtype: str) -> bool: ...

    def measure_ceilings(self, dtype: str) -> Ceilings: ...

    def time(self, call: Callable[[], Any]) -> tuple[Sample, Any]:
        """Returns one call's time, the device's work included, and its outputs."""

    def record(self, call: Callable[[], Any]) -> Callable[[], tuple[Sample, Any]]:
        """Returns a function that times `call`, without the host's share if the device allows."""

    def compile_ms(self) -> float | None:
        """Returns this process's time in the framework's compiler, or None if it cannot tell."""

    def flush_cache(self) -> None: ...

    def meter_memory(self) -> AbstractContextManager[MemoryMeter]: ...

    def limit_memory(self, limit_bytes: int) -> AbstractContextManager[None]:
        """Fails allocations past this, where the allocator can. The meter's peak is judged too."""

    def size_of(self, outputs: Any) -> int: ...

    def release_memory(self) -> int:
        """Frees what is no longer referenced, and returns the bytes still in use."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def is_usable(self) -> bool:
        """Returns False after an error that leaves this process unable to use the device."""

    def monitor(self, *own_pids: int) -> Monitor:
        """`own_pids` are processes of the implementations, which are not to be flagged."""

    def trace(self, path: Path) -> AbstractContextManager[list[Kernel] | None]:
        """A list is filled on exit with all the kernels, longest first."""


class BackendPackage(Protocol):
    """The module that a workload's `backend` names. It imports its framework only in functions.

    Only `open_backend` is required. Whatever else a module leaves out is as written here.
    """

    # The process that workers fork from imports these modules, under this environment.
    PRELOAD: Sequence[str] = ()
    PRELOAD_ENV: Mapping[str, str] = {}
    # If true, the reference and each implementation's check get a process of their own.
    ISOLATES: bool = False

    def open_backend(self, hardware: HardwareConfig) -> Backend:
        """Raises Unavailable if the framework is missing."""
        raise Unavailable("the backend has no open_backend")

    def keeping_forkable(self) -> AbstractContextManager[None]:
        """Surrounds an import made before workers fork, and raises if they no longer can."""
        raise Unavailable("the backend has no keeping_forkable")

    def start_driver(self, device_kind: str) -> None:
        """Runs in a waiting worker. It must take no device memory, which another may still hold."""
        return None

    def share_compilations(self, folder: Path) -> None:
        """Lets the processes that isolate one point share what they compile."""
        return None

    def read_switches(self) -> dict[str, Any]:
        """Returns the framework's global settings, which each implementation gets its own of."""
        return {}

    def set_switch(self, name: str, value: Any) -> None:
        """Sets one of those to a value that it has had."""
        return None

    def join_ranks(self, hardware: HardwareConfig) -> dict[str, Any]:
        """Joins the other ranks before `open_backend`, and returns the topology."""
        raise Unavailable("the backend has no join_ranks, which ranks need")

    def count_progress(self) -> tuple[int, ...]:
        """Tells another thread how far a silent rank has got. The one with the least is blamed."""
        return ()

    def forget_job(self) -> None:
        """Frees what a rank has kept of one point, before it serves the next."""
        return None


class _LoadedPackage(BackendPackage):
    def __init__(self, name: str) -> None:
        vars(self).update(vars(import_module(name)))


def load_backend(name: str) -> BackendPackage:
    return _LoadedPackage(name)
