"""The workload's settings. `seq_len` is the length of the kernel's chain of additions."""

from dataclasses import dataclass
from typing import Any

from bench.core.backend import Device
from bench.core.errors import require_range
from bench.core.model import ModelConfig
from bench.core.point import Point
from bench.core.workload import Problem, Work, Workload

VALUES = 4096
MAX_ADDITIONS = 2**23  # fp32 counts exactly to twice this
MAX_REPEATS = 10_000


@dataclass
class Calibration(Workload):
    graph: bool = True
    repeats: int = 8

    @property
    def replayed(self) -> bool:  # type: ignore[override]
        return self.graph

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        return {}

    def validate(self, point: Point) -> None:
        require_range("seq_len", point.seq_len, 1, MAX_ADDITIONS)
        require_range("workload.repeats", self.repeats, 1, MAX_REPEATS)

    def work(self, point: Point) -> Work:
        assert point.seq_len
        return Work(VALUES * point.seq_len, 8 * VALUES, 8 * VALUES, {}, repeats=self.repeats)

    def build(self, point: Point, device: Device) -> Problem:
        from bench.workloads.calibration.problem import ChainProblem

        return ChainProblem(point, device)
