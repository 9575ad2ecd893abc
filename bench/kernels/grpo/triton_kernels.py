"""Triton kernels of the head; `triton_ops` launches them."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


# debug=True keeps the assertion: a bad token id must not become a stray write later.
@triton.jit(debug=True, do_not_specialize=["seq_len"])
def gather(
    hidden: tl.tensor,
    weight: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    logits: tl.tensor,
    scale: float,
    seq_len: int,
    hidden_stride_b: int,
    hidden_stride_s: int,
    hidden_stride_h: int,
    ids_stride_b: int,
    ids_stride_s: int,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    b, s = position // seq_len, position % seq_len
    target = tl.load(token_ids + b * ids_stride_b + s * ids_stride_s).to(tl.int64)
    tl.device_assert((target >= 0) & (target < VOCAB), "token id outside the vocabulary")
    source = hidden + b * hidden_stride_b + s * hidden_stride_s
    products = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        values = tl.load(source + columns.to(tl.int64) * hidden_stride_h, inside, 0.0)
        tl.store(rows + row * HIDDEN + columns, values, inside)
        target_row = tl.load(weight + target * HIDDEN + columns, inside, 0.0)
        products += values.to(tl.float32) * target_row.to(tl.float32)
    tl.store(targets + row, target.to(tl.int32))
    tl.store(logits + row, tl.sum(products) * scale)


@triton.jit
def _finish(
    acc,
    exps,
    first_row,
    first_column,
    target,
    shift,
    scale,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
):
    columns = tl.arange(0, WIDTH)[None, :]
    keep = columns != (target - first_column)[:, None]
    if VOCAB % WIDTH != 0:
        keep &= columns < VOCAB - first_column
    exponents = tl.where(keep, acc * (scale * LOG2_E) - (shift * LOG2_E)[:, None], float("-inf"))
    values = tl.exp2(exponents)
    if exps is not None:
        exps.store([first_row, first_column], values.to(exps.dtype))
    return tl.sum(values, 1), tl.max(exponents, 1)


@triton.jit(do_not_specialize=["count"])
def exp_gemm(
    rows: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    exps: tl.tensor_descriptor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    raised: tl.tensor,
    sums: tl.tensor,
    scale: float,
    headroom: float,
    count: int,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PROGRAMS: tl.constexpr,
    REDO: tl.constexpr,
    SPLIT: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    """A persistent GEMM whose epilogue exponentiates and sums the logits."""
    row_tiles = tl.cdiv(count, TILE_M)
    tiles = row_tiles * tl.cdiv(VOCAB, TILE_N)
    if REDO:
        highest = tl.zeros((2048,), tl.float32)
        for start in range(0, count, 2048):
            index = start + tl.arange(0, 2048)
            highest = tl.maximum(highest, tl.load(raised + index, index < count, 0.0))
        tiles = tl.where(tl.max(highest) > 0, tiles, 0)

    # The epilogue counts tiles for itself, which lets the next tile's loads overlap it.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=FLATTEN):
        # Rows vary fastest: they stay in L2 while the weight streams through once.
        first_row, first_column = tile % row_tiles * TILE_M, tile // row_tiles * TILE_N
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for k in range(tl.cdiv(HIDDEN, TILE_K)):
            left = rows.load([first_row, k * TILE_K])
            right = weight.load([first_column, k * TILE_K])
            acc = tl.dot(left, right.T, acc)

        finished += PROGRAMS
        out_row, column_tile = finished % row_tiles * TILE_M, finished // row_tiles
        out_column = column_tile * TILE_N
        index = out_row + tl.arange(0, TILE_M)
        inside = index < count
        target = tl.load(targets + index, inside, 0)
        shift = tl.load(target_logits + index, inside, 0.0)
        if REDO:
            shift += tl.load(raised + index, inside, 0.0)
        if SPLIT:
            a, b = tl.split(tl.permute(tl.reshape(acc, (TILE_M, 2, TILE_N // 2)), (0, 2, 1)))
            total, peak = _finish(
                a, exps, out_row, out_column, target, shift, scale, VOCAB, TILE_N // 2
            )
            t2, p2 = _finish(
                b, exps, out_row, out_column + TILE_N // 2, target, shift, scale, VOCAB, TILE_N // 2
            )
            whole = out_column + TILE_N // 2 < VOCAB
            total += tl.where(whole, t2, 0.0)
            peak = tl.where(whole, tl.maximum(peak, p2), peak)
        else:
            total, peak = _finish(
                acc, exps, out_row, out_column, target, shift, scale, VOCAB, TILE_N
            )
        tl.store(sums + column_tile * count + index, total, inside)
        if not REDO:
            peak = peak * (1 / LOG2_E)
            tl.atomic_max(raised + index, peak, inside & (peak > headroom), sem="relaxed")


@triton.jit
def write_hidden_rows(
    grad_hidden: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    spread: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    pull: tl.tensor,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    target = tl.load(targets + row).to(tl.int64)
    values = tl.load(spread + row) * tl.load(mixed + row * HIDDEN + columns, inside)
    values += tl.load(pull + row) * tl.load(weight + target * HIDDEN + columns, inside)
    tl.store(grad_hidden + tl.load(positions + row) * HIDDEN + columns, values, inside)


@triton.jit(do_not_specialize=["count", "seq_len"])
def add_target_rows(
    grad_weight: tl.tensor,
    sorted_targets: tl.tensor,
    order: tl.tensor,
    hidden: tl.tensor,
    positions: tl.tensor,
    pull: tl.tensor,
    count: int,
    seq_len: int,
    stride_b: int,
    stride_s: int,
    stride_h: int,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first program of each run of equal targets sums the run: no atomics, one rounding."""
    slot = tl.program_id(0)
    target = tl.load(sorted_targets + slot)
    if tl.load(sorted_targets + slot - 1, slot > 0, -1) != target:
        columns = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)
        inside = columns < HIDDEN
        destination = grad_weight + target.to(tl.int64) * HIDDEN + columns
        total = tl.load(destination, inside).to(tl.float32)
        while tl.load(sorted_targets + slot, slot < count, -1) == target:
            token = tl.load(order + slot)
            position = tl.load(positions + token)
            source = hidden + position // seq_len * stride_b + position % seq_len * stride_s
            total += tl.load(pull + token) * tl.load(source + columns * stride_h, inside)
            slot += 1
        tl.store(destination, total, inside)


@triton.jit
def scale_unless_one(tensor: tl.tensor, factor: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    """Decides on the device, so that plain `loss.backward()` costs neither a pass nor a sync."""
    scale = tl.load(factor)
    if scale != 1.0:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(tensor + index, tl.load(tensor + index, index < size) * scale, index < size)
