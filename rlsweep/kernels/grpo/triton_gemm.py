"""The forward GEMM: persistent, with an epilogue that exponentiates and sums the logits."""

import triton
import triton.language as tl

from rlsweep.kernels.grpo.triton_stats import (
    BLEND,
    COUNT,
    LOG2_E,
    RAISED,
    SUMS,
    TARGET,
    TARGET_LOGIT,
    cap_derivative,
    capped,
    integers,
)
from rlsweep.kernels.grpo.workspace import LINE_VALUES

# The passes. The first marks rows whose exps grew too large. Only if there are any, the second
# raises their shifts to their maxima and the third repeats the first; else both return at once.
TRY, RAISE, REDO = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# One pass is enough where the lifts are known, or where no exps are kept.
LIFTED, SCORE = tl.constexpr(3), tl.constexpr(4)
LINE = tl.constexpr(LINE_VALUES)
# Both are finite, so that an exp of zero times its exponent is zero, even in a tile of no others.
NO_PRODUCT, LOWEST_PEAK = tl.constexpr(-1e30), tl.constexpr(-1e20)


@triton.jit(do_not_specialize=["capacity"])
def exp_gemm(
    rows: tl.tensor_descriptor | tl.tensor,
    weight: tl.tensor_descriptor | tl.tensor,
    exps: tl.tensor_descriptor | tl.tensor,
    bias: tl.tensor,
    peaks: tl.tensor,
    moments: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    scale: float,
    cap: float | None,
    headroom: float,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PROGRAMS: tl.constexpr,
    TMA: tl.constexpr,
    BLENDS: tl.constexpr,
    PASS: tl.constexpr,
) -> None:
    """The first three are descriptors with `TMA`, and else pointers.

    A GPU without TMA would turn descriptors into scalar loads, as it cannot see their strides.
    """
    HALF: tl.constexpr = TILE_N // 2
    count = tl.load(integers(stats) + COUNT * capacity)
    raised = stats + RAISED * capacity
    row_tiles = tl.cdiv(count, TILE_M)
    tiles = row_tiles * tl.cdiv(VOCAB, TILE_N)
    if (PASS == RAISE) | (PASS == REDO):
        highest = tl.zeros((2048,), tl.float32)
        for start in range(0, count, 2048):
            listed = start + tl.arange(0, 2048)
            highest = tl.maximum(highest, tl.load(raised + listed, listed < count, 0.0))
        tiles = tl.where(tl.max(highest) > 0, tiles, 0)

    # The epilogue counts tiles for itself, which lets the next tile's loads overlap it.
    finished = tl.program_id(0) - PROGRAMS
    # With pointers it does not overlap, and so can take the loads' shared memory.
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=TMA):
        # Rows vary fastest: they stay in L2 while the weight streams through once.
        first_row, first_column = tile % row_tiles * TILE_M, tile // row_tiles * TILE_N
        # Loaded ahead, so that the epilogue does not wait for memory.
        tokens = first_row + tl.arange(0, TILE_M)
        target = tl.load(integers(stats) + TARGET * capacity + tokens, tokens < count, 0)
        shift = tl.load(stats + TARGET_LOGIT * capacity + tokens, tokens < count, 0.0)
        if (PASS == REDO) | (PASS == LIFTED):
            shift += tl.load(raised + tokens, tokens < count, 0.0)
        acc = tl.zeros((TILE_M, TILE_N), tl.float32)
        for k in range(tl.cdiv(HIDDEN, TILE_K)):
            if TMA:
                left = rows.load([first_row, k * TILE_K])
                right = weight.load([first_column, k * TILE_K])
            else:
                left = _load_tile(rows, first_row, count, k * TILE_K, HIDDEN, TILE_M, TILE_K)
                right = _load_tile(weight, first_column, VOCAB, k * TILE_K, HIDDEN, TILE_N, TILE_K)
            acc = tl.dot(left, right.T, acc)

        finished += PROGRAMS
        row, column_tile = finished % row_tiles * TILE_M, finished // row_tiles
        column = column_tile * TILE_N
        index = row + tl.arange(0, TILE_M)
        inside = index < count
        if bias is not None:
            ids = column + tl.arange(0, TILE_N)
            acc += tl.load(bias + ids, ids < VOCAB, 0.0).to(tl.float32)[None, :]
        acc = capped(acc, cap)
        if PASS == RAISE:
            real = tl.arange(0, TILE_N)[None, :] < VOCAB - column
            peak = tl.max(tl.where(real, acc, float("-inf")), 1) * scale - shift
            tl.atomic_max(raised + index, peak, inside & (peak > headroom), sem="relaxed")
        elif PASS == SCORE:
            # Each tile is summed below its own peak, so nothing can overflow.
            acc = tl.where(_are_others(column, target, VOCAB, TILE_N), acc, NO_PRODUCT)
            peak = tl.maximum(tl.max(acc, 1), LOWEST_PEAK) * (scale * LOG2_E)
            exponents = acc * (scale * LOG2_E) - peak[:, None]
            values, place = tl.exp2(exponents), column_tile * capacity + index
            tl.store(stats + SUMS * capacity + place, tl.sum(values, 1), inside)
            tl.store(peaks + place, peak * (1 / LOG2_E) - shift, inside)
            if moments is not None:
                tl.store(moments + place, tl.sum(values * exponents, 1) * (1 / LOG2_E), inside)
        else:
            blend = stats + BLEND * capacity + index if BLENDS else None
            # In halves, a tile takes little enough shared memory for a fourth stage of loads.
            first, second = tl.split(tl.permute(tl.reshape(acc, (TILE_M, 2, HALF)), (0, 2, 1)))
            total, moment = _exponentiate(
                first, exps, row, column, inside, target, shift, blend,
                capacity, scale, cap, VOCAB, HALF, TMA,
            )  # fmt: skip
            column += HALF
            rest, rest_moment = _exponentiate(
                second, exps, row, column, inside, target, shift, blend,
                capacity, scale, cap, VOCAB, HALF, TMA,
            )  # fmt: skip
            total += tl.where(column < VOCAB, rest, 0.0)
            tl.store(stats + (SUMS + column_tile) * capacity + index, total, inside)
            if moments is not None:
                moment += tl.where(column < VOCAB, rest_moment, 0.0)
                tl.store(moments + column_tile * capacity + index, moment * (1 / LOG2_E), inside)
            if PASS == TRY:
                tl.store(raised + index, 1.0, inside & (total > tl.exp(headroom)))


