"""The workload of `rlsweep.measure`, whose functions are in the modules that bundle.py writes."""

from dataclasses import dataclass, field
from typing import Any

from bench.core.backend import Device
from bench.core.model import ModelConfig
from bench.core.point import Point
from bench.core.workload import Problem, Work, Workload

PACKAGE = "rlsweep_functions"


@dataclass
class Functions(Workload):
    grid: dict[str, Any] = field(default_factory=dict)  # each key's values, as reports show them
    at: dict[str, int] = field(default_factory=dict)  # which of those this point has
    backward: bool = False
    in_place: bool = False  # whether any function is
    graph: bool | None = None
    problem_digest: str = ""  # of the inputs and the reference

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("backward", "graph", "problem_digest")}

    def columns(self) -> dict[str, Any]:
        return {key: values[self.at[key]] for key, values in self.grid.items()}

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        return {}

    def work(self, point: Point) -> Work:
        return Work(0, 0, 0, {})  # Only a worker runs the user's functions, and its problem tells.

    def build(self, point: Point, device: Device) -> Problem:
        from importlib import import_module

        from bench.measure.problem import FunctionsProblem

        return FunctionsProblem(point, device, import_module(f"{PACKAGE}.problem").build())
