"""Attention for one new token a row, with the heads' norms, RoPE and the cache's append inside.

A program takes all the query heads of one key head, so the cache is read once. Where rows and
heads are too few to fill the GPU, the keys are split and a second kernel merges the parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode.state import Cache, State
from rlsweep.kernels.decode.triton_parts import PROGRAMS_PER_PROCESSOR, count_parts, sum_parts
from rlsweep.kernels.decode.weights import Layer
from rlsweep.kernels.triton_overlap import (
    admit_next_kernel,
    await_earlier_kernels,
    overlap_options,
    prefetch,
)

STAGE_BYTES = 16 * 1024  # of keys, and as much of values
MAX_BLOCK_KEYS = 64
MAX_SPLITS = 32
STAGES = 3
# A layer's cache of this size takes latency, not bandwidth. Its programs are then few and lean, so
# that later kernels can start beside them, and the idle memory is set to prefetching.
SMALL_CACHE_BYTES = 24 * 2**20
PREFETCH_KEYS = 128  # by each split
PREFETCH_MLP_BYTES = 9 * 2**20
THREADS = tl.constexpr(128)  # Triton's default


def attend(parts: Tensor, layer: Layer, cache: Cache, state: State) -> Tensor:
    rows, kv_heads, capacity, head_dim = cache.keys.shape
    heads = parts.shape[2] // head_dim - 2 * kv_heads
    block_d, block_group = (
        max(16, triton.next_power_of_2(size)) for size in (head_dim, heads // kv_heads)
    )
    is_small = 2 * cache.keys.nbytes <= SMALL_CACHE_BYTES
    stage_keys = min(MAX_BLOCK_KEYS, STAGE_BYTES // (block_d * cache.keys.itemsize))
    block_keys = max(16, stage_keys // 2 if is_small else stage_keys)
    most = min(MAX_SPLITS, triton.cdiv(capacity, block_keys))
    splits = count_parts(
        rows * kv_heads, most, parts.device, 1 if is_small else PROGRAMS_PER_PROCESSOR
    )
    out = cache.keys.new_empty(rows, heads * head_dim)
    means = log_masses = None
    if splits > 1:
        means = out.new_empty(rows, heads, splits, head_dim, dtype=torch.float32)
        log_masses = means.new_empty(rows, heads, splits)
    q_gain, k_gain = (norm.weight for norm in layer.qk_norms) if layer.qk_norms else (None, None)
    _attend[rows, kv_heads, splits](
        parts, q_gain, k_gain, state.rotation, *cache, state.positions, out, means, log_masses,
        layer.qk_norms[0].eps if layer.qk_norms else 0.0, math.log2(math.e) / math.sqrt(head_dim),
        parts.stride(0), capacity, len(parts), heads, kv_heads, head_dim,
        PREFETCH_KEYS * is_small, block_group, block_keys, block_d, num_stages=STAGES,
        **overlap_options(parts.device),
    )  # fmt: skip
    if splits > 1:
        mlp = (layer.up.weight, layer.gate and layer.gate.weight)
        width, depth = layer.up.weight.shape
        column_bytes = width * out.itemsize * (2 if layer.gate else 1)
        columns = min(depth, PREFETCH_MLP_BYTES // column_bytes // 64 * 64) * is_small
        _merge[(rows * heads,)](
            means, log_masses, out, *mlp, splits, width, depth, columns, head_dim,
            triton.next_power_of_2(splits), block_d, **overlap_options(parts.device),
        )  # fmt: skip
    return out


@triton.jit
def _positioned(
    Heads: tl.tensor, dims: tl.tensor, mask: tl.tensor, Gain: tl.tensor, Rotation: tl.tensor,
    position: int, capacity: int, eps: float, part_stride: int,
    PARTS: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Queries or keys, normed and rotated. The last axis is `dims`."""
    x = sum_parts(Heads + dims, mask, part_stride, PARTS)
    if Rotation is not None:
        other_half = tl.where(dims < D // 2, dims + D // 2, dims - D // 2)
        partner = sum_parts(Heads + other_half, mask, part_stride, PARTS)
        if Gain is not None:
            scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / D + eps)
            x *= scale * tl.load(Gain + dims, dims < D, other=0.0)
            partner *= scale * tl.load(Gain + other_half, dims < D, other=0.0)
        cos = tl.load(Rotation + position * D + dims, dims < D, other=0.0)
        sin = tl.load(Rotation + (capacity + position) * D + dims, dims < D, other=0.0)
        x = x * cos + tl.where(dims < D // 2, -partner, partner) * sin
    return x


@triton.jit
def _attend(
    Qkv: tl.tensor, QGain: tl.tensor, KGain: tl.tensor, Rotation: tl.tensor, Keys: tl.tensor,
    Values: tl.tensor, Positions: tl.tensor, Out: tl.tensor, Means: tl.tensor,
    LogMasses: tl.tensor, eps: float, scale: float, part_stride: int, capacity: int,
    PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    PREFETCHED: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    # Read before the wait: it was written before the step's first kernel, which overlaps nothing.
    splits, position = tl.num_programs(2), tl.load(Positions + row).to(tl.int32)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_D)
    heads, in_head = kv_head * GROUP + members, dims < D
    in_group = (members < GROUP)[:, None] & in_head[None, :]
    Qkv += row * (HEADS + 2 * KV_HEADS) * D
    first_key = (row * KV_HEADS + kv_head).to(tl.int64) * capacity * D
    Keys += first_key
    Values += first_key
    dtype = Keys.dtype.element_ty
    span = tl.cdiv(tl.cdiv(position, splits), BLOCK_KEYS) * BLOCK_KEYS
    if PREFETCHED:
        lanes = tl.arange(0, THREADS)  # of which the first asks
        count = tl.minimum(tl.minimum(span, PREFETCHED), position - split * span) * D
        prefetch(Keys + split * span * D, tl.where(lanes == 0, count, 0), OVERLAP)
        prefetch(Values + split * span * D, tl.where(lanes == 0, count, 0), OVERLAP)
    await_earlier_kernels(OVERLAP)

    q = _positioned(
        Qkv + heads[:, None] * D, dims[None, :], in_group, QGain, Rotation, position, capacity,
        eps, part_stride, PARTS, D,
    ).to(dtype)  # fmt: skip
    is_last = split == splits - 1  # it has the fewest keys, so the new token is its too
    is_new = dims < tl.where(is_last, D, 0)
    new_key = _positioned(
        Qkv + (HEADS + kv_head) * D, dims, is_new, KGain, Rotation, position, capacity,
        eps, part_stride, PARTS, D,
    ).to(dtype)  # fmt: skip
    value_places = Qkv + (HEADS + KV_HEADS + kv_head) * D + dims
    new_value = sum_parts(value_places, is_new, part_stride, PARTS).to(dtype)

    peak = tl.full((BLOCK_GROUP,), float("-inf"), tl.float32)  # scores are in powers of two
    mass = tl.zeros((BLOCK_GROUP,), tl.float32)
    total = tl.zeros((BLOCK_GROUP, BLOCK_D), tl.float32)
    for start in range(split * span, tl.minimum((split + 1) * span, position), BLOCK_KEYS):
        keys = start + tl.arange(0, BLOCK_KEYS)
        places = keys[:, None] * D + dims[None, :]
        cached = (keys < position)[:, None] & in_head[None, :]
        k, v = (
            tl.load(Keys + places, cached, other=0.0),
            tl.load(Values + places, cached, other=0.0),
        )
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((keys < position)[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(dtype), v, total * decay[:, None], input_precision="ieee")
        peak, mass = higher, mass * decay + tl.sum(weights, 1)

    if is_last:
        tl.store(Keys + position * D + dims, new_key, in_head)
        tl.store(Values + position * D + dims, new_value, in_head)
        score = tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
        highest = tl.maximum(peak, score)
        weight, fading = tl.exp2(score - highest), tl.exp2(peak - highest)
        total = total * fading[:, None] + weight[:, None] * new_value.to(tl.float32)[None, :]
        peak, mass = highest, mass * fading + weight

    mass = tl.maximum(mass, 1.0)  # it is less only in a split with no keys
    mean, slots = total / mass[:, None], row * HEADS + heads
    if Means is None:
        tl.store(Out + slots[:, None] * D + dims[None, :], mean, in_group)
    else:
        slots = slots * splits + split
        tl.store(Means + slots[:, None] * D + dims[None, :], mean, in_group)
        tl.store(LogMasses + slots, peak + tl.log2(mass), members < GROUP)


@triton.jit
def _merge(
    Means: tl.tensor, LogMasses: tl.tensor, Out: tl.tensor, Up: tl.tensor, Gate: tl.tensor,
    splits: int, N: tl.constexpr, K: tl.constexpr, PREFETCHED: tl.constexpr, D: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(OVERLAP)  # which can then prefetch beside the attention
    if PREFETCHED:
        for first in range(tl.program_id(0) * THREADS, N, tl.num_programs(0) * THREADS):
            rows = first + tl.arange(0, THREADS)
            prefetch(Up + rows * K, tl.where(rows < N, PREFETCHED, 0), OVERLAP)
            if Gate is not None:
                prefetch(Gate + rows * K, tl.where(rows < N, PREFETCHED, 0), OVERLAP)
    await_earlier_kernels(OVERLAP)
    head, each, dims = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    slots, inside = head * splits + each, (each < splits)[:, None] & (dims < D)[None, :]
    log_masses = tl.load(LogMasses + slots, each < splits, other=float("-inf"))
    means = tl.load(Means + slots[:, None] * D + dims[None, :], inside, other=0.0)
    weights = tl.exp2(log_masses - tl.max(log_masses))
    tl.store(Out + head * D + dims, tl.sum(means * weights[:, None], 0) / tl.sum(weights), dims < D)
