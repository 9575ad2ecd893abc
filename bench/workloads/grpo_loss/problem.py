"""One point of the workload, as the harness drives it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.backends.torch.compare import Snapshot
from bench.core.check import Deviation
from bench.core.phases import phase
from bench.core.point import Point
from bench.workloads.grpo_loss.expected import Expected
from bench.workloads.grpo_loss.inputs import make_batch, make_objective
from bench.workloads.grpo_loss.objective import Batch, Loss, Objective


class GrpoProblem:
    def __init__(self, point: Point, device: str) -> None:
        self._point, self._device = point, device
        self.objective = make_objective(point)
        self.batch, logps = make_batch(point, device)
        self._remember(logps)

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors_of(self.batch).values())

    def setup_arguments(self) -> tuple[Batch, Objective]:
        return self._with_new_leaves(), self.objective

    def prepare(self, implementation: Loss) -> Callable[[], dict[str, Any]]:
        return partial(self._call, implementation, self._with_new_leaves())

    def _call(self, implementation: Loss, batch: Batch) -> dict[str, Any]:
        with phase("forward"):
            loss = implementation(batch, self.objective)
        # Anything else has no gradients, and the check says so.
        if isinstance(loss, Tensor) and loss.numel() == 1:
            if loss.requires_grad:
                with phase("backward"):
                    loss.backward()
            loss = loss.detach().reshape(())
        return {"loss": loss, "grad_hidden": batch.hidden.grad, "grad_weight": batch.weight.grad}

    def check(self, outputs: dict[str, Any]) -> dict[str, Deviation]:
        return self._expected.check(outputs)

    def restore_inputs(self) -> list[str]:
        return self._snapshot.restore()

    def change_inputs(self) -> None:
        del self._expected, self._snapshot
        changed, logps = make_batch(self._point, self._device, draw=1)
        for name, tensor in _tensors_of(self.batch).items():
            # Through `.data`, so that address and version give a cache nothing to notice.
            tensor.data.copy_(getattr(changed, name))
        del changed
        self._remember(logps)

    def yardsticks(self) -> dict[str, Callable[[], Any]]:
        tokens = int(self.batch.mask.sum())
        hidden, weight = self.batch.hidden.flatten(0, 1)[:tokens], self.batch.weight

        def three_gemms() -> tuple[Tensor, Tensor]:
            logits = hidden @ weight.T
            return logits @ weight, logits.T @ hidden

        return {"gemm": three_gemms}

    def _remember(self, logps: Tensor) -> None:
        assert self._point.dtype
        self._expected = Expected(self.batch, self.objective, logps, self._point.dtype)
        self._snapshot = Snapshot(_tensors_of(self.batch))

    def _with_new_leaves(self) -> Batch:
        """The same memory, with no gradient or hook left from an earlier call."""
        hidden, weight = self.batch.hidden.detach(), self.batch.weight.detach()
        return replace(self.batch, hidden=hidden.requires_grad_(), weight=weight.requires_grad_())


def _tensors_of(batch: Batch) -> dict[str, Tensor]:
    return {name: value for name, value in vars(batch).items() if torch.is_tensor(value)}
