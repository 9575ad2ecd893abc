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
    grad_bias: Tensor | None


def chunked_logps(batch: Batch, temperature: float, dtype: torch.dtype) -> Tensor:
    """[B, S] log-probs, zero where masked, with the GEMM in `dtype`."""
    head = _head_in(batch, dtype)
    logps = torch.zeros_like(batch.mask)
    with torch.no_grad(), exact_fp32():
        for positions, hidden, targets in _chunks(batch, dtype):
            chunk = full_logps(hidden, head.weight, targets, temperature, **head.transforms())
            logps.put_(positions, chunk)
    return logps


def solve(batch: Batch, objective: Objective, logps: Tensor, dtype: torch.dtype) -> Solution:
    """Takes `chunked_logps` in the same `dtype`; a sequence's ratio needs them all first."""
    with torch.enable_grad(), exact_fp32():
        logps = logps.detach().requires_grad_()
        terms = loss_terms(logps, batch, objective)
        (slopes,) = torch.autograd.grad(terms.sum(), logps)

        head = _head_in(batch, dtype)
        parameters = [
            part.requires_grad_() for part in (head.weight, head.bias) if part is not None
        ]
        grad_hidden = host_zeros(batch.hidden.shape, dtype)
        totals = [torch.zeros_like(part, dtype=torch.float32) for part in parameters]
        for positions, hidden, targets in _chunks(batch, dtype):
            arguments = hidden.requires_grad_(), head.weight, targets, objective.temperature
            by_hidden, *by_parameters = torch.autograd.grad(
                full_logps(*arguments, **head.transforms()),
                (hidden, *parameters),
                slopes.take(positions),
            )
            grad_hidden.flatten(0, 1)[positions.cpu()] = by_hidden.cpu()
            for total, gradient in zip(totals, by_parameters, strict=True):
                total += gradient
    grad_bias = None if head.bias is None else totals[1].to(dtype)
    return Solution(terms.detach(), slopes, grad_hidden, totals[0].to(dtype), grad_bias)


def _head_in(batch: Batch, dtype: torch.dtype) -> Batch:
    bias = None if batch.bias is None else batch.bias.detach().to(dtype)
    return replace(batch, weight=batch.weight.detach().to(dtype), bias=bias)


def _chunks(batch: Batch, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    unmasked = replace(batch, drop_masked=True).positions()
    for positions in unmasked.split(max(1, CHUNK_LOGITS // len(batch.weight))):
        hidden, targets = batch.select(positions)
        yield positions, hidden.detach().to(dtype), targets
