"""The loss and gradients by plain autograd, in chunks of tokens so that they always fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.backends.torch.compare import exact_fp32, host_zeros
from bench.workloads.grpo_loss.objective import Batch, Objective, full_logps, loss_terms

CHUNK_LOGITS = 2**27


@dataclass(frozen=True)
class Solution:
    terms: Tensor  # [B, S], summing to the loss
    slopes: Tensor  # [B, S], d loss / d log-probs
    grad_hidden: Tensor  # in host memory: at long contexts it is larger than any implementation's
    grad_weight: Tensor


def chunked_logps(batch: Batch, temperature: float, dtype: torch.dtype) -> Tensor:
    """[B, S] log-probs, zero where masked, with the GEMM in `dtype`."""
    weight = batch.weight.detach().to(dtype)
    logps = torch.zeros_like(batch.mask)
    with torch.no_grad(), exact_fp32():
        for positions, hidden, targets in _chunks(batch, dtype):
            logps.put_(positions, full_logps(hidden, weight, targets, temperature))
    return logps


def solve(batch: Batch, objective: Objective, logps: Tensor, dtype: torch.dtype) -> Solution:
    """Takes `chunked_logps` in the same `dtype`; a sequence's ratio needs them all first."""
    with torch.enable_grad(), exact_fp32():
        logps = logps.detach().requires_grad_()
        terms = loss_terms(logps, batch, objective)
        (slopes,) = torch.autograd.grad(terms.sum(), logps)

        weight = batch.weight.detach().to(dtype).requires_grad_()
        grad_hidden = host_zeros(batch.hidden.shape, dtype)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for positions, hidden, targets in _chunks(batch, dtype):
            chunk = full_logps(hidden.requires_grad_(), weight, targets, objective.temperature)
            by_hidden, by_weight = torch.autograd.grad(
                chunk, (hidden, weight), slopes.take(positions)
            )
            grad_hidden.flatten(0, 1)[positions.cpu()] = by_hidden.cpu()
            grad_weight += by_weight
    return Solution(terms.detach(), slopes, grad_hidden, grad_weight.to(dtype))


def _chunks(batch: Batch, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    unmasked = replace(batch, drop_masked=True).positions()
    for positions in unmasked.split(max(1, CHUNK_LOGITS // len(batch.weight))):
        hidden, targets = batch.select(positions)
        yield positions, hidden.detach().to(dtype), targets
