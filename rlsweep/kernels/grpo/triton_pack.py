"""The Triton kernels that move a chunk's rows with a gradient in front of those without."""

import triton
import triton.language as tl

from rlsweep.kernels.grpo.triton_stats import COUNT, KEPT, ORDER, ORIGIN, SPREAD, integers


@triton.jit(do_not_specialize=["capacity"])
def order_rows(stats: tl.tensor, capacity: int, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    count = tl.load(integers(stats) + COUNT * capacity)
    flats = 0
    for start in range(0, count, BLOCK):
        row = start + tl.arange(0, BLOCK)
        flat = (tl.load(stats + SPREAD * capacity + row, row < count, 1.0) == 0).to(tl.int32)
        before = flats + tl.cumsum(flat, 0) - flat
        place = tl.where(flat != 0, before, count - 1 - (row - before))
        tl.store(integers(stats) + ORDER * capacity + place, row, row < count)
        tl.store(integers(stats) + ORIGIN * capacity + row, row, row < count)
        flats += tl.sum(flat)
    tl.store(integers(stats) + KEPT * capacity, count - flats)
    tl.store(counts, count - flats)


@triton.jit(do_not_specialize=["capacity"])
def fill_holes(
    rows: tl.tensor,
    exps: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The nth flat row takes the nth other row from the end, where that lies behind it."""
    order = integers(stats) + ORDER * capacity
    kept = tl.load(integers(stats) + KEPT * capacity)
    flats = tl.load(integers(stats) + COUNT * capacity) - kept
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for pair in range(tl.program_id(1), tl.minimum(flats, kept), tl.num_programs(1)):
        hole, source = tl.load(order + pair), tl.load(order + flats + pair)
        if hole < source:
            _copy_row(exps, source, hole, columns, WIDTH)
            _copy_row(rows, source, hole, columns, HIDDEN)
            tl.store(integers(stats) + ORIGIN * capacity + hole, source)


@triton.jit
def _copy_row(
    matrix: tl.tensor, source: tl.tensor, hole: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> None:
    values = tl.load(matrix + source.to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(matrix + hole.to(tl.int64) * WIDTH + columns, values, columns < WIDTH)
