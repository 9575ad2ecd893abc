"""The workload's settings."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from bench.core.backend import Device
from bench.core.errors import InputError, require_choice, require_range
from bench.core.model import ModelConfig
from bench.core.point import DTYPE_BYTES, MAX_BATCH_SIZE, MAX_SIZE, Point
from bench.core.shape import Shape
from bench.core.workload import Problem, Work
from bench.workloads.decoding.config import Groups
from bench.workloads.decoding.source import require_positions, require_usable, whole_model_keys
from bench.workloads.grpo_step.interface import OPTIMIZER_STATES, Step
from bench.workloads.grpo_step.work import step_work

MAX_BETA = 100


@dataclass
class GrpoStep(Groups):
    """conf/workload/grpo_step.yaml has the defaults and their meanings."""

    check_sweep = "check_grpo_step"

    micro_batch: int = MISSING
    checkpointing: bool = MISSING
    lora_rank: int = MISSING
    beta: float = MISSING
    optimizer: str = MISSING

    def __post_init__(self) -> None:
        super().__post_init__()
        self.optimizer = self.optimizer.lower()

    def model_keys(self, model: ModelConfig) -> dict[str, Any]:
        return whole_model_keys(model)

    def can_time_first_call(self, point: Point) -> bool:
        return point.hardware.device == "cpu"  # a GPU's first step tunes kernels and records graphs

    def validate(self, point: Point) -> None:
        if self.group_size(point) < 2:
            raise InputError("batch_size=1: is the group, which needs two rows to have advantages")
        if self.prompt_len is None:
            raise InputError("workload.prompt_len=null: needs a number, since prompts are random")
        if point.dtype == "fp16":
            raise InputError("dtype=fp16: transformers trains no fp16 weights; use bf16 or fp32")
        super().validate(point)
        require_range("workload.micro_batch", self.micro_batch, 1, MAX_BATCH_SIZE)
        if self.rows(point) % self.micro_batch:
            raise InputError(
                f"workload.micro_batch={self.micro_batch}: must divide the step's "
                f"{self.rows(point)} rows, which are workload.num_prompts times batch_size"
            )
        require_range("workload.lora_rank", self.lora_rank, 0, MAX_SIZE)
        require_range("workload.beta", self.beta, 0, MAX_BETA)
        require_choice("workload.optimizer", self.optimizer, OPTIMIZER_STATES)
        require_usable(point.model)
        require_positions(point.model, self.prompt_len, self.new_tokens)

    def step(self, point: Point) -> Step:
        assert self.prompt_len and point.seed is not None
        return Step(
            self.num_prompts,
            self.group_size(point),
            self.prompt_len,
            self.new_tokens,
            tuple(self.completion_lengths(point) or [self.new_tokens] * self.rows(point)),
            self.micro_batch,
            self.checkpointing,
            self.lora_rank,
            self.beta,
            self.optimizer,
            point.seed,
            point.hardware.memory_limit_bytes,
        )

    def work(self, point: Point) -> Work:
        assert point.dtype
        return step_work(Shape.of(point.model), DTYPE_BYTES[point.dtype], self.step(point))

    def build(self, point: Point, device: Device) -> Problem:
        from bench.workloads.grpo_step.problem import StepProblem

        return StepProblem(point, device)
