"""The decoder's operations in plain PyTorch: for CPUs, and for the GEMMs of a prefill.

A projection's result is in parts, [parts, rows, columns], whose sum is taken by what reads it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.kernels.decode.batch import Batch
from rlsweep.kernels.decode.cache import PAGE_TOKENS, count_pages
from rlsweep.kernels.decode.completions import ENDED, FAILED, RUNNING, Completions, Slots
from rlsweep.kernels.decode.sampling import Sampling, last_within
from rlsweep.kernels.decode.weights import Attention, Norm, Projection
from rlsweep.kernels.torch_private import addmm_relu

FIRST_NUCLEUS_TOKENS = 64


def project(x: Tensor, projection: Projection, following: Projection | None = None) -> Tensor:
    """Triton's prefetches `following`."""
    return linear(x, projection)[None]


def expand(x: Tensor, up: Projection, activation: str) -> Tensor:
    """The MLP's first half, activated."""
    weight, bias, _ = up.linears[0]
    if activation == "relu" and bias is not None and not up.lora:
        return addmm_relu(bias, x, weight.T)
    outputs = [F.linear(x, weight, bias) for weight, bias, _ in up.linears]
    if up.lora:
        low = F.linear(x, up.lora.a)
        for output, b in zip(outputs, up.lora.b.split(up.widths), strict=True):
            output.addmm_(low, b.T)
    if activation == "relu":
        return outputs[0].relu_()
    value, gate = outputs
    is_silu = activation == "silu"
    return value.mul_(F.silu(gate, inplace=True) if is_silu else F.gelu(gate, approximate="tanh"))


def contract(x: Tensor, down: Projection) -> Tensor:
    """The MLP's second half, in parts."""
    return project(x, down)


def linear(x: Tensor, projection: Projection) -> Tensor:
    """The result has the weights' type, which for a head may be fp32."""
    x = x.to(projection.linears[0].weight.dtype)
    out = x.new_empty(len(x), sum(projection.widths))
    places = out.split(projection.widths, 1)
    for (weight, bias, _), place in zip(projection.linears, places, strict=True):
        if bias is None:
            torch.mm(x, weight.T, out=place)
        else:
            torch.addmm(bias, x, weight.T, out=place)
    if lora := projection.lora:
        out.addmm_(F.linear(x, lora.a.to(x.dtype)), lora.b.to(x.dtype).T)
    return out


def head(x: Tensor, projection: Projection) -> Tensor:
    return linear(x, projection)


def add_norm(
    residual: Tensor, parts: Tensor | None, norm: Norm, parts_norm: Norm | None, dtype: torch.dtype
) -> Tensor:
    """Adds to `residual` in place, and returns its norm."""
    if parts is not None:
        residual += _normalise(parts.sum(0), parts_norm) if parts_norm else parts.sum(0)
    return _normalise(residual, norm).to(dtype)


