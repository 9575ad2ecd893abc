"""The record of one point, as stored in result.json."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from bench.core.backend import Ceilings, HasPulse, Kernel, MemoryMeter, Monitor, Sample
from bench.core.check import Deviation
from bench.core.workload import Work

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
TOP_KERNELS = 10
SHARED_DEVICE, BELOW_FLOOR = "shared_device", "below_floor"
UNRANKED_FLAGS = frozenset({SHARED_DEVICE, BELOW_FLOOR})  # such a row's times mean nothing


def rounded(ms: float) -> float:
    """To more digits than any timer has. The rest would triple the time to read a file."""
    return float(f"{ms:.7g}")


class Status(StrEnum):
    OK = "ok"
    OOM = "oom"
    UNAVAILABLE = "unavailable"
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


FAILURES = frozenset({Status.WRONG, Status.ERROR, Status.CRASHED, Status.TIMEOUT})


@dataclass
class Outcome:
    """One implementation at one point in one run."""

    name: str
    entry: dict[str, Any]  # `_target_` and its parameters
    code: str  # a digest of `sources`
    versions: dict[str, str]  # of the libraries that it requires
    known_issue: str | None = None
    status: Status = Status.OK
    reason: str | None = None
    check: dict[str, Deviation] = field(default_factory=dict)
    recheck: dict[str, Deviation] = field(default_factory=dict)
    timer: str | None = None
    cold_l2: bool = False
    setup_ms: float | None = None
    first_call_ms: float | None = None
    compile_ms: float | None = None
    warmup_ms: list[float] = field(default_factory=list)
    samples_ms: list[float] = field(default_factory=list)
    phases_ms: dict[str, list[float]] = field(default_factory=dict)
    yardsticks_ms: dict[str, list[float]] = field(default_factory=dict)
    peak_memory_bytes: int | None = None
    extra_memory_bytes: int | None = None
    flags: list[str] = field(default_factory=list)
    held_memory_bytes: dict[str, int] = field(default_factory=dict)  # at named moments
    metrics: dict[str, float] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    rank_samples_ms: list[list[float]] = field(default_factory=list)  # by sample, then by rank
    rank_peak_memory_bytes: list[int] = field(default_factory=list)
    pulse_ms: float | None = None  # of the monitor's fixed work, during the rounds
    energy_j: float | None = None  # of one call, over all its GPUs
    kernel_ms: float | None = None  # of all the kernels in a traced call
    top_kernels: list[Kernel] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)  # the digests of the code that it ran

    def add_sample(self, sample: Sample) -> None:
        self.samples_ms.append(rounded(sample.ms))
        if sample.ranks_ms:
            self.rank_samples_ms.append(list(map(rounded, sample.ranks_ms)))
        for name, ms in sample.phases_ms.items():
            self.phases_ms.setdefault(name, []).append(rounded(ms))

    def record_memory(self, meter: MemoryMeter, input_bytes: int, output_bytes: int) -> None:
        self.peak_memory_bytes = input_bytes + meter.peak_bytes
        self.extra_memory_bytes = max(0, meter.peak_bytes - output_bytes)
        self.held_memory_bytes = {name: input_bytes + n for name, n in meter.held_bytes.items()}
        if getattr(meter, "is_upper_bound", False):
            self.flag("peak_is_bound")

    def record_conditions(self, monitor: Monitor) -> None:
        self.flag(*monitor.flags())
        self.pulse_ms = monitor.pulse_ms() if isinstance(monitor, HasPulse) else None

    def record_kernels(self, kernels: list[Kernel]) -> None:
        self.kernel_ms = sum(kernel.ms for kernel in kernels) if kernels else None
        self.top_kernels = kernels[:TOP_KERNELS]

    def flag(self, *flags: str) -> None:
        self.flags = sorted({*self.flags, *flags})

    def remark(self, flag: str, reason: str) -> None:
        """Flags the row, and says why unless it has a failure to explain."""
        if flag not in self.flags and self.status == Status.OK:
            self.reason = "; ".join(filter(None, (self.reason, reason)))
        self.flag(flag)

    def fail(self, status: Status, reason: str) -> None:
        """A wrong answer stays on record, whatever happens afterwards."""
        if self.status != Status.WRONG:
            self.status, self.reason = status, reason

    def drop_timings(self) -> None:
        self.samples_ms, self.phases_ms, self.yardsticks_ms = [], {}, {}
        self.rank_samples_ms, self.energy_j = [], None


@dataclass
class Result:
    id: str
    point: dict[str, Any]
    config: dict[str, Any]
    provenance: dict[str, Any]
    work: Work
    ceilings: Ceilings
    floor_ms: float
    implementations: dict[str, Outcome] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
