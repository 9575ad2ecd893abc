"""Attention over the paged cache, with the heads' norms and RoPE inside.

A program takes all the query heads of one key head, so it reads the keys once. `_attend_tile` does
so for several tokens that read the same pages: a prefill's, or in a step those of one prompt's
rows. `_attend_row` takes one row of a step, and the pages that no tile has taken. Where programs
are too few to fill the GPU, the keys are split, and `_merge` joins the results.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode.batch import Batch
from rlsweep.kernels.decode.triton_heads import (
    PAGE,
    block_dims,
    gains,
    head_arguments,
    page_at,
    place_of,
    positioned,
)
from rlsweep.kernels.decode.triton_parts import count_parts, sum_parts
from rlsweep.kernels.decode.weights import Attention, Projection
from rlsweep.kernels.processors import processors
from rlsweep.kernels.triton_overlap import (
    admit_next_kernel,
    await_earlier_kernels,
    finish_beside,
    overlap_options,
    prefetch,
    start_beside,
)
from rlsweep.kernels.triton_stages import FittedStages

STAGE_BYTES = 16 * 1024  # of keys, and as much of values
STAGES = 3
MAX_ROW_SPLITS = 32
MAX_PROMPT_SPLITS = 32
SPLIT_PROMPT_KEYS = 256  # the fewest that repay a split of a tile
# With a small cache, the programs are few and lean, so that later kernels can start beside them,
# and the idle memory is set to prefetching.
PREFETCH_KEYS = 128  # by each split
PREFETCH_MLP_BYTES = 9 * 2**20
THREADS = tl.constexpr(128)  # Triton's default
LOWEST = tl.constexpr(-1e30)  # a score below all others; unlike -inf, it can be subtracted


class RowTiling(NamedTuple):
    stage_bytes: int
    warps: int
    each: int  # programs for a processor, where the keys are split


SMALL_CACHE_TILING = RowTiling(STAGE_BYTES // 2, 4, 1)
SHORT_SCAN_TILING = RowTiling(STAGE_BYTES // 2, 2, 2)  # beside tiles, or with split keys
LONG_SCAN_TILING = RowTiling(STAGE_BYTES, 4, 2)


def attend_stored(parts: Tensor, attention: Attention, batch: Batch) -> Tensor:
    out = parts.new_empty(parts.shape[1], attention.heads * attention.head_dim)
    _launch_tiles(head_arguments(parts, attention, batch), attention, batch, out, None, None, 1)
    return out


def attend(parts: Tensor, attention: Attention, batch: Batch, following: Projection) -> Tensor:
    rows, device, is_small = parts.shape[1], parts.device, batch.is_small
    heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
    tiles = len(batch.tiles)
    is_short = tiles > 0 or rows * kv_heads <= processors(device)
    tiling = SMALL_CACHE_TILING if is_small else SHORT_SCAN_TILING if is_short else LONG_SCAN_TILING
    splits = count_parts(rows * kv_heads, MAX_ROW_SPLITS, device, tiling.each)
    prompt_splits = 0
    if tiles:
        most = min(MAX_PROMPT_SPLITS, batch.longest_prompt // SPLIT_PROMPT_KEYS)
        prompt_splits = count_parts(tiles * kv_heads, most, device)
    out = parts.new_empty(rows, heads * head_dim, dtype=batch.cache.dtype)
    means = log_masses = None
    if (all_splits := prompt_splits + splits) > 1:
        means = out.new_empty(rows, heads, all_splits, head_dim, dtype=torch.float32)
        log_masses = means.new_empty(rows, heads, all_splits)

    shared = head_arguments(parts, attention, batch)
    if tiles:
        _launch_tiles(shared, attention, batch, out, means, log_masses, prompt_splits)
    _attend_row[rows, kv_heads, splits](
        *gains(attention), out, means, log_masses, _scale(attention), prompt_splits, **shared,
        WINDOW=attention.window, HAS_TILES=tiles > 0, IS_SPLIT=splits > 1,
        PREFETCHED=PREFETCH_KEYS * is_small,
        BLOCK_GROUP=max(16, triton.next_power_of_2(heads // kv_heads)),
        BLOCK_KEYS=_stage_keys(attention, out, tiling.stage_bytes),
        num_stages=STAGES, num_warps=tiling.warps, **overlap_options(device),
    )  # fmt: skip
    if splits > 1:
        up, gate = (*(linear.weight for linear in following.linears), None)[:2]
        assert up is not None
        column_bytes = sum(following.widths) * up.itemsize
        columns = min(up.shape[1], PREFETCH_MLP_BYTES // column_bytes // 64 * 64) * is_small
        _merge[(rows * heads,)](
            means, log_masses, out, up, gate, all_splits, *up.shape, columns, head_dim,
            triton.next_power_of_2(all_splits), block_dims(attention), **overlap_options(device),
        )  # fmt: skip
    return out


def _launch_tiles(
    shared: dict[str, Any], attention: Attention, batch: Batch, out: Tensor, means: Tensor | None,
    log_masses: Tensor | None, splits: int,
) -> None:  # fmt: skip
    group = attention.heads // attention.kv_heads
    queries = max(16, triton.next_power_of_2(batch.tile_tokens * group))
    _attend_tile[len(batch.tiles), attention.kv_heads, splits](
        gains(attention)[0], batch.tiles, batch.owners, out, means, log_masses, _scale(attention),
        0 if means is None else means.shape[2], **shared, WINDOW=attention.window,
        BLOCK_QUERIES=queries, BLOCK_KEYS=_stage_keys(attention, out, STAGE_BYTES),
        num_warps=8 if queries * block_dims(attention) > 64 * 128 else 4, num_stages=STAGES,
        **overlap_options(out.device),
    )  # fmt: skip


def _stage_keys(attention: Attention, like: Tensor, stage_bytes: int) -> int:
    keys = stage_bytes // (max(128, block_dims(attention)) * like.itemsize)
    return max(16, min(int(PAGE.value), keys))


def _scale(attention: Attention) -> float:
    return attention.scale * math.log2(math.e)  # scores are in powers of two


@triton.jit
def _split_keys(begin: int, end: int, BLOCK_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the places from `begin` to `end`. No block spans two pages."""
    begin = begin // BLOCK_KEYS * BLOCK_KEYS
    span = tl.cdiv(tl.maximum(end - begin, 0), tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    first = begin + tl.program_id(2) * span
    return first, tl.minimum(first + span, end)


@triton.jit
def _scan(
    q: tl.tensor, Table: tl.tensor, address: tl.tensor, offset: int, first: int, last: int,
    prompt: int, lows: tl.tensor, highs: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Each query's highest score, and beside that its keys' mass and its weighted sum of values.

    `address` is the page of `first`. A query sees the places from `lows` to before `highs`.
    """
    dims = tl.arange(0, q.shape[1])
    peak = tl.full((q.shape[0],), LOWEST, tl.float32)
    mass = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    in_block = tl.arange(0, BLOCK_KEYS)[:, None] * D + dims[None, :]
    for start in range(first, last, BLOCK_KEYS):
        Keys = page_at(address, q.dtype) + offset + (start - start // PAGE * PAGE) * D + in_block
        # It is read a turn ahead, or the pipeline would spend its stages on it.
        address = tl.load(Table + (start + BLOCK_KEYS) // PAGE, start + BLOCK_KEYS < last, other=0)
        places = start + tl.arange(0, BLOCK_KEYS)
        in_prompt = start < tl.cdiv(prompt, PAGE) * PAGE
        is_written = places < tl.where(in_prompt, tl.minimum(prompt, last), last)
        inside = is_written[:, None] & (dims < D)[None, :]
        k = tl.load(Keys, inside, other=0.0)
        v = tl.load(Keys + KV_HEADS * PAGE * D, inside, other=0.0)
        visible = is_written[None, :]
        if lows is not None:
            visible = visible & (places[None, :] >= lows)
        if highs is not None:
            visible = visible & (places[None, :] < highs)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    return peak, mass, total


@triton.jit
def _include(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, score: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, score)
    weight, decay = tl.exp2(score - higher), tl.exp2(peak - higher)
    return higher, mass * decay + weight, total * decay[:, None] + weight[:, None] * value


@triton.jit
def _store_result(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, Means: tl.tensor, LogMasses: tl.tensor,
    entries: tl.tensor, wanted: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, total.shape[1])[None, :]
    mass = tl.maximum(mass, 1.0)  # it is less only where there are no keys
    tl.store(
        Means + entries[:, None] * D + dims, total / mass[:, None], wanted[:, None] & (dims < D)
    )
    if LogMasses is not None:
        tl.store(LogMasses + entries, peak + tl.log2(mass), wanted)


@FittedStages
@triton.jit(do_not_specialize=["table_stride", "all_splits"])
def _attend_tile(
    QGain: tl.tensor, Tiles: tl.tensor, Owners: tl.tensor, Out: tl.tensor, Means: tl.tensor,
    LogMasses: tl.tensor, scale: float, all_splits: int, Qkv: tl.tensor, Cosines: tl.tensor,
    Sines: tl.tensor, Positions: tl.tensor, PromptLengths: tl.tensor, Tables: tl.tensor,
    table_stride: int, layer_offset: int, part_stride: int, eps: float,
    OFFSET: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With `Means` it reads the prompt alone. Without, it reads up to each token."""
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_D)[None, :]
    # The batch is read before the wait: it was written before a kernel that overlaps nothing.
    first_token, count = tl.load(Tiles + 2 * tile), tl.load(Tiles + 2 * tile + 1)
    tokens, heads = first_token + lanes // GROUP, kv_head * GROUP + lanes % GROUP
    wanted, owner = lanes // GROUP < count, tl.load(Owners + first_token)
    positions = tl.load(Positions + tokens, wanted, other=-1).to(tl.int32)
    prompt, Table = tl.load(PromptLengths + owner).to(tl.int32), Tables + owner * table_stride
    begin = 0
    lows = None
    highs = None
    if Means is None:
        highs = place_of(positions, prompt)[:, None] + 1
        end = tl.max(highs)
    else:
        end = tl.where(tl.max(positions) < 0, 0, prompt)
    if WINDOW:
        lows = place_of(tl.maximum(positions - WINDOW + 1, 0), prompt)[:, None]
        begin = tl.min(tl.where(positions[:, None] < 0, end, lows))
    first, last = _split_keys(begin, end, BLOCK_KEYS)
    address = tl.load(Table + first // PAGE, first < last, other=0)
    await_earlier_kernels(OVERLAP)

    q = positioned(
        Qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads)[:, None] * D, dims,
        wanted[:, None] & (dims < D), QGain, Cosines, Sines, positions[:, None], eps, part_stride,
        OFFSET, PARTS, D,
    ).to(Out.dtype.element_ty)  # fmt: skip
    peak, mass, total = _scan(
        q, Table, address, layer_offset + kv_head * PAGE * D, first, last, prompt, lows, highs,
        scale, KV_HEADS, D, BLOCK_KEYS,
    )  # fmt: skip
    entries = tokens * HEADS + heads
    if Means is None:
        _store_result(peak, mass, total, Out, None, entries, wanted, D)
    else:
        entries = entries * all_splits + tl.program_id(2)
        _store_result(peak, mass, total, Means, LogMasses, entries, wanted, D)


@FittedStages
@triton.jit(do_not_specialize=["table_stride", "prompt_splits"])
def _attend_row(
    QGain: tl.tensor, KGain: tl.tensor, Out: tl.tensor, Means: tl.tensor, LogMasses: tl.tensor,
    scale: float, prompt_splits: int, Qkv: tl.tensor, Cosines: tl.tensor, Sines: tl.tensor,
    Positions: tl.tensor, PromptLengths: tl.tensor, Tables: tl.tensor,
    table_stride: int, layer_offset: int, part_stride: int, eps: float,
    OFFSET: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr, HAS_TILES: tl.constexpr,
    IS_SPLIT: tl.constexpr, PREFETCHED: tl.constexpr, BLOCK_GROUP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It also stores the new token's key and value."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    members, dims = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK_D)
    heads, in_head = kv_head * GROUP + members, dims < D
    dtype = Out.dtype.element_ty
    # The batch is read before the wait: it was written before a kernel that overlaps nothing.
    position = tl.load(Positions + row).to(tl.int32)
    prompt, Table = tl.load(PromptLengths + row).to(tl.int32), Tables + row * table_stride
    begin, end = 0, place_of(position, prompt)
    low = None
    if HAS_TILES:
        begin = place_of(prompt, prompt)
    if WINDOW:
        low = place_of(tl.maximum(position - WINDOW + 1, 0), prompt)
        begin = tl.maximum(begin, low)
    first, last = _split_keys(begin, end, BLOCK_KEYS)
    # The last split has the fewest keys, so the new token is its too.
    has_new = (split == tl.num_programs(2) - 1) & (position >= 0)
    address = tl.load(Table + first // PAGE, first < last, other=0)
    new_address = tl.load(Table + end // PAGE, has_new, other=0)
    offset = layer_offset + kv_head * PAGE * D
    if PREFETCHED:
        starts = first + tl.arange(0, THREADS) * BLOCK_KEYS
        asks = starts < tl.minimum(first + PREFETCHED, last)
        pages = tl.load(Table + starts // PAGE, asks, other=0).to(tl.pointer_type(dtype))
        counts = tl.where(asks, tl.minimum(BLOCK_KEYS, last - starts) * D, 0)
        prefetch(pages + offset + starts % PAGE * D, counts, OVERLAP)
        prefetch(pages + offset + (KV_HEADS * PAGE + starts % PAGE) * D, counts, OVERLAP)
    start_beside(HAS_TILES, OVERLAP)

    Qkv += row * (HEADS + 2 * KV_HEADS) * D
    in_group = (members < GROUP)[:, None] & in_head[None, :]
    q = positioned(
        Qkv + heads[:, None] * D, dims[None, :], in_group, QGain, Cosines, Sines, position, eps,
        part_stride, OFFSET, PARTS, D,
    ).to(dtype)  # fmt: skip
    is_new = dims < tl.where(has_new, D, 0)
    new_key = positioned(
        Qkv + (HEADS + kv_head) * D, dims, is_new, KGain, Cosines, Sines, position, eps,
        part_stride, OFFSET, PARTS, D,
    ).to(dtype)  # fmt: skip
    value_places = Qkv + (HEADS + KV_HEADS + kv_head) * D + dims
    new_value = sum_parts(value_places, is_new, part_stride, PARTS).to(dtype)
    peak, mass, total = _scan(
        q, Table, address, offset, first, last, prompt, low, None, scale, KV_HEADS, D, BLOCK_KEYS
    )
    finish_beside(HAS_TILES, OVERLAP)

    entries = (row * HEADS + heads) * (prompt_splits + tl.num_programs(2))
    if has_new:
        Places = page_at(new_address, dtype) + offset + end % PAGE * D + dims
        tl.store(Places, new_key, in_head)
        tl.store(Places + KV_HEADS * PAGE * D, new_value, in_head)
        score = tl.sum(q.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
        peak, mass, total = _include(peak, mass, total, score, new_value.to(tl.float32)[None, :])
        if HAS_TILES and not IS_SPLIT:
            for each in range(prompt_splits):
                score = tl.load(LogMasses + entries + each, members < GROUP, other=0.0)
                Mean = Means + (entries + each)[:, None] * D + dims[None, :]
                mean = tl.load(Mean, in_group, other=0.0)
                peak, mass, total = _include(peak, mass, total, score, mean)
    if IS_SPLIT:
        entries += prompt_splits + split
        _store_result(peak, mass, total, Means, LogMasses, entries, members < GROUP, D)
    else:
        _store_result(peak, mass, total, Out, None, row * HEADS + heads, members < GROUP, D)


@triton.jit(do_not_specialize=["splits"])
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
