"""The rows of `stats`: one fp32 array [SUMS + parts, capacity] of a chunk's numbers per token."""

import triton
import triton.language as tl

COUNT = tl.constexpr(0)  # int32 bits; its first place holds the chunk's tokens
TARGET = tl.constexpr(1)  # int32 bits
TARGET_LOGIT = tl.constexpr(2)
RAISED = tl.constexpr(3)
SPREAD = tl.constexpr(4)
ORDER = tl.constexpr(5)  # int32 bits: the rows of zero spread, then the others from the last
ORIGIN = tl.constexpr(6)  # int32 bits: after packing, the row that each place came from
KEPT = tl.constexpr(7)  # int32 bits; its first place holds the rows in use after packing
SUMS = tl.constexpr(8)  # and on: one row for each tile of the vocabulary


@triton.jit
def integers(stats: tl.tensor) -> tl.tensor:
    return stats.to(tl.pointer_type(tl.int32))
