"""Top-p without sorting: the cutoff's bits are found four at a time, in a pass over the scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048
DIGITS = tl.constexpr(16)
PASSES = {torch.bfloat16: 4, torch.float16: 5}  # for the bits that they use of an fp32


def nucleus(scores: Tensor, scale: float, top_p: float) -> Tensor:
    """Each row's highest cutoff at which the scores that reach it have `top_p` of the mass."""
    rows, vocab_size = scores.shape
    blocks, peaks = triton.cdiv(vocab_size, BLOCK), scores.amax(1)
    masses = scores.new_empty(rows, blocks, DIGITS.value, dtype=torch.float32)
    ranks, cutoffs = scores.new_zeros(rows, dtype=torch.int64), masses.new_empty(rows)
    for shift in range(28, -1, -4)[: PASSES.get(scores.dtype)]:
        _weigh[rows, blocks](
            scores, peaks, ranks, masses, scale, shift, vocab_size, BLOCK, num_warps=1
        )
        _narrow[(rows,)](
            masses, ranks, cutoffs, top_p, shift, blocks, triton.next_power_of_2(blocks)
        )
    return cutoffs


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """The fp32 number of this rank among all 2**32 of them, from the lowest up."""
    bits = (rank - 2**31).to(tl.int32)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["shift"])
def _weigh(
    Scores: tl.tensor, Peaks: tl.tensor, Ranks: tl.tensor, Masses: tl.tensor, scale: float,
    shift: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A block's mass at or above the cutoff that each digit would give; for digit 0, all of it."""
    row, block = tl.program_id(0), tl.program_id(1)
    tokens, digits = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DIGITS)
    scores = tl.load(Scores + row.to(tl.int64) * V + tokens, tokens < V, other=float("-inf"))
    scores, rank = scores.to(tl.float32), tl.load(Ranks + row)
    weights = tl.exp((scores - tl.load(Peaks + row).to(tl.float32)) * scale)
    masses, unit = tl.zeros((DIGITS,), tl.float32) + tl.sum(weights), 1 << shift.to(tl.int64)
    for digit in tl.static_range(1, DIGITS):
        mass = tl.sum(tl.where(scores >= _float_at(rank + digit * unit), weights, 0.0))
        masses = tl.where(digits == digit, mass, masses)
    tl.store(Masses + (row * tl.num_programs(1) + block) * DIGITS + digits, masses)


@triton.jit(do_not_specialize=["shift"])
def _narrow(
    Masses: tl.tensor, Ranks: tl.tensor, Cutoffs: tl.tensor, top_p: float, shift: int,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    row, digits = tl.program_id(0), tl.arange(0, DIGITS)
    blocks = tl.arange(0, PADDED_BLOCKS)[:, None]
    places = (row * BLOCKS + blocks) * DIGITS + digits[None, :]
    masses = tl.sum(tl.load(Masses + places, blocks < BLOCKS, other=0.0), 0)
    digit = tl.max(tl.where((masses >= top_p * tl.max(masses)) & (masses > 0), digits, 0))
    rank = tl.load(Ranks + row) + (digit.to(tl.int64) << shift)
    tl.debug_barrier()  # all warps have read the rank that one of them now writes
    tl.store(Ranks + row, rank)
    tl.store(Cutoffs + row, _float_at(rank))
