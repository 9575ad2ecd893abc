"""The model's forward pass: over whole prompts, and for one token a row."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.state import Cache, State
from rlsweep.kernels.decode.weights import Layer, Norm, Weights

PREFILL_TOKENS = 16384  # at a time, in whole rows; it bounds the activations

Attention = Callable[[Tensor, Layer, Cache], Tensor]


def select_ops(device: torch.device) -> ModuleType:
    if device.type != "cuda" or not find_spec("triton"):
        return torch_ops
    from rlsweep.kernels.decode import triton_ops

    return triton_ops


@dataclass(frozen=True)
class Forward:
    weights: Weights
    state: State
    ops: ModuleType

    def prefill(self, prompts: Tensor, lengths: Tensor, sampling: Sampling) -> Tensor:
        """Draws each row's first token, and returns its logits.

        The prompts are padded on the right, where causal attention never looks.
        """
        width = prompts.shape[1]
        positions = torch.arange(width, device=prompts.device)
        last, count = [], max(1, PREFILL_TOKENS // width)
        for rows in (slice(first, first + count) for first in range(0, len(prompts), count)):
            hidden = self._embed(prompts[rows], positions)
            ends = torch.arange(len(hidden), device=prompts.device) * width + lengths[rows] - 1
            attend = partial(self._attend_prompts, rows, width)
            last.append(self._layers(hidden.flatten(0, 1), attend, ends))
        self.state.positions.copy_(lengths - 1)
        self.state.steps.zero_()
        return self._draw(torch.cat(last), sampling)

    def step(self, sampling: Sampling) -> Tensor:
        """Draws each row's next token, and returns its logits. It never waits for the device."""
        hidden = self._embed(self.state.current, self.state.positions)
        return self._draw(self._layers(hidden, self._attend_cache), sampling)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        hidden = F.embedding(tokens, self.weights.embedding)
        if self.weights.project_in:
            hidden = F.linear(hidden, *self.weights.project_in)
        if self.weights.learned_positions is not None:
            hidden += F.embedding(positions, self.weights.learned_positions)
        return hidden

    def _layers(self, residual: Tensor, attend: Attention, wanted: Tensor | None = None) -> Tensor:
        """The last hidden states, of the `wanted` tokens or of all."""
        ops, first_norm = self.ops, self.weights.first_norm
        hidden: Tensor = ops.add_norm(residual, None, first_norm) if first_norm else residual
        for layer, cache in zip(self.weights.layers, self.state.caches, strict=True):
            hidden = attend(hidden, layer, cache)
            if wanted is not None and cache is self.state.caches[-1]:  # nothing reads the others
                residual, hidden = residual[wanted], hidden[wanted]
            parts = ops.project(hidden, layer.out)
            residual, hidden = self._add(residual, parts, layer.norms[0])
            parts = ops.contract(ops.expand(hidden, layer.up, layer.gate), layer.down)
            residual, hidden = self._add(residual, parts, layer.norms[1])
        return hidden

    def _add(self, residual: Tensor, parts: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
        """The next residual, and the next block's input."""
        if norm is None:
            return residual.add_(parts.sum(0)), residual
        normed = self.ops.add_norm(residual, parts, norm)
        return normed if self.weights.post_norm else residual, normed

    def _attend_prompts(
        self, rows: slice, width: int, hidden: Tensor, layer: Layer, cache: Cache
    ) -> Tensor:
        shape = (len(hidden) // width, width, -1, self.weights.head_dim)
        q, k, v = (F.linear(hidden, *linear).view(shape).transpose(1, 2) for linear in layer.qkv)
        rotation = None if self.state.rotation is None else self.state.rotation[:, :width]
        q, k = torch_ops.position(q, k, layer, rotation)
        for cached, new in zip(cache, (k, v), strict=True):
            _as_words(cached[rows, :, :width]).copy_(_as_words(new))
        grouped = self.weights.heads != self.weights.kv_heads
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        return out.transpose(1, 2).reshape(len(hidden), -1).contiguous()

    def _attend_cache(self, hidden: Tensor, layer: Layer, cache: Cache) -> Tensor:
        parts = self.ops.project(hidden, *layer.qkv)
        out: Tensor = self.ops.attend(parts, layer, cache, self.state)
        return out

    def _draw(self, hidden: Tensor, sampling: Sampling) -> Tensor:
        if self.weights.project_out:
            hidden = F.linear(hidden, *self.weights.project_out)
        logits: Tensor = self.ops.linear(hidden, self.weights.head)
        self.ops.draw(logits, self.state, sampling)
        return logits


def _as_words(heads: Tensor) -> Tensor:
    """PyTorch's strided copy moves one element a thread, so wider ones make it faster."""
    return heads.view(torch.int64) if heads.shape[-1] * heads.itemsize % 8 == 0 else heads
