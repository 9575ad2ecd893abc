"""What a workload gives the harness."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, runtime_checkable

from omegaconf import MISSING

from bench.core.backend import CACHE_FLUSH_BYTES, Ceilings, Device
from bench.core.check import Deviation
from bench.core.model import HEAD_KEYS, ModelConfig

if TYPE_CHECKING:
    from bench.core.point import Point

TIME_UNITS = {"ms": ("ms", 1), "us": ("µs", 1000)}  # how each is shown, and its count in a ms
# Narrower types run a GEMM up to 2.5 times as fast, and a busy machine's ceilings read low.
FLOOR_MARGIN = 4


@dataclass(frozen=True)
class PhaseWork:
    """The least that a phase must do. It gives the column `<phase>_floor_ratio`."""

    flops: float
    bytes_moved: float
    steps: int | None = None  # gives the column `<phase>_step_ms`

    def floor_ms(self, ceilings: Ceilings) -> float:
        if not ceilings.gemm_flops_per_s:  # no device could be opened
            return 0.0
        compute_s = self.flops / ceilings.gemm_flops_per_s
        return 1e3 * max(compute_s, self.bytes_moved / ceilings.copy_bytes_per_s)


@dataclass(frozen=True)
class Work:
    """The least that one call must do, on each rank or each device of a mesh."""

    flops: float
    bytes_moved: float
    bytes_resident: float  # inputs and outputs
    counts: dict[str, float]  # each becomes the column `<name>_per_s`
    phases: dict[str, PhaseWork] = field(default_factory=dict)  # that follow one another
    repeats: int = 1  # how often what `prepare` returns does all this; a sample is their mean
    has_mfu: bool = False  # gives the column `mfu`: these FLOPs' rate over the GEMM rate
    skippable: float = 0.0  # the share of the work that may be left out, such as zero gradients

    def floor_ms(self, ceilings: Ceilings) -> float:
        whole_ms = PhaseWork(self.flops, self.bytes_moved).floor_ms(ceilings)
        return max(whole_ms, sum(phase.floor_ms(ceilings) for phase in self.phases.values()))

    def least_credible_ms(self, ceilings: Ceilings) -> float:
        """Returns the time below which neither skipped work nor a cache explains a call."""
        fits_cache = self.bytes_resident <= CACHE_FLUSH_BYTES
        floor_ms = self.floor_ms(
            replace(ceilings, copy_bytes_per_s=math.inf) if fits_cache else ceilings
        )
        return floor_ms * (1 - self.skippable) / FLOOR_MARGIN


class Inputs(Protocol):
    """One point's seeded inputs, living in a worker."""

    @property
    def input_bytes(self) -> int: ...

    def setup_arguments(self) -> tuple[Any, ...]:
        """What an implementation's `setup` is given."""

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Any]:
        """One timed call, which returns its outputs. What is done here is not timed."""


class Problem(Inputs, Protocol):
    """The inputs with their reference."""

    def check(self, outputs: Any) -> dict[str, Deviation]: ...

    def restore_inputs(self) -> list[str]:
        """Undoes any change to the inputs, and names those that had changed."""

    def change_inputs(self) -> None:
        """Writes new values over the inputs, and updates the reference."""


class Solution(Protocol):
    """A point's reference, small enough to pickle, for workers that must not compute it."""

    def build(self, point: Point, device: Device) -> Problem: ...


@runtime_checkable
class HasVariants(Protocol):
    """A problem that gives every timed call other inputs, so that no answer can be remembered.

    Both methods run around each warm-up and timed call, outside the timer, and must be cheap.
    """

    def vary_inputs(self, variant: int) -> None:
        """Changes the inputs' values in place, and leaves the amount of work as it is.

        Variant 0 brings back the values that `check` and `restore_inputs` know. The harness uses
        every other number once, and the same one on all ranks.
        """

    def spot_check(self, outputs: Any) -> dict[str, Deviation]:
        """Judges the outputs of a timed call on the current variant, or a sample of them."""


@runtime_checkable
class HasWork(Protocol):
    """A problem whose size is known only once it is built. It overrules its workload."""

    replayed: bool

    def work(self) -> Work: ...


