"""What the kernels share: the soft cap, and the rows of `stats`.

That is one fp32 array [SUMS + parts, capacity] of a chunk's numbers per token.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)

COUNT = tl.constexpr(0)  # int32 bits; its first place holds the chunk's tokens
TARGET = tl.constexpr(1)  # int32 bits
TARGET_LOGIT = tl.constexpr(2)
RAISED = tl.constexpr(3)
SPREAD = tl.constexpr(4)
ORDER = tl.constexpr(5)  # int32 bits: the rows of zero spread, then the others from the last
ORIGIN = tl.constexpr(6)  # int32 bits: after packing, the row that each place came from
KEPT = tl.constexpr(7)  # int32 bits; its first place holds the rows in use after packing
BLEND = tl.constexpr(8)  # two rows: the first two of Slopes.blend
SUMS = tl.constexpr(10)  # and on: one row for each tile of the vocabulary


@triton.jit
def integers(stats: tl.tensor) -> tl.tensor:
    return stats.to(tl.pointer_type(tl.int32))


@triton.jit
def capped(products: tl.tensor, cap: float | None) -> tl.tensor:
    """cap * tanh(products / cap). The hardware's own tanh is too coarse for an exponent.

    A kernel whose `cap` were annotated as a bare `float` would never see None.
    """
    if cap is not None:
        products = cap - 2 * cap / (tl.exp2(products * (2 * LOG2_E / cap)) + 1)
    return products


@triton.jit
def cap_derivative(capped_products: tl.tensor, cap: float) -> tl.tensor:
    tanh = capped_products * (1 / cap)
    return 1 - tanh * tanh
