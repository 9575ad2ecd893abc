"""Log-probs over chunks of the vocabulary, recomputed in backward, under `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.backends.torch.compiler import compile_whole
from bench.workloads.grpo_loss.objective import Loss, loss_through


def compiled_step(chunk: int) -> Loss:
    """One chunk's step is compiled, and Python loops over the chunks."""
    forward = partial(_forward_loop, compile_whole(_forward_step), chunk)
    backward = partial(_backward_loop, compile_whole(_backward_step), chunk)
    return partial(loss_through, partial(_ChunkedLogps.apply, forward, backward))


def compiled_loop(chunk: int) -> Loss:
    """The loops are unrolled into one graph each, so compile time grows with the chunks."""
    forward = partial(compile_whole(_forward_loop), _forward_step, chunk)
    backward = partial(compile_whole(_backward_loop), _backward_step, chunk)
    return partial(loss_through, partial(_ChunkedLogps.apply, forward, backward))


class _ChunkedLogps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[..., tuple[Tensor, Tensor]],
        backward: Callable[..., tuple[Tensor, Tensor]],
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> Tensor:
        hidden, weight = hidden.detach(), weight.detach()
        log_totals, target_logits = forward(hidden, weight, targets, temperature)
        ctx.gradients = partial(backward, hidden, weight, targets, temperature, log_totals)
        return target_logits - log_totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(upstream), None, None


def _forward_loop(
    step: Callable[..., tuple[Tensor, Tensor]],
    chunk: int,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    log_totals = torch.full_like(targets, -torch.inf, dtype=torch.float32)
    target_logits = torch.zeros_like(log_totals)
    for start in range(0, len(weight), chunk):
        block = weight[start : start + chunk]
        log_totals, target_logits = step(
            hidden, block, targets - start, temperature, log_totals, target_logits
        )
    return log_totals, target_logits


def _backward_loop(
    step: Callable[..., Tensor],
    chunk: int,
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    log_totals: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor]:
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    grad_weight = torch.empty_like(weight)
    for start in range(0, len(weight), chunk):
        block = weight[start : start + chunk]
        grad_logits = step(
            hidden, block, targets - start, temperature, log_totals, upstream, grad_hidden
        )
        grad_weight[start : start + chunk].addmm_(grad_logits.T, hidden, beta=0)
    return grad_hidden.to(hidden.dtype), grad_weight


def _forward_step(
    hidden: Tensor,
    block: Tensor,
    targets: Tensor,
    temperature: float,
    log_totals: Tensor,
    target_logits: Tensor,
) -> tuple[Tensor, Tensor]:
    logits, is_target = _block_logits(hidden, block, targets, temperature)
    log_totals = torch.logaddexp(log_totals, logits.logsumexp(1))
    return log_totals, target_logits + torch.where(is_target, logits, 0.0).sum(1)


def _backward_step(
    hidden: Tensor,
    block: Tensor,
    targets: Tensor,
    temperature: float,
    log_totals: Tensor,
    upstream: Tensor,
    grad_hidden: Tensor,
) -> Tensor:
    """Adds the block's part to `grad_hidden`, and returns the gradient by its logits."""
    logits, is_target = _block_logits(hidden, block, targets, temperature)
    probabilities = (logits - log_totals[:, None]).exp()
    grad_logits = (is_target.float() - probabilities) * (upstream / temperature)[:, None]
    grad_logits = grad_logits.to(hidden.dtype)
    grad_hidden += grad_logits @ block
    return grad_logits


def _block_logits(
    hidden: Tensor, block: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    is_target = torch.arange(len(block), device=block.device) == targets[:, None]
    return (hidden @ block.T).float() / temperature, is_target
