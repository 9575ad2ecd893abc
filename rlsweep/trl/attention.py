"""Causal attention within a pack, where a row's span also attends to its prefix."""

from functools import cache
from itertools import pairwise
from types import ModuleType
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.trl import private
from rlsweep.trl.packs import Pack

Gradients = tuple[Tensor, Tensor, Tensor]  # by the queries, keys and values


@cache
def has_flash(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    """Whether PyTorch's own FlashAttention runs here."""
    if device.type != "cuda" or not torch.version.cuda or dtype.itemsize != 2:
        return False
    capability = torch.cuda.get_device_capability(device)
    widest = 256 if capability in ((8, 0), (9, 0)) else 192  # others have less shared memory
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and capability >= (8, 0) and head_dim % 8 == 0 and head_dim <= widest


def own_kernels(query: Tensor, window: int) -> ModuleType | None:
    """Where ours are faster than FlashAttention, and need not give the same sums each time."""
    is_hopper = query.is_cuda and torch.cuda.get_device_capability(query.device) == (9, 0)
    is_usual = query.shape[2] in (64, 128) and not window
    if not (is_hopper and is_usual) or torch.are_deterministic_algorithms_enabled():
        return None
    from rlsweep.kernels import triton_spans

    return triton_spans


def compute_dtype(like: Tensor) -> torch.dtype:
    kind = like.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    pack: Pack,
    use_flash: bool,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`: `[1, heads, T, D]` in, and `[1, T, heads, D]` out."""
    dtype = compute_dtype(value)
    query, key, value = (part[0].transpose(0, 1).to(dtype) for part in (query, key, value))
    if use_flash:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        layout = (pack.keys, pack.starts, pack.host_starts)
        out, _ = _flash(query, key, value, *layout, scaling, sliding_window or 0)
    else:
        out = _span_by_span(query, key, value, pack, scaling, sliding_window)
    return out[None], None


def _span_by_span(
    query: Tensor, key: Tensor, value: Tensor, pack: Pack, scale: float, window: int | None
) -> Tensor:
    sizes = [[end - start for start, end in pairwise(row)] for row in pack.host_starts.tolist()]
    repeats = query.shape[1] // key.shape[1]
    keys, values = (part.index_select(0, pack.keys).split(sizes[1]) for part in (key, value))
    outs = []
    for q, k, v in zip(query.split(sizes[0]), keys, values, strict=True):
        earlier = len(k) - len(q)
        sees = q.new_ones(len(q), len(k), dtype=torch.bool).tril(earlier)
        if window:
            sees = sees.triu(earlier - window + 1)
        # With a mask, SDPA's fused kernels need as many key heads as query heads.
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        outs.append(F.scaled_dot_product_attention(q, k, v, sees, scale=scale)[0].transpose(0, 1))
    return torch.cat(outs)


# As operators, these hide the spans' lengths from the compiler. They also gather the keys again
# for the backward pass, so that a prefix is saved once.
@torch.library.custom_op("rlsweep::pack_attention", mutates_args=())
def _flash(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, starts: Tensor, host_starts: Tensor,
    scale: float, window: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    key, value = key.index_select(0, keys), value.index_select(0, keys)
    if kernels := own_kernels(query, window):
        out, log_sums = kernels.forward(query.contiguous(), key, value, starts, scale)
    else:
        spans = _spans(starts, host_starts)
        out, log_sums = private.flash_forward(query.contiguous(), key, value, spans, scale, window)
    return out.contiguous(), log_sums.contiguous()


@torch.library.custom_op("rlsweep::pack_attention_backward", mutates_args=())
def _flash_backward(
    grad: Tensor, out: Tensor, log_sums: Tensor,
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, starts: Tensor, host_starts: Tensor,
    scale: float, window: int,
) -> Gradients:  # fmt: skip
    gathered = key.index_select(0, keys), value.index_select(0, keys)
    tensors = grad.contiguous(), query.contiguous(), *gathered, out, log_sums
    spans = _spans(starts, host_starts)
    if kernels := own_kernels(query, window):
        return cast(Gradients, kernels.backward(*tensors, starts, spans.most_keys, keys, scale))
    query_grad, key_grad, value_grad = private.flash_backward(*tensors, spans, scale, window)

    def summed(grads: Tensor) -> Tensor:
        """Over the rows that share each key, in fp32."""
        total = key.new_zeros(key.shape, dtype=torch.float32)
        return total.index_add_(0, keys, grads.float()).to(key.dtype)

    return query_grad.contiguous(), summed(key_grad), summed(value_grad)


def _spans(starts: Tensor, host_starts: Tensor) -> private.Spans:
    most_queries, most_keys = host_starts.diff().amax(1).tolist()
    # FlashAttention takes a longest query of 1 for decoding, and lays its results out differently.
    return private.Spans(starts[0], starts[1], max(most_queries, 2), max(most_keys, 2))


@_flash.register_fake
def _flash_shapes(query: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    return query.new_empty(query.shape), query.new_empty(heads, tokens, dtype=torch.float32)


@_flash_backward.register_fake
def _flash_backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in arguments[3:6])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_flash_backward(grad, *ctx.saved_tensors, ctx.scale, ctx.window), *[None] * 5


_flash.register_autograd(_differentiate, setup_context=_save)
