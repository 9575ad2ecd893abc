"""Fits a point to its device: what can run, how it is sampled, and its least time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bench.core.errors import InputError
from bench.core.hardware import ALL_GPUS, HARDWARE_OF_DEVICE, TORCHRUN
from bench.core.point import Point
from bench.core.result import Outcome, Status
from bench.core.workload import Work
from bench.run.entries import Entry
from bench.run.identity import code_of, fixed_sources
from bench.run.messages import DeviceInfo
from bench.run.plan.compose import blaming_workload, require_valid
from bench.run.plan.points import Planned

CHECKED_CALLS = 2  # before and after the timed ones


@dataclass(frozen=True)
class Task:
    planned: Planned
    point: Point  # with `auto` resolved
    entries: list[Entry]
    refusals: dict[str, tuple[Status, str]]  # the rows that need no worker
    info: DeviceInfo
    work: Work
    number: int = 0  # its place in the plan
    label: str = ""
    finished: Mapping[str, int] = field(default_factory=dict)  # stored replicates, by entry
    placement: Mapping[str, Any] = field(default_factory=dict)  # its GPU or Slurm job
    turns: str | None = None  # as in a Job

    def runs(self) -> list["Task"]:
        """Returns a task for each result file that is left to write."""
        runs, replicates = [], self.point.measure.replicates
        for replicate in range(1, replicates + 1):
            label = self.label + f" run={replicate}" * (replicates > 1)
            left = [e for e in self.entries if self.finished.get(e.name, 0) < replicate]
            if self.point.find_max:  # Each implementation ends at a size of its own.
                runs += [replace(self, entries=[e], label=f"{label} {e.name}") for e in left]
            elif left:
                runs.append(replace(self, entries=left, label=label))
        return runs

    @property
    def runnable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.name not in self.refusals]

    @property
    def floor_ms(self) -> float:
        return self.work.floor_ms(self.info.ceilings)

    @property
    def single_call(self) -> bool:
        point = self.point
        if point.profile or point.hardware.launcher or point.workload.replayed or self.turns:
            return False
        is_slow = point.measure.allows_one_call(self.floor_ms) and self.info.knows_compile_time
        return is_slow and point.workload.can_time_first_call(point)

    @property
    def least_call_s(self) -> float:
        """The time of a call at the device's full speed. A real one can take 30 times as long."""
        if self.info.obstacle:
            return 0
        compute_s = self.work.flops / self.info.ceilings.mixed_gemm_flops_per_s
        return max(compute_s, self.floor_ms / 1e3) * self.work.repeats

    @property
    def least_s(self) -> float:
        """The time of all its calls at that speed, with no start-up, compiling or reference."""
        measure, call_s = self.point.measure, self.least_call_s
        if self.single_call:
            return len(self.runnable) * call_s
        sampling_s = max(call_s, min(measure.budget_s, measure.min_samples * call_s))
        if measure.samples:
            sampling_s = measure.samples * call_s
        warmup = 1 if measure.warmup is None else measure.warmup
        return len(self.runnable) * (sampling_s + (CHECKED_CALLS + warmup) * call_s)

    @property
    def memory_bytes(self) -> int:
        return _memory_bytes(self.point, self.info)

    def allows(self, key: str, size: int) -> bool:
        """Whether the point's other settings allow this value."""
        try:
            require_valid(self.point.resized(key, size))
        except InputError:
            return False
        return True

    def resized(self, key: str, size: int) -> "Task":
        point = self.point.resized(key, size)
        return fit_to_device(Planned(point, self.entries, self.planned.overrides), self.info)

    def blank_outcome(self, entry: Entry) -> Outcome:
        workload = self.point.workload
        sources = fixed_sources([*entry.targets, workload._target_, workload.backend])
        code, versions = code_of(sources), entry.versions()
        return Outcome(entry.name, entry.config, code, versions, entry.known_issue, sources=sources)


def on_device(point: Point, info: DeviceInfo) -> Point:
    """Resolves `auto`, and the counts that stand for all GPUs."""
    kind, hardware = info.device.kind, point.hardware
    name = HARDWARE_OF_DEVICE[kind] if hardware.name == "auto" else hardware.name
    hardware = replace(hardware, name=name, device=kind)
    if hardware.launcher and hardware.world_size is None:
        hardware.world_size = max(1, info.gpus) * hardware.nnodes
    if hardware.mesh and hardware.mesh[0] == ALL_GPUS:
        fewest, tp = hardware.mesh_shape
        hardware.mesh = [fewest * max(1, info.gpus // hardware.devices_per_node), tp]
    return replace(point, hardware=hardware, dtype=point.dtype and info.dtype)


def require_gpus(point: Point, info: DeviceInfo) -> None:
    """Raises InputError if this node has fewer GPUs than the point has ranks for it."""
    hardware = point.hardware
    is_short = hardware.launcher and hardware.ranks_per_node > info.gpus > 0
    if is_short and not hardware.share_device:
        raise InputError(
            f"hardware.world_size={hardware.world_size}: needs {hardware.ranks_per_node} GPUs on "
            f"this node, which has {info.gpus}; hardware.share_device=true would check the "
            "results, but not time them fairly"
        )


def fit_to_device(planned: Planned, info: DeviceInfo) -> Task:
    point = on_device(planned.point, info)
    with blaming_workload(point):
        work = point.workload.work(point)
        resident_bytes = work.bytes_resident
    room_bytes = _memory_bytes(point, info)
    room = "the device has" if room_bytes == info.device.memory_bytes else "a rank's share is"
    if room_bytes == point.hardware.memory_limit_bytes:
        room = "the limit is"
    refusals, as_ranks = {}, point.hardware.launcher == TORCHRUN
    for entry in planned.entries:
        obstacles = (info.obstacle, entry.obstacle(info.device, as_ranks))
        if obstacle := "; ".join(filter(None, obstacles)):
            refusals[entry.name] = (Status.UNAVAILABLE, obstacle)
        elif resident_bytes > room_bytes:
            refusals[entry.name] = (
                Status.OOM,
                f"by estimate: the inputs and outputs alone take {resident_bytes / 2**30:.1f} "
                f"GiB, and {room} {room_bytes / 2**30:.1f}",
            )
    return Task(planned, point, planned.entries, refusals, info, work)


def _memory_bytes(point: Point, info: DeviceInfo) -> int:
    sharers = math.ceil(point.hardware.ranks_per_node / max(1, info.gpus))
    share, limit = info.device.memory_bytes // sharers, point.hardware.memory_limit_bytes
    return share if limit is None else min(limit, share)
