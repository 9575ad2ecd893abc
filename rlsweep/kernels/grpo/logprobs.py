"""`fused_logprobs` and its place in autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlsweep.kernels.grpo.arguments import read_inputs, require_place
from rlsweep.kernels.grpo.head import Head, recompute_gradients, without_autocast
from rlsweep.kernels.grpo.workspace import Inputs, Slopes


class Logprobs(NamedTuple):
    logps: Tensor  # fp32, zero where masked
    entropy: Tensor | None  # the same; None unless asked for


@torch.compiler.disable  # its shapes depend on the mask's values
def fused_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = True,
    chunk_tokens: int | None = None,
    accumulate_fp32: bool = False,
    tma: bool = True,
    keep_logits: bool = False,
) -> Logprobs:
    """The log-probs of `token_ids` and the entropies, by default with no whole logits in memory.

    The logits are `cap(logit_scale * (hidden @ weight.T + bias)) / temperature`, where `cap(x)` is
    `softcap * tanh(x / softcap)`. Both results are differentiable by `hidden`, `weight` and `bias`.

    Args:
        hidden: [..., H]. Each state predicts the token at its own place; nothing is shifted.
        weight: [V, H], of the same type as `hidden` unless under autocast or a DTensor.
        token_ids: [...].
        mask: [...], non-zero for the tokens that count. The others' values have no effect.
        bias: [V].
        entropy: whether to compute it.
        chunk_tokens: the most tokens whose logits are held at once; by default 2048 or 640 MiB.
        accumulate_fp32: sum the weight gradient over chunks in fp32, for 4 * V * H bytes.
        tma: False loads tiles as GPUs before Hopper always do.
        keep_logits: hold all tokens' logits until the backward pass, which then saves a GEMM.
    """
    shape = hidden.shape[:-1]
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            "hidden must be [..., H] and weight [V, H], "
            f"not {list(hidden.shape)} and {list(weight.shape)}"
        )
    require_place("token_ids", token_ids, shape, hidden.device)
    require_place("mask", mask, shape, hidden.device)
    grid = math.prod(shape[:-1]), math.prod(shape[-1:])
    mask = hidden.new_ones(grid, dtype=torch.bool) if mask is None else mask.bool().reshape(grid)
    inputs = read_inputs(
        hidden.reshape(*grid, hidden.shape[-1]), weight, bias, token_ids.reshape(grid), mask,
        temperature, logit_scale, softcap, accumulate_fp32, chunk_tokens, tma,
    )  # fmt: skip
    # In fp16, kept exps need their row's largest logit first, which costs more GEMMs than it saves.
    keep = bool(keep_logits) and inputs.needs_gradients and inputs.hidden.dtype != torch.float16
    logps, entropies = _FusedLogprobs.apply(*inputs[:3], inputs, mask, bool(entropy), keep)
    return Logprobs(logps.view(shape), entropies.view(shape) if entropy else None)


class _FusedLogprobs(torch.autograd.Function):
    """Forward takes one GEMM. Backward repeats it unless `keep`, and takes one a matrix."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: Inputs,
        mask: Tensor,
        with_entropy: bool,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        chunked = inputs._replace(chunk_tokens=mask.numel()) if keep else inputs
        with torch.cuda.device_of(hidden), without_autocast(hidden):
            head = Head(chunked, mask, keep=keep, with_entropy=with_entropy)
            logps, lifts, entropy = head.score()
        ctx.head = head if keep else None
        # A copy, so that the caller may change the results in place.
        results = None if entropy is None else torch.stack([logps, entropy])
        ctx.save_for_backward(hidden, weight, bias, inputs.token_ids, mask, lifts, results)
        ctx.settings = inputs[4:]
        ctx.set_materialize_grads(False)
        # The head must not hold a result, which would then hold it through the graph.
        return logps.clone() if keep else logps, entropy

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_logps: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, token_ids, mask, lifts, results = ctx.saved_tensors
        head, ctx.head, needs = ctx.head, None, ctx.needs_input_grad[:3]
        with torch.cuda.device_of(hidden), without_autocast(hidden):
            by_logps = torch.zeros_like(lifts) if grad_logps is None else grad_logps.where(mask, 0)
            slopes = Slopes(by_logps.contiguous(), lifts)
            if grad_entropy is not None:
                slopes = _blended(by_logps, grad_entropy.where(mask, 0), lifts, *results)
            elif head is not None:
                return *head.differentiate(slopes.values, needs)[1], *[None] * 4
            del head  # before another chunk of exps is made
            inputs = Inputs(hidden, weight, bias, token_ids, *ctx.settings)
            return *recompute_gradients(inputs, slopes, needs), *[None] * 4


def _blended(
    by_logps: Tensor, by_entropy: Tensor, lifts: Tensor, logps: Tensor, entropy: Tensor
) -> Slopes:
    """d entropy / d z is -p * (log p + entropy), and log p is z - shift + lift + the log-prob."""
    size = by_logps.abs() + by_entropy.abs()
    constant = by_logps + by_entropy * (lifts + logps + entropy)
    at_target = -by_logps * logps.expm1() - by_entropy * logps.exp() * (logps + entropy)
    # Their size goes into the slope, so that exps keep their range.
    blend = torch.stack([constant, by_entropy, at_target]) / size
    return Slopes(size.contiguous(), lifts, blend.contiguous())