def store(parts: Tensor, attention: Attention, batch: Batch) -> None:
    """Writes each token's key and value to its row's pages."""
    live = (batch.positions >= 0).nonzero()[:, 0]
    _, k, v = _split(parts, attention)
    new = torch.stack([_positioned(k, 1, attention, batch), v])[:, live].transpose(1, 2)
    positions, owners = batch.positions[live], batch.owners[live]
    prompts = batch.prompt_lengths[owners]
    places = positions + (positions >= prompts) * (-prompts % PAGE_TOKENS)
    pages = batch.tables[owners, places // PAGE_TOKENS]
    addresses, counts = pages.unique_consecutive(return_counts=True)
    starts = (places % PAGE_TOKENS)[counts.cumsum(0) - counts].tolist()
    runs = new.split(counts.tolist(), 2) if starts else ()
    for address, start, run in zip(addresses.tolist(), starts, runs, strict=True):
        batch.cache.pages[address][attention.layer, :, :, start : start + run.shape[2]] = run


def attend_stored(parts: Tensor, attention: Attention, batch: Batch) -> Tensor:
    """For spans of tokens whose keys and values are in the cache already."""
    q = _positioned(_split(parts, attention)[0], 0, attention, batch)
    counts = batch.owners.bincount().tolist()
    spans = zip(q.split(counts), batch.positions.split(counts), strict=True)
    return torch.cat([
        _attend(queries[None], positions[None], slice(row, row + 1), attention, batch)
        for row, (queries, positions) in enumerate(spans)
    ])  # fmt: skip


def attend(parts: Tensor, attention: Attention, batch: Batch) -> Tensor:
    """Stores one token of each row, and attends up to there."""
    store(parts, attention, batch)
    q = _positioned(_split(parts, attention)[0], 0, attention, batch)
    return _attend(q[:, None], batch.positions[:, None], slice(None), attention, batch)


def draw(logits: Tensor, slots: Slots, completions: Completions, sampling: Sampling) -> None:
    """Records each running row's next token and its log-prob, and moves it on or ends it."""
    live = (slots.positions >= 0).nonzero()[:, 0]
    logits, rows = logits[live], slots.rows[live]
    steps = completions.lengths[rows]
    scores = sampling.scores(logits, completions.history, rows)
    if completions.uniforms is None:
        tokens = scores.argmax(1)
    else:
        weights = (scores.float() * sampling.scale).softmax(1)
        if (cutoffs := sampling.cutoffs(scores, nucleus)) is not None:
            weights *= scores >= cutoffs[:, None]
        mass = weights.cumsum(1, dtype=torch.float64)
        tokens = (mass <= completions.uniforms[rows, steps, None] * mass[:, -1:]).sum(1)
    logprobs = (logits.float() * sampling.scale).log_softmax(1).gather(1, tokens[:, None])[:, 0]
    is_last = torch.isin(tokens, completions.eos_ids) | (steps + 1 >= completions.limits[rows])
    states = torch.where(logprobs.isnan(), FAILED, torch.where(is_last, ENDED, RUNNING))
    completions.tokens[rows, steps], completions.logprobs[rows, steps] = tokens, logprobs
    completions.lengths[rows], completions.states[rows] = steps + 1, states
    slots.tokens[live] = tokens
    slots.positions[live] = (slots.positions[live] + 1).where(states == RUNNING, -1)


def nucleus(scores: Tensor, scale: float, top_p: float) -> Tensor:
    """Each row's lowest score within top-p. It ranks more tokens only until they are enough."""
    scores, vocab_size = scores.float(), scores.shape[1]
    log_mass, count = (scores * scale).logsumexp(1, keepdim=True), FIRST_NUCLEUS_TOKENS
    while True:
        ranked = scores.topk(min(count, vocab_size)).values
        chances = (ranked * scale - log_mass).exp()
        if count >= vocab_size or not (chances.sum(1) < top_p).any():
            return last_within(ranked, chances, top_p)
        count *= 8


def _normalise(x: Tensor, norm: Norm) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if norm.centred:
        wide = F.layer_norm(wide, x.shape[-1:], eps=norm.eps)
    else:
        wide = F.rms_norm(wide, x.shape[-1:], eps=norm.eps)
    if norm.weight is not None:
        wide *= norm.weight.to(wide.dtype) + norm.offset
    if norm.bias is not None:
        wide += norm.bias
    return wide.to(x.dtype)


def _split(parts: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    """Queries, keys and values, each [tokens, heads, head_dim]."""
    heads = (parts.sum(0) if len(parts) > 1 else parts[0]).unflatten(1, (-1, attention.head_dim))
    return tuple(heads.split([attention.heads, attention.kv_heads, attention.kv_heads], 1))


def _positioned(x: Tensor, which: int, attention: Attention, batch: Batch) -> Tensor:
    """The queries' (0) or the keys' (1) own norm, and then RoPE."""
    if attention.qk_norms:
        x = _normalise(x, attention.qk_norms[which])
    if not batch.rotations:
        return x
    rotation = batch.rotations[attention.rope][:, batch.positions, None]
    first, second = x.chunk(2, -1)
    return (x * rotation[0] + torch.cat([-second, first], -1) * rotation[1]).to(x.dtype)


def _attend(
    q: Tensor, positions: Tensor, rows: slice, attention: Attention, batch: Batch
) -> Tensor:
    """`q` is [rows, tokens, heads, head_dim], and `positions` is [rows, tokens]."""
    prompts, last = batch.prompt_lengths[rows, None], positions.amax(1, keepdim=True)
    gaps = -prompts % PAGE_TOKENS
    count = max(1, count_pages(int((last + 1 + (last >= prompts) * gaps).max())))
    pages = batch.cache.pages
    filler = next(iter(pages.values()))
    addresses = batch.tables[rows, :count].flatten().tolist()
    stored = torch.stack([pages.get(page, filler)[attention.layer] for page in addresses], 2)
    stored = stored.view(2, attention.kv_heads, len(q), -1, attention.head_dim).transpose(1, 2)
    places = torch.arange(count * PAGE_TOKENS, device=q.device)
    keys = places - (places >= prompts) * gaps  # as positions
    is_written = ((places < prompts) | (keys >= prompts)) & (keys <= last)
    # The rest may hold anything, and a weight of zero would not hide a NaN.
    stored.masked_fill_(~is_written[:, None, :, None], 0)
    distances = positions[:, :, None] - keys[:, None]
    visible = is_written[:, None] & (distances >= 0)
    if attention.window:
        visible &= distances < attention.window
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2).to(stored.dtype), stored[0], stored[1], visible[:, None],
        scale=attention.scale, enable_gqa=True,
    )  # fmt: skip
    return out.transpose(1, 2).reshape(positions.numel(), -1)
