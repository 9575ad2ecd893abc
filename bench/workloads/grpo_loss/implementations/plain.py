"""Plain PyTorch on full logits."""

from torch import Tensor

from bench.backends.torch.compiler import compile_whole
from bench.workloads.grpo_loss.objective import (
    Batch,
    Loss,
    Objective,
    full_logps,
    loss_at,
    loss_through,
)


def eager(batch: Batch, objective: Objective) -> Tensor:
    return loss_through(full_logps, batch, objective)


def compiled(mode: str) -> Loss:
    graph = compile_whole(loss_at, mode)
    # The number of positions depends on the mask's values, so they are found outside the graph.
    return lambda batch, objective: graph(full_logps, batch.positions(), batch, objective)