@triton.jit
def _load_tile(
    matrix: tl.tensor,
    first: tl.tensor,
    height: tl.tensor,
    start: tl.tensor,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Rows past the end repeat the last one, which is cheaper than a mask."""
    offsets = tl.minimum(tl.arange(0, ROWS), height - 1 - first)[:, None] * HIDDEN
    depths = tl.arange(0, DEPTH)[None, :]
    places = matrix + (tl.cast(first, tl.int64) * HIDDEN + start) + (offsets + depths)
    if HIDDEN % DEPTH == 0:
        return tl.load(places)
    else:
        return tl.load(places, depths < HIDDEN - start, 0.0)


@triton.jit
def _are_others(
    column: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Whether each place of a block is a token of the vocabulary other than its row's target."""
    columns = tl.arange(0, WIDTH)[None, :]
    keep = columns != (target - column)[:, None]
    if VOCAB % WIDTH != 0:
        keep &= columns < VOCAB - column
    return keep


@triton.jit
def _exponentiate(
    products: tl.tensor,
    exps: tl.tensor_descriptor | tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    target: tl.tensor,
    shift: tl.tensor,
    blend: tl.tensor,
    capacity: int,
    scale: float,
    cap: float | None,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Stores a block of exps, and returns its rows' sums of exps, and of exps times exponents."""
    keep = _are_others(column, target, VOCAB, WIDTH)
    exponents = products * (scale * LOG2_E) - (shift * LOG2_E)[:, None]
    values = tl.exp2(tl.where(keep, exponents, float("-inf")))
    stored = values
    if blend is not None:
        linear = tl.load(blend + capacity, inside, 0.0) * (1 / LOG2_E)
        stored *= tl.load(blend, inside, 0.0)[:, None] + linear[:, None] * exponents
    if cap is not None:
        stored *= cap_derivative(products, cap)
    if TMA:
        exps.store([row, column], stored.to(exps.dtype))
    else:
        PITCH: tl.constexpr = (VOCAB + LINE - 1) // LINE * LINE
        columns = tl.arange(0, WIDTH)[None, :]
        offsets = tl.arange(0, inside.shape[0])[:, None] * PITCH + columns
        places = exps + (tl.cast(row, tl.int64) * PITCH + column) + offsets
        room = tl.cast(PITCH, tl.int32) - column  # Triton 3.8's interpreter needs the cast.
        tl.store(places, stored, inside[:, None] & (columns < room))
    return tl.sum(values, 1), tl.sum(values * tl.maximum(exponents, NO_PRODUCT), 1)
