"""What the launcher and a worker send each other."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Self

from bench.core.backend import Ceilings, Device
from bench.core.point import Point
from bench.core.result import Outcome
from bench.core.workload import Work
from bench.run.entries import Entry

Send = Callable[[Any], None]


@dataclass(frozen=True)
class DeviceQuery:
    """The settings of a point that decide which device it gets."""

    backend: str
    hardware: str
    device: str
    dtype: str
    mesh: tuple[int, int] | None = None
    nnodes: int = 1  # of the mesh

    @classmethod
    def of(cls, point: Point) -> Self:
        hardware = point.hardware
        device = hardware.device if hardware.devices is None else "gpu"
        mesh = (hardware.mesh_shape, hardware.nnodes) if hardware.mesh else (None, 1)
        return cls(point.workload.backend, hardware.name, device, point.dtype or "auto", *mesh)


@dataclass(frozen=True)
class DeviceInfo:
    device: Device
    dtype: str  # with `auto` resolved
    has_fast_gemm: bool
    ceilings: Ceilings
    gpus: int = 0  # that a process here can see
    knows_compile_time: bool = True
    obstacle: str | None = None  # why no device was opened, which makes the rest a placeholder
    uuids: tuple[str, ...] = ()  # of the GPUs that a process here can see, in order
    host_cpu: str | None = None  # of the worker, which need not be on the launcher's machine

    @classmethod
    def unknown(cls, query: DeviceQuery, obstacle: str) -> Self:
        device = Device(query.device.replace("auto", "cpu"), "no device", 0, {})
        dtype = query.dtype.replace("auto", "bf16")
        return cls(device, dtype, True, Ceilings(0, 0, 0), obstacle=obstacle)


class Stage(Enum):
    """A worker's share of a point. A point is split where a memory peak cannot be reset."""

    WHOLE = auto()
    SOLVE = auto()  # computes the reference
    CHECK = auto()  # checks one implementation
    TIME = auto()  # times all that were checked
    FIT = auto()  # calls one implementation once, unchecked, for `find_max`


@dataclass(frozen=True)
class Job:
    point: Point
    entries: list[Entry]
    outcomes: dict[str, Outcome]  # by name; blank, or as an earlier stage left them
    single_call: bool  # the checked call is the only sample
    folder: Path
    repeats: int = 1  # of the work, in one call
    stage: Stage = Stage.WHOLE
    solution: bytes | None = None  # pickled, so that the launcher imports nothing for it
    scratch: Path | None = None  # shared by a point's stages
    turns: str | None = None  # the socket at which it asks to take a sample, under `rlsweep ab`


@dataclass(frozen=True)
class Step:
    """What the worker does next. If it dies or hangs there, `name` is to blame."""

    activity: str
    name: str | None = None  # None for work on behalf of all
    limited: bool = False  # an implementation's own code, under `timeout_s`


@dataclass(frozen=True)
class Solved:
    solution: bytes | None
    sources: dict[str, str]  # the digests of the files that computed it


@dataclass(frozen=True)
class Sized:
    """The point as it is really measured, where that was not known before it ran."""

    point: Point
    work: Work
    tries: list[dict[str, Any]] | None = None  # of `find_max`


@dataclass(frozen=True)
class Checked:
    """An implementation has been checked, and is yet to be timed."""

    outcome: Outcome


class Cause(Enum):
    """What decided a row's status."""

    IMPLEMENTATION = auto()
    WORKLOAD = auto()  # its inputs or its reference
    SIGKILL = auto()  # as the out-of-memory killer sends


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    cause: Cause = Cause.IMPLEMENTATION


@dataclass(frozen=True)
class Tried:
    """`find_max` has tried an implementation at one size."""

    point: Point
    outcome: Outcome


@dataclass(frozen=True)
class Apart:
    """This implementation needs a worker to itself."""

    name: str


@dataclass(frozen=True)
class Leaving:
    """The worker ends by choice. A new one takes on whatever is unfinished."""

    is_sound: bool = True  # whether it could still use its device
