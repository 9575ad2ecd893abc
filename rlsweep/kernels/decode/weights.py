"""A decoder's tensors, by their part in the forward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Lora(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float = 1.0


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None
    loras: tuple[Lora, ...] = ()


class Projection(NamedTuple):
    """Linear layers with one input, whose outputs lie side by side."""

    linears: tuple[Linear, ...]
    lora: Lora | None = None  # all of theirs as one, with the scales inside `b`

    @property
    def widths(self) -> list[int]:
        return [len(linear.weight) for linear in self.linears]


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centred: bool  # LayerNorm, or else RMSNorm
    offset: float = 0.0  # is added to the weight


class Attention(NamedTuple):
    layer: int  # its place in the cache
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qk_norms: tuple[Norm, Norm] | None = None
    window: int = 0  # how many keys a query sees, its own included; 0 is all
    rope: str | None = None  # the layer's type, where each type has its own frequencies


class Layer(NamedTuple):
    qkv: Projection
    attention: Attention
    out: Projection
    up: Projection  # and the gate, if there is one
    activation: str
    down: Projection
    norms: tuple[Norm, Norm | None]  # after the attention's sum, and after the MLP's
    output_norms: tuple[Norm | None, Norm | None] = (None, None)  # before those sums


class Weights(NamedTuple):
    embedding: Tensor
    first_norm: Norm | None
    layers: tuple[Layer, ...]
    head: Projection
    max_positions: int | None
    rotary: Any = None  # transformers' module
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    learned_positions: Tensor | None = None
    project_in: Projection | None = None
    project_out: Projection | None = None
    post_norm: bool = False  # the norm's output, not its input, is the next residual

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the layers' GEMMs and of the cache."""
        return self.layers[0].qkv.linears[0].weight.dtype


def fingerprint(part: Any) -> Any:
    """What a CUDA graph has fixed of the weights: addresses, types and settings, but no values."""
    if isinstance(part, Tensor):
        return part.device, part.data_ptr(), part.dtype, part.shape
    return tuple(map(fingerprint, part)) if isinstance(part, tuple) else part
