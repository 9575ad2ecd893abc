"""The Triton kernels that pick a chunk's tokens out of the batch.

`debug=True` keeps their assertion: a bad token id must not become a stray write later.
Triton passes an `int` argument in 32 bits, which a stride can outgrow.
"""

import triton
import triton.language as tl

from rlsweep.kernels.grpo.triton_stats import (
    BLEND,
    COUNT,
    RAISED,
    TARGET,
    TARGET_LOGIT,
    capped,
    integers,
)


@triton.jit(debug=True, do_not_specialize=["size", "span", "capacity", "seq_len", "ids_stride_b"])
def list_and_gather(
    mask: tl.tensor,
    movers: tl.tensor,
    found: tl.tensor,
    counts: tl.tensor,
    size: int,
    span: int,
    MOVERS_PER_TOKEN: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    token_ids: tl.tensor,
    rows: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    scale: float,
    cap: float | None,
    seq_len: int,
    stride_b: tl.int64,
    stride_s: tl.int64,
    stride_h: tl.int64,
    ids_stride_b: tl.int64,
    ids_stride_s: tl.int64,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists live and idle places in `found`, and gathers the first live. A program takes a span.

    Each counts all the places before its span for itself, so no program waits for another.
    """
    first = tl.program_id(0) * span
    shared_by = 1 if MOVERS_PER_TOKEN else seq_len
    lives, idles = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, first, BLOCK):
        index = start + tl.arange(0, BLOCK)
        are_live, are_idle = _classify(mask, movers, index, index < first, shared_by)
        lives += are_live.to(tl.int32)
        idles += are_idle.to(tl.int32)
    live, idle = tl.sum(lives), tl.sum(idles)

    for position in range(first, tl.minimum(first + span, size)):
        is_live, is_idle = _classify(mask, movers, position, position < size, shared_by)
        tl.store(found + live, position, is_live)
        tl.store(found + size + idle, position, is_idle)
        if is_live & (live < capacity):
            b, s = tl.cast(position // seq_len, tl.int64), tl.cast(position % seq_len, tl.int64)
            target = tl.load(token_ids + b * ids_stride_b + s * ids_stride_s)
            _gather_row(
                hidden + b * stride_b + s * stride_s, stride_h, target, live,
                weight, bias, rows, stats, capacity, scale, cap, VOCAB, HIDDEN, BLOCK,
            )  # fmt: skip
        live += is_live.to(tl.int32)
        idle += is_idle.to(tl.int32)

    if first + span >= size:
        tl.store(counts, live)
        tl.store(counts + 1, idle)
        # The first chunk of Workspace.split.
        even = tl.cdiv(live, tl.maximum(1, tl.cdiv(live, capacity)))
        tokens = tl.minimum(tl.minimum(live, capacity), tl.cdiv(even, TILE_TOKENS) * TILE_TOKENS)
        tl.store(integers(stats) + COUNT * capacity, tokens)


@triton.jit(debug=True, do_not_specialize=["capacity", "seq_len", "ids_stride_b"])
def gather(
    positions: tl.tensor,
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    token_ids: tl.tensor,
    rows: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    scale: float,
    cap: float | None,
    seq_len: int,
    stride_b: tl.int64,
    stride_s: tl.int64,
    stride_h: tl.int64,
    ids_stride_b: tl.int64,
    ids_stride_s: tl.int64,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    position = tl.load(positions + row)
    b, s = position // seq_len, position % seq_len
    target = tl.load(token_ids + b * ids_stride_b + s * ids_stride_s)
    _gather_row(
        hidden + b * stride_b + s * stride_s, stride_h, target, row,
        weight, bias, rows, stats, capacity, scale, cap, VOCAB, HIDDEN, BLOCK,
    )  # fmt: skip
    tl.store(integers(stats) + COUNT * capacity, tl.num_programs(0), row == 0)


@triton.jit(do_not_specialize=["capacity"])
def gather_known(
    positions: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    lifts: tl.tensor,
    constants: tl.tensor,
    linears: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the chunk's part of a `Slopes` into `stats`."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < tl.load(integers(stats) + COUNT * capacity)
    position = tl.load(positions + index, inside, 0)
    tl.store(stats + RAISED * capacity + index, tl.load(lifts + position, inside), inside)
    if constants is not None:
        blend = stats + BLEND * capacity + index
        tl.store(blend, tl.load(constants + position, inside), inside)
        tl.store(blend + capacity, tl.load(linears + position, inside), inside)


@triton.jit
def _classify(
    mask: tl.tensor, movers: tl.tensor, index: tl.tensor, inside: tl.tensor, shared_by: int
) -> tuple[tl.tensor, tl.tensor]:
    counted = tl.load(mask + index, inside, 0) != 0
    live = counted
    if movers is not None:
        live &= tl.load(movers + index // shared_by, inside, 0) != 0
    return live, counted != live


@triton.jit
def _gather_row(
    source: tl.tensor,
    stride: tl.int64,
    target: tl.tensor,
    row: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    scale: float,
    cap: float | None,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tl.device_assert((target >= 0) & (target < VOCAB), "token id outside the vocabulary")
    products = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        values = tl.load(source + columns.to(tl.int64) * stride, inside, 0.0)
        tl.store(rows + row.to(tl.int64) * HIDDEN + columns, values, inside)
        target_row = tl.load(weight + target.to(tl.int64) * HIDDEN + columns, inside, 0.0)
        products += values.to(tl.float32) * target_row.to(tl.float32)
    tl.store(integers(stats) + TARGET * capacity + row, target.to(tl.int32))
    product = tl.sum(products)
    if bias is not None:
        product += tl.load(bias + target).to(tl.float32)
    tl.store(stats + TARGET_LOGIT * capacity + row, capped(product, cap) * scale)
    tl.store(stats + RAISED * capacity + row, 0.0)
