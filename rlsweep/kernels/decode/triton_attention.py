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
    load_rotation,
    page_at,
    place_of,
    positioned,
)
from rlsweep.kernels.decode.triton_parts import count_parts, sum_parts
from rlsweep.kernels.decode.triton_scan import (
    include,
    scan_for_row,
    scan_for_tile,
    split_keys,
    store_result,
)
from rlsweep.kernels.decode.weights import Attention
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
TILE_STAGES = 3
MAX_ROW_SPLITS = 32
MAX_PROMPT_SPLITS = 32
SPLIT_PROMPT_KEYS = 256  # the fewest that repay a split of a tile
FEW_SCANS = 16  # rows times key heads; up to here, finer splits cost more to merge than they save
MERGE_VALUES = 2048  # for each warp; fewer warps wait less for each other


class RowTiling(NamedTuple):
    stage_bytes: int
    warps: int
    stages: int
    residents: int = 2  # programs that must fit on a processor
    each: int = 2  # programs for a processor, where the keys are split
    prefetched: int = 0  # keys of each split, while the GEMM before it runs


def _tile_rows(scans: int, has_tiles: bool, device: torch.device) -> RowTiling:
    """The deepest pipeline with which the programs still run at once. It was tuned on an H100."""
    if scans <= FEW_SCANS:
        return RowTiling(STAGE_BYTES, 4, 4, each=1, prefetched=256)
    if scans <= processors(device):
        return RowTiling(STAGE_BYTES, 4, 4, prefetched=128)
    if has_tiles:  # whose programs take half of a processor's shared memory
        return RowTiling(STAGE_BYTES // 2, 2, 2)
    if scans <= 2 * processors(device):
        return RowTiling(STAGE_BYTES, 4, 4)
    return RowTiling(STAGE_BYTES, 4, 3, residents=3)


def attend_stored(parts: Tensor, attention: Attention, batch: Batch) -> Tensor:
    out = parts.new_empty(parts.shape[1], attention.heads * attention.head_dim)
    shared = head_arguments(parts, attention, batch)
    _launch_tiles(shared, gains(attention)[0], attention, batch, out, None, None, 1)
    return out


def attend(parts: Tensor, attention: Attention, batch: Batch) -> Tensor:
    rows, device, tiles = parts.shape[1], parts.device, len(batch.tiles)
    heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
    tiling = _tile_rows(rows * kv_heads, tiles > 0, device)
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
    query_gain, key_gain = gains(attention)  # A cast must not come between the next two kernels.
    if tiles:
        _launch_tiles(shared, query_gain, attention, batch, out, means, log_masses, prompt_splits)
    members = max(8, triton.next_power_of_2(heads // kv_heads + 2))  # with the key and the value
    _attend_row[rows, kv_heads, splits](
        query_gain, key_gain, out, means, log_masses, _scale(attention), prompt_splits, **shared,
        WINDOW=attention.window, HAS_TILES=tiles > 0, IS_SPLIT=splits > 1,
        PREFETCHED=tiling.prefetched, THREADS=32 * tiling.warps, BLOCK_MEMBERS=members,
        BLOCK_KEYS=_stage_keys(attention, out, tiling.stage_bytes), IS_ROCM=bool(torch.version.hip),
        num_stages=tiling.stages, residents=tiling.residents, num_warps=tiling.warps,
        **overlap_options(device),
    )  # fmt: skip
    if splits > 1:
        block = triton.next_power_of_2(all_splits), block_dims(attention)
        _merge[(rows * heads,)](
            means, log_masses, out, all_splits, head_dim, *block,
            num_warps=max(1, math.prod(block) // MERGE_VALUES), **overlap_options(device),
        )  # fmt: skip
    return out


def _launch_tiles(
    shared: dict[str, Any], gain: Tensor | None, attention: Attention, batch: Batch, out: Tensor,
    means: Tensor | None, log_masses: Tensor | None, splits: int,
) -> None:  # fmt: skip
    group = attention.heads // attention.kv_heads
    queries = max(16, triton.next_power_of_2(batch.tile_tokens * group))
    _attend_tile[len(batch.tiles), attention.kv_heads, splits](
        gain, batch.tiles, batch.owners, out, means, log_masses, _scale(attention),
        0 if means is None else means.shape[2], **shared, WINDOW=attention.window,
        BLOCK_QUERIES=queries, BLOCK_KEYS=_stage_keys(attention, out, STAGE_BYTES),
        num_warps=8 if queries * block_dims(attention) > 64 * 128 else 4, num_stages=TILE_STAGES,
        **overlap_options(out.device),
    )  # fmt: skip


def _stage_keys(attention: Attention, like: Tensor, stage_bytes: int) -> int:
    keys = stage_bytes // (max(128, block_dims(attention)) * like.itemsize)
    return max(16, min(int(PAGE.value), keys))


def _scale(attention: Attention) -> float:
    return attention.scale * math.log2(math.e)  # scores are in powers of two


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
    first, last = split_keys(begin, end, BLOCK_KEYS)
    address = tl.load(Table + first // PAGE, first < last, other=0)
    await_earlier_kernels(OVERLAP)

    rotation = load_rotation(Cosines, Sines, positions[:, None], dims, dims < D, D)
    q = positioned(
        Qkv + (tokens * (HEADS + 2 * KV_HEADS) + heads)[:, None] * D, dims,
        wanted[:, None] & (dims < D), QGain, rotation, eps, part_stride, OFFSET, PARTS, D,
    ).to(Out.dtype.element_ty)  # fmt: skip
    peak, mass, total = scan_for_tile(
        q, Table, address, layer_offset + kv_head * PAGE * D, first, last, prompt, lows, highs,
        scale, KV_HEADS, D, BLOCK_KEYS,
    )  # fmt: skip
    entries = tokens * HEADS + heads
    if Means is None:
        store_result(peak, mass, total, Out, None, entries, wanted, D)
    else:
        entries = entries * all_splits + tl.program_id(2)
        store_result(peak, mass, total, Means, LogMasses, entries, wanted, D)


@FittedStages
@triton.jit(do_not_specialize=["table_stride", "prompt_splits"])
def _attend_row(
    QGain: tl.tensor, KGain: tl.tensor, Out: tl.tensor, Means: tl.tensor, LogMasses: tl.tensor,
    scale: float, prompt_splits: int, Qkv: tl.tensor, Cosines: tl.tensor, Sines: tl.tensor,
    Positions: tl.tensor, PromptLengths: tl.tensor, Tables: tl.tensor,
    table_stride: int, layer_offset: int, part_stride: int, eps: float,
    OFFSET: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr, HAS_TILES: tl.constexpr,
    IS_SPLIT: tl.constexpr, PREFETCHED: tl.constexpr, THREADS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr, BLOCK_KEYS: tl.constexpr, IS_ROCM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It first stores the new token's key and value, and then reads them with the others.

    They follow the queries in one tile of members, so that all take one wait for memory.
    """
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    members, dims = tl.arange(0, BLOCK_MEMBERS), tl.arange(0, BLOCK_D)[None, :]
    heads, is_query = kv_head * GROUP + members, members < GROUP
    role = (members - GROUP)[:, None]  # below 0 for a query, 0 for the key and 1 for the value
    dtype = Out.dtype.element_ty
    # The batch is read before the wait: it was written before a kernel that overlaps nothing.
    position = tl.load(Positions + row).to(tl.int32)
    prompt, Table = tl.load(PromptLengths + row).to(tl.int32), Tables + row * table_stride
    begin, place = 0, place_of(position, prompt)
    low = None
    if HAS_TILES:
        begin = place_of(prompt, prompt)
    if WINDOW:
        low = place_of(tl.maximum(position - WINDOW + 1, 0), prompt)
        begin = tl.maximum(begin, low)
    first, last = split_keys(begin, place + 1, BLOCK_KEYS)
    has_new = (first <= place) & (place < last)
    address = tl.load(Table + first // PAGE, first < last, other=0)
    new_address = tl.load(Table + place // PAGE, has_new, other=0)
    offset = layer_offset + kv_head * PAGE * D
    if PREFETCHED:
        starts = first + tl.arange(0, THREADS) * BLOCK_KEYS
        asks = starts < tl.minimum(first + PREFETCHED, last)
        pages = tl.load(Table + starts // PAGE, asks, other=0).to(tl.pointer_type(dtype))
        counts = tl.where(asks, tl.minimum(BLOCK_KEYS, last - starts) * D, 0)
        prefetch(pages + offset + starts % PAGE * D, counts, OVERLAP)
        prefetch(pages + offset + (KV_HEADS * PAGE + starts % PAGE) * D, counts, OVERLAP)
    sources = tl.where(role < 0, heads[:, None], HEADS + role * KV_HEADS + kv_head)
    Heads = Qkv + (row * (HEADS + 2 * KV_HEADS) + sources) * D
    inside = (role < 2) & (dims < tl.where(first < last, D, 0))
    rotation = load_rotation(Cosines, Sines, position, dims, inside, D)
    Gain = None
    if QGain is not None:
        if IS_ROCM:  # There, Triton 3.6 cannot choose between pointers. Integers lose alignment.
            Gain = tl.where(role < 0, QGain.to(tl.int64), KGain.to(tl.int64)).to(QGain.dtype)
        else:
            Gain = tl.where(role < 0, QGain, KGain)
    start_beside(HAS_TILES, OVERLAP)

    q = positioned(Heads, dims, inside, Gain, rotation, eps, part_stride, OFFSET, PARTS, D)
    q = tl.where(role == 1, sum_parts(Heads + dims, inside, part_stride, PARTS), q).to(dtype)
    # This write need not wait for the tiles, which touch none of a row's own pages.
    Places = page_at(new_address, dtype) + offset + (role * KV_HEADS * PAGE + place % PAGE) * D
    tl.store(Places + dims, q, inside & (role >= tl.where(has_new, 0, 2)))
    tl.debug_barrier()
    peak, mass, total = scan_for_row(
        q, Table, address, offset, first, last, prompt, low, scale, KV_HEADS, D, BLOCK_KEYS
    )
    finish_beside(HAS_TILES, OVERLAP)

    entries = (row * HEADS + heads) * (prompt_splits + tl.num_programs(2))
    if HAS_TILES and not IS_SPLIT:
        for each in range(tl.where(has_new, prompt_splits, 0)):
            score = tl.load(LogMasses + entries + each, is_query, other=0.0)
            Mean = Means + (entries + each)[:, None] * D + dims
            mean = tl.load(Mean, (role < 0) & (dims < D), other=0.0)
            peak, mass, total = include(peak, mass, total, score, mean)
    if IS_SPLIT:
        entries += prompt_splits + split
        store_result(peak, mass, total, Means, LogMasses, entries, is_query, D)
    else:
        store_result(peak, mass, total, Out, None, row * HEADS + heads, is_query, D)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    Means: tl.tensor, LogMasses: tl.tensor, Out: tl.tensor, splits: int, D: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    admit_next_kernel(OVERLAP)  # which can then prefetch beside the attention
    await_earlier_kernels(OVERLAP)
    head, each, dims = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    slots, inside = head * splits + each, (each < splits)[:, None] & (dims < D)[None, :]
    log_masses = tl.load(LogMasses + slots, each < splits, other=float("-inf"))
    means = tl.load(Means + slots[:, None] * D + dims[None, :], inside, other=0.0)
    weights = tl.exp2(log_masses - tl.max(log_masses))
    tl.store(Out + head * D + dims, tl.sum(means * weights[:, None], 0) / tl.sum(weights), dims < D)
