"""The private parts of PyTorch and transformers that the trainer uses."""

import inspect
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig

# A layer compiles once for each use: with or without gradients, adapters, dropout or a window.
MAX_COMPILATIONS = 64


class Spans(NamedTuple):
    query_starts: Tensor  # int32 [spans + 1]
    key_starts: Tensor
    most_queries: int
    most_keys: int


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, window: int
) -> tuple[Tensor, Tensor]:
    """Causal, with a span's last query at its last key. Also returns the log-sum-exps `[heads, T]`.

    The public `varlen_attn` has no separate backward pass, and its arguments differ by release.
    """
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query, key, value, *spans, 0.0, True, False, scale=scale, **_window(window)
    )
    return out, log_sums


def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor,
    spans: Spans, scale: float, window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dropout_state = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)  # it is not read
    grads: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._flash_attention_backward(
        grad, query, key, value, out, log_sums, *spans, 0.0, True, *dropout_state,
        scale=scale, **_window(window),
    )  # fmt: skip
    return grads


def _window(window: int) -> dict[str, int]:
    """transformers counts a query's own key in its window, and FlashAttention does not."""
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


@cache
def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Only the dimensions given to `mark_varying` are symbolic."""
    # That fusion depends on the number of tokens, and would compile again as the number changes.
    fused = torch.compile(forward, dynamic=False, options={"triton.mix_order_reduction": False})
    # DDP's optimizer would cut a layer's graph at each bucket.
    settings = torch._dynamo.config.patch(recompile_limit=MAX_COMPILATIONS, optimize_ddp=False)
    function: Callable[..., Any] = settings(fused)
    return function


def mark_varying(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


@contextmanager
def attention_set_to(config: Any, name: str) -> Iterator[None]:
    """The public `set_attn_implementation` walks the whole model, which is too slow for a layer."""
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


def split_checkpointing(layer: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the layer's bare forward function, and the function to run it through.

    Older releases of transformers checkpoint the layer's whole call, and newer ones wrap its
    `forward`. Our attention and compilation must be inside the part that is recomputed.
    """
    outer = type(layer).forward
    bare = inspect.unwrap(outer, stop=lambda f: f.__code__.co_name != "forward_with_checkpointing")
    is_on = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
    return (
        bare,
        layer._gradient_checkpointing_func if is_on and bare is not outer else operator.call,
    )


def generation_defaults() -> dict[str, Any]:
    """What `generate` assumes where neither the call nor the model has a setting."""
    return GenerationConfig._get_default_generation_params()
