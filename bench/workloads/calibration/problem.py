"""The kernel's inputs, and what other timers say of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

from bench.backends.torch.problem import TensorProblem
from bench.core.backend import Device
from bench.core.point import Point
from bench.workloads.calibration.config import VALUES

AUTORANGE_S = 0.5


def add(values: Tensor, additions: Tensor) -> Tensor:
    return values + additions


class ChainProblem(TensorProblem):
    def __init__(self, point: Point, device: Device) -> None:
        def make_inputs() -> dict[str, Tensor]:
            assert point.seq_len
            values = torch.randint(point.seq_len + 1, [VALUES]).float()
            return {"values": values, "additions": torch.tensor([point.seq_len], dtype=torch.int32)}

        super().__init__(point, device, make_inputs, add)
        self._repeats = point.workload.repeats

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Any]:
        once = self._once = super().prepare(implementation)
        return lambda: [once() for _ in range(self._repeats)][-1]

    def metrics(self, outputs: Any) -> dict[str, float]:
        """Each timer's median, of the implementation that was prepared last."""
        timer = Timer("call()", globals={"call": self._once}, num_threads=torch.get_num_threads())
        times = {
            "torch_benchmark_ms": 1e3 * timer.blocked_autorange(min_run_time=AUTORANGE_S).median
        }
        if self._device.type == "cuda":
            from triton.testing import do_bench, do_bench_cudagraph

            for peer in (do_bench, do_bench_cudagraph):
                times[f"{peer.__name__}_ms"] = peer(self._once, return_mode="median")
        return times
