"""What the harness needs from a framework on a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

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
        """One call's time, the device's work included, and its outputs."""

    def record(self, call: Callable[[], Any]) -> Callable[[], tuple[Sample, Any]]:
        """What times `call` again and again, without the host's share where the device allows."""

    def compile_ms(self) -> float:
        """The time that this process has spent in the framework's compiler."""

    def flush_cache(self) -> None: ...

    def meter_memory(self) -> AbstractContextManager[MemoryMeter]: ...

    def limit_memory(self, limit_bytes: int) -> AbstractContextManager[None]:
        """Fails allocations past this, where the allocator can. The meter's peak is judged too."""

    def size_of(self, outputs: Any) -> int: ...

    def release_memory(self) -> int:
        """Frees what is no longer referenced, and returns the bytes still in use."""

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def is_usable(self) -> bool:
        """False after an error that leaves this process unable to use the device."""

    def monitor(self) -> Monitor: ...

    def trace(self, path: Path) -> AbstractContextManager[list[Kernel] | None]:
        """A list is filled on exit with all the kernels, longest first."""
