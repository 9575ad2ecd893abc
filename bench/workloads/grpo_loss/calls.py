"""How an implementation is called on a batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.core.phases import phase
from bench.workloads.grpo_loss.objective import Batch, Loss, Objective


class GrpoCalls:
    def __init__(self, batch: Batch, objective: Objective) -> None:
        self.batch, self.objective = batch, objective

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self.batch).items() if torch.is_tensor(value)}

    @property
    def input_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def setup_arguments(self) -> tuple[Batch, Objective]:
        return self._with_new_leaves(), self.objective

    def prepare(self, implementation: Loss) -> Callable[[], dict[str, Any]]:
        return partial(self._call, implementation, self._with_new_leaves())

    def _call(self, implementation: Loss, batch: Batch, upstream: float = 1) -> dict[str, Any]:
        with phase("forward"):
            loss = implementation(batch, self.objective)
        # Anything else has no gradients, and the check says so.
        if isinstance(loss, Tensor) and loss.numel() == 1:
            if loss.requires_grad:
                with phase("backward"):
                    loss.backward(None if upstream == 1 else torch.full_like(loss, upstream))
            loss = loss.detach().reshape(())
        return {"loss": loss} | {f"grad_{name}": leaf.grad for name, leaf in batch.leaves().items()}

    def _with_new_leaves(self) -> Batch:
        """The same memory, with no gradient or hook left from an earlier call."""
        leaves: dict[str, Any] = {
            name: leaf.detach().requires_grad_() for name, leaf in self.batch.leaves().items()
        }
        return replace(self.batch, **leaves)
