"""The workload's settings, and the least that one layer must do on one rank."""

from dataclasses import dataclass
from typing import Any

from bench.core.backend import Device
from bench.core.errors import InputError, Unavailable, require_range
from bench.core.model import ModelConfig
from bench.core.point import DTYPE_BYTES, Point
from bench.core.workload import Problem, Work, Workload

MAX_LAYERS = 1000


@dataclass
class TpQkNorm(Workload):
    distributed = True
    replayed = True

    eps: float = 1e-6
    layers: int = 8  # with buffers of their own, in one graph

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        heads, kv_heads, head_dim = model.attention_shape()
        return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}

    def widths(self, model: ModelConfig) -> tuple[int, int]:
        """Of q and k, before they are split."""
        heads, kv_heads, head_dim = model.attention_shape()
        return heads * head_dim, kv_heads * head_dim

    def validate(self, point: Point) -> None:
        require_range("workload.eps", self.eps, 0, 1)
        require_range("workload.layers", self.layers, 1, MAX_LAYERS)
        if not point.model.num_attention_heads or not all(self.widths(point.model)):
            raise InputError(
                f"model={point.model.name}: needs model.num_attention_heads and model.head_dim"
            )

    def work(self, point: Point) -> Work:
        assert point.batch_size and point.dtype
        width, value_bytes = (
            sum(self.widths(point.model)) / point.hardware.ranks,
            DTYPE_BYTES[point.dtype],
        )
        values = point.batch_size * width
        moved = (2 * values + width) * value_bytes
        counts = {"tokens": point.batch_size, "gb": moved / 1e9}
        return Work(4 * values, moved, self.layers * moved, counts, repeats=self.layers)

    def build(self, point: Point, device: Device) -> Problem:
        from bench.workloads.tp_qknorm.problem import QkNormProblem

        for name, width in zip("qk", self.widths(point.model), strict=True):
            if width % point.hardware.ranks:
                raise Unavailable(
                    f"{name}'s width of {width} does not divide among {point.hardware.ranks} "
                    "ranks; choose another hardware.world_size"
                )
        return QkNormProblem(point, device)
