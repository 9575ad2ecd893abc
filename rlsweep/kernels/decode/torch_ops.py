"""The decoder's operations in plain PyTorch: for CPUs, and for more rows than the kernels take.

A projection's result is in parts, [parts, rows, columns], whose sum is taken by what reads it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.state import Cache, State
from rlsweep.kernels.decode.weights import Layer, Linear, Norm
from rlsweep.kernels.torch_private import addmm_relu


def project(x: Tensor, *linears: Linear) -> Tensor:
    """The outputs side by side, in parts."""
    outputs = [F.linear(x, *linear) for linear in linears]
    return (torch.cat(outputs, 1) if outputs[1:] else outputs[0])[None]


def expand(x: Tensor, up: Linear, gate: Linear | None) -> Tensor:
    """The MLP's first half, activated."""
    if gate:
        return F.silu(F.linear(x, *gate), inplace=True).mul_(F.linear(x, *up))
    if up.bias is None:
        return F.linear(x, up.weight).relu_()
    return addmm_relu(up.bias, x, up.weight.T)


def contract(x: Tensor, down: Linear) -> Tensor:
    """The MLP's second half, in parts."""
    return project(x, down)


def linear(x: Tensor, head: Linear) -> Tensor:
    return F.linear(x, *head)


def add_norm(residual: Tensor, parts: Tensor | None, norm: Norm) -> Tensor:
    """Adds to `residual` in place, and returns its norm."""
    if parts is not None:
        residual += parts.sum(0)
    return normalise(residual, norm)


def normalise(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


def position(q: Tensor, k: Tensor, layer: Layer, rotation: Tensor | None) -> tuple[Tensor, Tensor]:
    """The heads' own norms, then RoPE. `rotation` holds cosines and sines that broadcast."""
    if layer.qk_norms:
        q, k = map(normalise, (q, k), layer.qk_norms)
    return (q, k) if rotation is None else (_rotate(q, rotation), _rotate(k, rotation))


def attend(parts: Tensor, layer: Layer, cache: Cache, state: State) -> Tensor:
    """Appends each row's key and value at its position, and attends up to there."""
    rows, kv_heads, _, head_dim = cache.keys.shape
    heads = parts.sum(0).view(rows, -1, head_dim)
    q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], 1)
    rotation = None if state.rotation is None else state.rotation[:, state.positions, None]
    q, k = position(q, k, layer, rotation)
    each = torch.arange(rows, device=q.device)
    cache.keys[each, :, state.positions], cache.values[each, :, state.positions] = k, v
    # Reading the positions would stall a GPU, and break a capture.
    span = state.capacity if q.is_cuda else int(state.positions.max()) + 1
    visible = torch.arange(span, device=q.device) <= state.positions[:, None, None, None]
    grouped = q.reshape(rows, kv_heads, -1, head_dim)
    keys, values = cache.keys[:, :, :span], cache.values[:, :, :span]
    return F.scaled_dot_product_attention(grouped, keys, values, visible).reshape(rows, -1)


def draw(logits: Tensor, state: State, sampling: Sampling) -> None:
    """Records each row's next token and its log-prob, and moves the row on."""
    logprobs = (logits.float() * sampling.scale).log_softmax(1)
    steps = state.steps[:, None]
    if sampling.temperature:
        weights = logprobs.exp()
        if (cutoffs := sampling.cutoffs(logits)) is not None:
            weights *= logits >= cutoffs[:, None]
        mass = weights.cumsum(1, dtype=torch.float64)
        passed = mass <= state.uniforms.gather(1, steps) * mass[:, -1:]
        tokens = passed.sum(1, keepdim=True)
    else:
        tokens = logits.argmax(1, keepdim=True)
    state.tokens.scatter_(1, steps, tokens)
    state.logprobs.scatter_(1, steps, logprobs.gather(1, tokens))
    state.current.copy_(tokens[:, 0])
    state.positions += 1
    state.steps += 1


def _rotate(x: Tensor, rotation: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * rotation[0] + torch.cat([-second, first], -1) * rotation[1]).to(x.dtype)
