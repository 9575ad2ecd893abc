"""Plain PyTorch on full logits."""

from torch import Tensor

from bench.backends.torch.compiler import compile_whole
from bench.workloads.grpo_loss.objective import (
    Batch,
    Loss,
    Objective,
    full_logps,
    loss_terms,
    loss_through,
)


def eager(batch: Batch, objective: Objective) -> Tensor:
    return loss_through(full_logps, batch, objective)


def compiled(mode: str) -> Loss:
    loss_at = compile_whole(_loss_at, mode)
    # The number of positions depends on the mask's values, so they are found outside the graph.
    return lambda batch, objective: loss_at(batch.positions(), batch, objective)


def _loss_at(positions: Tensor, batch: Batch, objective: Objective) -> Tensor:
    hidden, targets = batch.select(positions)
    logps = full_logps(hidden, batch.weight, targets, objective.temperature)
    return loss_terms(batch.scatter(logps, positions), batch, objective).sum()
