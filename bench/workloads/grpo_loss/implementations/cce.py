"""cut-cross-entropy."""

import torch
from cut_cross_entropy import linear_cross_entropy
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.grpo_loss.objective import Batch, Objective, loss_through


def loss(batch: Batch, objective: Objective, filter_eps: float | str | None) -> Tensor:
    if batch.weight.dtype == torch.float32:
        raise Unavailable("its backward takes 16-bit inputs only: use dtype=bf16 or fp16")

    def logps(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float) -> Tensor:
        if temperature != 1:
            hidden = hidden / temperature  # it has no temperature of its own
        losses: Tensor = linear_cross_entropy(
            hidden, weight, targets, reduction="none", filter_eps=filter_eps
        )
        return -losses

    return loss_through(logps, batch, objective)
