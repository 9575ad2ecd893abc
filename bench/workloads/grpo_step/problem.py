"""The calls that a trainer gets, and their check."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from bench.backends.torch import TORCH_DEVICES
from bench.core.backend import Device
from bench.core.check import ERROR_FLOORS, Deviation
from bench.core.point import Point
from bench.workloads.grpo_step.batch import draw_batch
from bench.workloads.grpo_step.check import Outputs, check_step
from bench.workloads.grpo_step.interface import Step
from bench.workloads.grpo_step.policy import Policies


class StepProblem:
    input_bytes = 0  # Each trainer has a model of its own, which is metered with its set-up.

    def __init__(self, point: Point, device: Device) -> None:
        assert point.dtype
        self._step: Step = point.workload.step(point)
        self._policies = Policies(point, TORCH_DEVICES[device.kind])
        self._vocab_size, self._floor = point.model.vocab_size, ERROR_FLOORS[point.dtype]
        self._changes = self._variant = 0

    def setup_arguments(self) -> tuple[Any, Step]:
        return self._policies.base(), self._step

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        """The groups take turns to dominate."""
        turn = self._variant - self._changes
        return self._call_of(implementation, turn % self._step.num_prompts)

    def prepare_probe(self, implementation: Callable[..., Any]) -> Callable[[], Outputs]:
        return self._call_of(implementation, None)

    def check(self, outputs: Outputs) -> dict[str, Deviation]:
        return check_step(outputs, self._policies, self._step, self._vocab_size, self._floor)

    spot_check = check

    def vary_inputs(self, variant: int) -> None:
        self._variant = variant

    def change_inputs(self) -> None:
        self._changes += 1

    def restore_inputs(self) -> list[str]:
        return []  # Every call gets copies.

    def _call_of(self, trainer: Any, dominant: int | None) -> Callable[[], Outputs]:
        draw = hash((self._step.seed, self._changes, self._variant, dominant is None)) % 2**32
        batch = draw_batch(self._step, self._vocab_size, draw, dominant)
        self._policies.rewind(trainer.model, draw)
        torch.manual_seed(draw)
        arguments = deepcopy((batch.prompts, batch.rewards))
        weights = {name: weight.detach() for name, weight in trainer.model.named_parameters()}
        return lambda: Outputs(trainer(*arguments), weights, batch)
