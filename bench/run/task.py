"""A planned point fitted to the device: what can run, how it is sampled, how long it may take."""

import math
from dataclasses import dataclass, replace

from bench.core.errors import InputError
from bench.core.hardware import ALL_GPUS, HARDWARE_OF_DEVICE, TORCHRUN
from bench.core.point import Point
from bench.core.result import Outcome, Status
from bench.core.workload import Work
from bench.run.compose import blaming_workload, require_valid
from bench.run.entries import Entry
from bench.run.plan import Planned
from bench.run.provenance import source_digest
from bench.run.survey import Survey

# Rough figures, for the estimate alone. It corrects itself as the launch goes on.
# The reference is in fp32, as are some peers' steps, which weighs more beside 16-bit GEMMs.
CALL_FLOORS = {"fp32": 1.4, "16-bit": 2.3}
REFERENCE_FLOORS = {"fp32": 1.7, "16-bit": 8.0}
WORKER_START_S = 3
LOAD_AND_COMPILE_S = 5


@dataclass(frozen=True)
class Estimate:
    reference_s: float
    check_s: float  # for each implementation
    timing_s: float  # for each implementation

    def seconds(self, checked: int, timed: int) -> float:
        return (checked > 0) * self.reference_s + checked * self.check_s + timed * self.timing_s


@dataclass(frozen=True)
class Task:
    point: Point  # with `auto` resolved
    entries: list[Entry]
    refusals: dict[str, tuple[Status, str]]  # the rows that need no worker
    survey: Survey
    work: Work

    @property
    def runnable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.name not in self.refusals]

    @property
    def floor_ms(self) -> float:
        return self.work.floor_ms(self.survey.ceilings)

    @property
    def single_call(self) -> bool:
        point = self.point
        if point.profile or point.hardware.launcher or point.workload.replayed:
            return False
        is_slow = point.measure.allows_one_call(self.floor_ms)
        return is_slow and point.workload.can_time_first_call(point)

    @property
    def estimate(self) -> Estimate:
        if self.survey.obstacle:
            return Estimate(0, 0, 0)
        measure = self.point.measure
        compute_s = self.work.flops / self.survey.ceilings.mixed_gemm_flops_per_s
        floor_s = max(compute_s, self.floor_ms / 1e3) * self.work.repeats
        width = "fp32" if self.survey.dtype == "fp32" else "16-bit"
        call_s, reference_s = CALL_FLOORS[width] * floor_s, REFERENCE_FLOORS[width] * floor_s
        if self.single_call:
            return Estimate(WORKER_START_S + reference_s, LOAD_AND_COMPILE_S + call_s, 0)
        sampling_s = max(call_s, min(measure.budget_s, measure.max_samples * call_s))
        if measure.samples:
            sampling_s = measure.samples * call_s
        other_calls = measure.warmup_calls(1e3 * call_s) + 1
        return Estimate(
            WORKER_START_S + 2 * reference_s + sampling_s,
            LOAD_AND_COMPILE_S + 2 * call_s,
            sampling_s + other_calls * call_s,
        )

    @property
    def estimate_s(self) -> float:
        return self.estimate.seconds(len(self.runnable), len(self.runnable))

    @property
    def memory_bytes(self) -> int:
        return _memory_bytes(self.point, self.survey)

    def resized(self, axis: str, size: int) -> "Task":
        """Raises InputError if the workload's settings do not allow this size."""
        point = replace(self.point)
        setattr(point, axis, size)
        require_valid(point)
        return fit_to_device(Planned(point, self.entries, []), self.survey)

    def blank_outcome(self, entry: Entry) -> Outcome:
        workload = self.point.workload
        names = (entry.config["_target_"], workload._target_, workload.backend)
        code = source_digest(frozenset(name.partition(".")[0] for name in names))
        return Outcome(entry.name, entry.config, code, entry.versions(), entry.known_issue)


def on_device(point: Point, survey: Survey) -> Point:
    """With `auto` resolved."""
    kind, hardware = survey.device.kind, point.hardware
    name = HARDWARE_OF_DEVICE[kind] if hardware.name == "auto" else hardware.name
    hardware = replace(hardware, name=name, device=kind)
    if hardware.launcher and hardware.world_size is None:
        hardware.world_size = max(1, survey.gpus) * hardware.nnodes
    if hardware.mesh and hardware.mesh[0] == ALL_GPUS:
        fewest, tp = hardware.mesh_shape
        hardware.mesh = [fewest * max(1, survey.gpus // hardware.devices_per_node), tp]
    return replace(point, hardware=hardware, dtype=point.dtype and survey.dtype)


def require_gpus(point: Point, survey: Survey) -> None:
    """On the node that was surveyed."""
    hardware = point.hardware
    is_short = hardware.launcher and hardware.ranks_per_node > survey.gpus > 0
    if is_short and not hardware.share_device:
        raise InputError(
            f"hardware.world_size={hardware.world_size}: needs {hardware.ranks_per_node} GPUs on "
            f"this node, which has {survey.gpus}; hardware.share_device=true would check the "
            "results, but not time them fairly"
        )


def fit_to_device(planned: Planned, survey: Survey) -> Task:
    point = on_device(planned.point, survey)
    with blaming_workload(point):
        work = point.workload.work(point)
        resident_bytes = work.bytes_resident
    room_bytes = _memory_bytes(point, survey)
    room = "the device has" if room_bytes == survey.device.memory_bytes else "a rank's share is"
    if room_bytes == point.hardware.memory_limit_bytes:
        room = "the limit is"
    refusals, as_ranks = {}, point.hardware.launcher == TORCHRUN
    for entry in planned.entries:
        obstacles = (survey.obstacle, entry.obstacle(survey.device, as_ranks))
        if obstacle := "; ".join(filter(None, obstacles)):
            refusals[entry.name] = (Status.UNAVAILABLE, obstacle)
        elif resident_bytes > room_bytes:
            refusals[entry.name] = (
                Status.OOM,
                f"by estimate: the inputs and outputs alone take {resident_bytes / 2**30:.1f} "
                f"GiB, and {room} {room_bytes / 2**30:.1f}",
            )
    return Task(point, planned.entries, refusals, survey, work)


def _memory_bytes(point: Point, survey: Survey) -> int:
    sharers = math.ceil(point.hardware.ranks_per_node / max(1, survey.gpus))
    share, limit = survey.device.memory_bytes // sharers, point.hardware.memory_limit_bytes
    return share if limit is None else min(limit, share)
