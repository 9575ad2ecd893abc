"""The forward GEMM: persistent, with an epilogue that exponentiates and sums the logits."""

import triton
import triton.language as tl

from rlsweep.kernels.grpo.triton_stats import COUNT, RAISED, SUMS, TARGET, TARGET_LOGIT, integers

LOG2_E = tl.constexpr(1.4426950408889634)
# The passes. The first marks rows whose exps grew too large. Only if there are any, the second
# raises their shifts to their maxima and the third repeats the first; else both return at once.
TRY, RAISE, REDO = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
PASSES = (TRY.value, RAISE.value, REDO.value)


@triton.jit(do_not_specialize=["capacity"])
def exp_gemm(
    rows: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    exps: tl.tensor_descriptor,
    stats: tl.tensor,
    capacity: int,
    scale: float,
    headroom: float,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PROGRAMS: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    HALF: tl.constexpr = TILE_N // 2
    count = tl.load(integers(stats) + COUNT * capacity)
    raised = stats + RAISED * capacity
    row_tiles = tl.cdiv(count, TILE_M)
    tiles = row_tiles * tl.cdiv(VOCAB, TILE_N)
    if PASS != TRY:
        highest = tl.zeros((2048,), tl.float32)
        for start in range(0, count, 2048):
            listed = start + tl.arange(0, 2048)
            highest = tl.maximum(highest, tl.load(raised + listed, listed < count, 0.0))
        tiles = tl.where(tl.max(highest) > 0, tiles, 0)

    # The epilogue counts tiles for itself, which lets the next tile's loads overlap it.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
        # Rows vary fastest: they stay in L2 while the weight streams through once.
        first_row, first_column = tile % row_tiles * TILE_M, tile // row_tiles * TILE_N
        # Loaded ahead, so that the epilogue does not wait for memory.
        tokens = first_row + tl.arange(0, TILE_M)
        target = tl.load(integers(stats) + TARGET * capacity + tokens, tokens < count, 0)
        shift = tl.load(stats + TARGET_LOGIT * capacity + tokens, tokens < count, 0.0)
        if PASS == REDO:
            shift += tl.load(raised + tokens, tokens < count, 0.0)
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for k in range(tl.cdiv(HIDDEN, TILE_K)):
            left = rows.load([first_row, k * TILE_K])
            right = weight.load([first_column, k * TILE_K])
            acc = tl.dot(left, right.T, acc)

        finished += PROGRAMS
        row, column_tile = finished % row_tiles * TILE_M, finished // row_tiles
        column = column_tile * TILE_N
        index = row + tl.arange(0, TILE_M)
        inside = index < count
        if PASS == RAISE:
            real = tl.arange(0, TILE_N)[None, :] < VOCAB - column
            peak = tl.max(tl.where(real, acc, float("-inf")), 1) * scale - shift
            tl.atomic_max(raised + index, peak, inside & (peak > headroom), sem="relaxed")
        else:
            # In halves, a tile takes little enough shared memory for a fourth stage of loads.
            first, second = tl.split(tl.permute(tl.reshape(acc, (TILE_M, 2, HALF)), (0, 2, 1)))
            total = _exponentiate(first, exps, row, column, target, shift, scale, VOCAB, HALF)
            column += HALF
            rest = _exponentiate(second, exps, row, column, target, shift, scale, VOCAB, HALF)
            total += tl.where(column < VOCAB, rest, 0.0)
            tl.store(stats + (SUMS + column_tile) * capacity + index, total, inside)
            if PASS == TRY:
                tl.store(raised + index, 1.0, inside & (total > tl.exp(headroom)))


@triton.jit
def _exponentiate(
    products: tl.tensor,
    exps: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    target: tl.tensor,
    shift: tl.tensor,
    scale: float,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Stores a block of exps, and returns its rows' sums."""
    columns = tl.arange(0, WIDTH)[None, :]
    keep = columns != (target - column)[:, None]
    if VOCAB % WIDTH != 0:
        keep &= columns < VOCAB - column
    exponents = products * (scale * LOG2_E) - (shift * LOG2_E)[:, None]
    exponents = tl.where(keep, exponents, float("-inf"))
    values = tl.exp2(exponents)
    if exps is not None:
        exps.store([row, column], values.to(exps.dtype))
    return tl.sum(values, 1)