@runtime_checkable
class HasProbe(Protocol):
    """A problem whose first check wants more outputs than a timed call makes."""

    def prepare_probe(self, implementation: Callable[..., Any]) -> Callable[[], Any]: ...


@runtime_checkable
class HasMiniature(Protocol):
    """A problem with a small copy of itself, on which a tighter check is possible."""

    def check_miniature(self, build: Callable[[], Any]) -> dict[str, Deviation]:
        """Runs once, outside all meters. `build` makes a new instance, which is not yet set up."""


@runtime_checkable
class HasYardsticks(Protocol):
    """A problem with bare work to hold its implementations against."""

    def yardsticks(self) -> Mapping[str, Callable[[], Any]]:
        """Unchecked work to time in the same rounds; each gives the column `<name>_ratio`."""


@runtime_checkable
class HasMetrics(Protocol):
    """A problem with more to say of outputs that are timed."""

    def metrics(self, outputs: Any) -> dict[str, float]:
        """By column."""


@runtime_checkable
class HasTexts(Protocol):
    """A problem whose outputs can be read."""

    def texts(self, outputs: Any) -> list[str]:
        """Kept in the result, and printed under `workload.show_text`."""


@dataclass
class Workload:
    """The schema of a `conf/workload` file. Subclasses add settings, and import no framework."""

    distributed: ClassVar[bool] = False  # it runs as ranks, in the framework's default group
    sharded: ClassVar[bool] = False  # it runs on a mesh of devices
    replayed: ClassVar[bool] = False  # a GPU times its calls as replays of a CUDA graph
    check_sweep: ClassVar[str | None] = None  # a sweep of hard settings for a user's own entry

    _target_: str = MISSING
    name: str = MISSING
    description: str = ""  # what one call is, in one line for `--help` and the reports
    backend: str = MISSING  # the package that times it
    baseline: str = MISSING  # the implementation that `speedup` is relative to
    axes: list[str] = field(default_factory=list)  # the common axes that it uses
    implementations: dict[str, Any] = field(default_factory=dict)
    tables: list[list[str]] = field(default_factory=list)  # of metrics, shown below the main one
    show_text: bool = False
    time_unit: str = "ms"  # of the printed tables; columns are always in ms
    # What its columns and settings mean, by name. Reports print those that they show.
    glossary: dict[str, str] = field(default_factory=dict, kw_only=True)

    def settings(self) -> dict[str, Any]:
        """The subclass's own fields: those that say what is computed."""
        common = {entry.name for entry in fields(Workload)}
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in common}

    def columns(self) -> dict[str, Any]:
        """Returns further keys of its points, which reports always show, under these names."""
        return {}

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        """What it takes from the model, and so what tells its points apart."""
        return {name: getattr(model, name) for name in HEAD_KEYS}

    def can_time_first_call(self, point: Point) -> bool:
        """Whether, less compilation, it may be the only sample of calls that are slow."""
        return True

    def validate(self, point: Point) -> None:
        """Raises InputError for settings that cannot run."""

    def work(self, point: Point) -> Work:
        raise NotImplementedError

    def build(self, point: Point, device: Device) -> Problem:
        raise NotImplementedError

    def solve(self, point: Point, device: Device) -> Solution | None:
        """Where each implementation gets a process, this runs once, and stands in for `build`."""
        return None

    def describe_inputs(self, point: Point) -> Sequence[str]:
        """Lines that every launch prints first, such as how it has read an input file."""
        return ()

    def preview(self, point: Point) -> list[str]:
        """Lines for `dry_run`, which knows no device. By default, the estimate of memory."""
        dtype, hardware = "bf16" if point.dtype == "auto" else point.dtype, point.hardware
        where = f" in {dtype}" if dtype else ""
        if hardware.launcher:  # the GPUs are not counted yet, so a node stands for one
            hardware = replace(hardware, world_size=hardware.world_size or hardware.nnodes)
            where += f", for each rank of {hardware.ranks}"
        size = self.work(replace(point, dtype=dtype, hardware=hardware)).bytes_resident
        shown = f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
        return [f"memory: at least {shown}{where}"] if size else []

    def build_inputs(self, point: Point, device: Device) -> Inputs:
        """For the unchecked tries of `find_max`; worth overriding where the reference is slow."""
        return self.build(point, device)
