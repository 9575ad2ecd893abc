"""Log-probs over chunks of the vocabulary, recomputed in backward, under `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.backends.torch.compiler import compile_whole
from bench.workloads.grpo_loss.objective import Loss, loss_through, transformed

Block = tuple[Tensor, Tensor | None]  # of the weight and the bias


class Transform(NamedTuple):
    temperature: float
    logit_scale: float
    softcap: float | None


def compiled_step(chunk: int) -> Loss:
    """One chunk's step is compiled, and Python loops over the chunks."""
    forward = partial(_forward_loop, compile_whole(_forward_step), chunk)
    backward = partial(_backward_loop, compile_whole(_backward_step), chunk)
    return partial(loss_through, partial(_logps, forward, backward))


def compiled_loop(chunk: int) -> Loss:
    """The loops are unrolled into one graph each, so compile time grows with the chunks."""
    forward = partial(compile_whole(_forward_loop), _forward_step, chunk)
    backward = partial(compile_whole(_backward_loop), _backward_step, chunk)
    return partial(loss_through, partial(_logps, forward, backward))


def _logps(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    transform = Transform(temperature, logit_scale, softcap)
    logps: Tensor = _ChunkedLogps.apply(forward, backward, hidden, weight, bias, targets, transform)
    return logps


class _ChunkedLogps(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        forward: Callable[..., tuple[Tensor, Tensor]],
        backward: Callable[..., tuple[Tensor, Tensor, Tensor | None]],
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: Transform,
    ) -> Tensor:
        bias = None if bias is None else bias.detach()
        arguments = hidden.detach(), weight.detach(), bias, targets, transform
        log_totals, target_logits = forward(*arguments)
        ctx.gradients = partial(backward, *arguments, log_totals)
        return target_logits - log_totals

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(upstream), None, None


def _forward_loop(
    step: Callable[..., tuple[Tensor, Tensor]],
    chunk: int,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: Transform,
) -> tuple[Tensor, Tensor]:
    log_totals = torch.full_like(targets, -torch.inf, dtype=torch.float32)
    target_logits = torch.zeros_like(log_totals)
    for start in range(0, len(weight), chunk):
        block = _block(weight, bias, start, chunk)
        log_totals, target_logits = step(
            hidden, block, targets - start, transform, log_totals, target_logits
        )
    return log_totals, target_logits


def _backward_loop(
    step: Callable[..., Tensor],
    chunk: int,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    transform: Transform,
    log_totals: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    grad_weight = torch.empty_like(weight)
    grad_bias = None if bias is None else torch.empty_like(bias)
    for start in range(0, len(weight), chunk):
        block = _block(weight, bias, start, chunk)
        grad_products = step(
            hidden, block, targets - start, transform, log_totals, upstream, grad_hidden
        )
        grad_weight[start : start + chunk].addmm_(grad_products.T, hidden, beta=0)
        if grad_bias is not None:
            grad_bias[start : start + chunk] = grad_products.sum(0)
    return grad_hidden.to(hidden.dtype), grad_weight, grad_bias


def _forward_step(
    hidden: Tensor,
    block: Block,
    targets: Tensor,
    transform: Transform,
    log_totals: Tensor,
    target_logits: Tensor,
) -> tuple[Tensor, Tensor]:
    logits, is_target = _block_logits(hidden, block, targets, transform)
    log_totals = torch.logaddexp(log_totals, logits.logsumexp(1))
    return log_totals, target_logits + torch.where(is_target, logits, 0.0).sum(1)


def _backward_step(
    hidden: Tensor,
    block: Block,
    targets: Tensor,
    transform: Transform,
    log_totals: Tensor,
    upstream: Tensor,
    grad_hidden: Tensor,
) -> Tensor:
    """Adds the block's part to `grad_hidden`, and returns the gradient by its products."""
    temperature, logit_scale, softcap = transform
    logits, is_target = _block_logits(hidden, block, targets, transform)
    probabilities = (logits - log_totals[:, None]).exp()
    factors = upstream * (logit_scale / temperature)
    grad_products = (is_target.float() - probabilities) * factors[:, None]
    if softcap is not None:
        grad_products = grad_products * (1 - (logits * (temperature / softcap)).square())
    grad_products = grad_products.to(hidden.dtype)
    grad_hidden += grad_products @ block[0]
    return grad_products


def _block(weight: Tensor, bias: Tensor | None, start: int, chunk: int) -> Block:
    return weight[start : start + chunk], None if bias is None else bias[start : start + chunk]


def _block_logits(
    hidden: Tensor, block: Block, targets: Tensor, transform: Transform
) -> tuple[Tensor, Tensor]:
    is_target = torch.arange(len(block[0]), device=hidden.device) == targets[:, None]
    return transformed(torch.nn.functional.linear(hidden, *block).float(), *transform), is_target
