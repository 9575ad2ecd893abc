"""The workload's settings, and the sizes that follow from them."""

import random
from dataclasses import dataclass

from omegaconf import MISSING

from bench.backends.torch import TORCH_DEVICES
from bench.core.backend import Device
from bench.core.errors import InputError, require_choice, require_positive, require_range
from bench.core.point import DTYPE_BYTES, Point
from bench.core.workload import Inputs, Problem, Work, Workload


@dataclass
class GrpoLoss(Workload):
    """conf/workload/grpo_loss.yaml has the defaults and their meanings."""

    check_sweep = "check_grpo_loss"

    prompt_fraction: float = MISSING
    ragged: bool = MISSING
    zero_advantage_fraction: float = MISSING
    logit_scale: float = MISSING
    drop_masked: bool = MISSING
    temperature: float = MISSING
    epsilon_low: float = MISSING
    epsilon_high: float = MISSING
    beta: float = MISSING
    loss_type: str = MISSING
    importance_level: str = MISSING
    max_completion_length: int | None = None
    num_items_in_batch: int | None = None

    def validate(self, point: Point) -> None:
        require_range("workload.prompt_fraction", self.prompt_fraction, 0, 1)
        require_range("workload.zero_advantage_fraction", self.zero_advantage_fraction, 0, 1)
        require_positive("workload.logit_scale", self.logit_scale)
        require_positive("workload.temperature", self.temperature)
        require_range("workload.epsilon_low", self.epsilon_low, 1e-6, 0.99)
        require_range("workload.epsilon_high", self.epsilon_high, 1e-6, 100)
        require_range("workload.beta", self.beta, 0)
        require_choice("workload.loss_type", self.loss_type, ["grpo", "bnpo", "dr_grpo", "dapo"])
        require_choice("workload.importance_level", self.importance_level, ["token", "sequence"])
        require_range("workload.max_completion_length", self.max_completion_length, 1)
        require_range("workload.num_items_in_batch", self.num_items_in_batch, 1)
        if self.prompt_fraction == 1:
            raise InputError("workload.prompt_fraction=1: masks every token; use less than 1")

        zero_rows = self.zero_advantage_rows(point)
        setting = f"workload.zero_advantage_fraction={self.zero_advantage_fraction}"
        if self.zero_advantage_fraction and not zero_rows:
            raise InputError(f"{setting}: is no row of {point.batch_size}; raise batch_size")
        if zero_rows == point.batch_size and not self.beta:
            raise InputError(f"{setting}: leaves no gradient to check; lower it or set a beta")

    def work(self, point: Point) -> Work:
        assert point.batch_size and point.seq_len and point.dtype
        tokens = sum(self.completion_lengths(point))
        hidden_size, vocab_size = point.model.hidden_size, point.model.vocab_size
        row_bytes = hidden_size * DTYPE_BYTES[point.dtype]
        positions = point.batch_size * point.seq_len
        # Any token's gradient may be zero, and without a KL term so is a row of zero advantage.
        idle_rows = 0 if self.beta else self.zero_advantage_rows(point)
        return Work(
            flops=3 * 2 * tokens * hidden_size * vocab_size,
            bytes_moved=(2 * vocab_size + tokens + positions) * row_bytes,
            bytes_resident=2 * (vocab_size + positions) * row_bytes,
            counts={"tokens": tokens},
            skippable=1 - (1 - idle_rows / point.batch_size) / 3,
        )

    def build(self, point: Point, device: Device) -> Problem:
        from bench.workloads.grpo_loss.problem import GrpoProblem

        return GrpoProblem(point, TORCH_DEVICES[device.kind])

    def build_inputs(self, point: Point, device: Device) -> Inputs:
        from bench.workloads.grpo_loss.calls import GrpoCalls
        from bench.workloads.grpo_loss.inputs import make_batch, make_objective

        batch, _ = make_batch(point, TORCH_DEVICES[device.kind], exact=False)
        return GrpoCalls(batch, make_objective(point))

    def prompt_length(self, point: Point) -> int:
        assert point.seq_len
        return int(point.seq_len * self.prompt_fraction)

    def completion_lengths(self, point: Point) -> list[int]:
        """The first row is always full."""
        assert point.batch_size and point.seq_len
        full = point.seq_len - self.prompt_length(point)
        shortest = 1 if self.ragged else full
        draw = random.Random(point.seed)
        return [full] + [draw.randint(shortest, full) for _ in range(point.batch_size - 1)]

    def zero_advantage_rows(self, point: Point) -> int:
        assert point.batch_size
        return int(point.batch_size * self.zero_advantage_fraction + 1e-9)
