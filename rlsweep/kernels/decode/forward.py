"""The model's forward pass: over spans of tokens to fill the cache, and for one token a row."""

from dataclasses import dataclass
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.batch import Batch
from rlsweep.kernels.decode.weights import Layer, Norm, Weights


def select_ops(device: torch.device) -> ModuleType:
    if device.type != "cuda" or not find_spec("triton"):
        return torch_ops
    from rlsweep.kernels.decode import triton_ops

    return triton_ops


@dataclass(frozen=True)
class Forward:
    weights: Weights
    ops: ModuleType

    def prefill(self, tokens: Tensor, batch: Batch) -> None:
        """Stores the tokens' keys and values. Its GEMMs are large, so they go to cuBLAS."""
        residual, hidden = self._embed(tokens, batch.positions, torch_ops)
        for layer in self.weights.layers:
            parts = torch_ops.project(hidden, layer.qkv)
            self.ops.store(parts, layer.attention, batch)
            if layer is not self.weights.layers[-1]:  # nothing reads the last one's output
                hidden = self.ops.attend_stored(parts, layer.attention, batch)
                del parts
                residual, hidden = self._after_attention(residual, hidden, layer, torch_ops)

    def step(self, tokens: Tensor, batch: Batch) -> Tensor:
        """The head's input, for one new token a row."""
        ops = self.ops
        residual, hidden = self._embed(tokens, batch.positions, ops)
        for layer in self.weights.layers:
            hidden = ops.attend(ops.project(hidden, layer.qkv), layer.attention, batch)
            residual, hidden = self._after_attention(residual, hidden, layer, ops)
        if self.weights.project_out:
            hidden = ops.linear(hidden, self.weights.project_out)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.ops.head(hidden, self.weights.head)
        cap = self.weights.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    def _embed(self, tokens: Tensor, positions: Tensor, gemms: ModuleType) -> tuple[Tensor, Tensor]:
        """The first residual, and the first block's input."""
        weights = self.weights
        residual = F.embedding(tokens, weights.embedding)
        if weights.embedding_scale != 1:
            residual *= weights.embedding_scale
        if weights.project_in:
            residual = gemms.linear(residual.to(weights.dtype), weights.project_in)
        if weights.learned_positions is not None:
            residual += F.embedding(positions.clamp(min=0), weights.learned_positions)
        if weights.first_norm is None:
            return residual, residual.to(weights.dtype)
        return residual, self.ops.add_norm(residual, None, weights.first_norm, None, weights.dtype)

    def _after_attention(
        self, residual: Tensor, hidden: Tensor, layer: Layer, gemms: ModuleType
    ) -> tuple[Tensor, Tensor]:
        parts = gemms.project(hidden, layer.out, layer.up)
        residual, hidden = self._add(residual, parts, layer.norms[0], layer.output_norms[0])
        parts = gemms.contract(gemms.expand(hidden, layer.up, layer.activation), layer.down)
        return self._add(residual, parts, layer.norms[1], layer.output_norms[1])

    def _add(
        self, residual: Tensor, parts: Tensor, norm: Norm | None, parts_norm: Norm | None
    ) -> tuple[Tensor, Tensor]:
        """The next residual, and the next block's input."""
        if norm is None:
            return residual.add_(parts.sum(0)), residual.to(self.weights.dtype)
        normed = self.ops.add_norm(residual, parts, norm, parts_norm, self.weights.dtype)
        return normed if self.weights.post_norm else residual, normed
