"""Chooses tokens by inverting the cumulative distribution: first a block, then a token in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.state import State

BLOCK = 2048


def draw(logits: Tensor, state: State, sampling: Sampling) -> None:
    rows, vocab_size = logits.shape
    blocks, cutoffs = triton.cdiv(vocab_size, BLOCK), sampling.cutoffs(logits)
    summaries = logits.new_empty(rows, blocks, 3, dtype=torch.float32)
    _summarise[rows, blocks](logits, cutoffs, summaries, sampling.scale, vocab_size, BLOCK)
    _choose[(rows,)](
        logits, cutoffs, summaries, state.uniforms if sampling.temperature else None,
        state.tokens, state.logprobs, state.current, state.positions, state.steps,
        sampling.scale, state.capacity, vocab_size, blocks, triton.next_power_of_2(blocks), BLOCK,
    )  # fmt: skip


@triton.jit
def _load_block(
    Logits: tl.tensor, row: tl.tensor, block: int, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(Logits + row.to(tl.int64) * V + tokens, tokens < V, other=float("-inf"))
    return logits.to(tl.float32)


@triton.jit
def _allowed(weights: tl.tensor, logits: tl.tensor, Cutoffs: tl.tensor, row: int) -> tl.tensor:
    if Cutoffs is not None:
        weights = tl.where(logits >= tl.load(Cutoffs + row), weights, 0.0)
    return weights


@triton.jit
def _summarise(
    Logits: tl.tensor, Cutoffs: tl.tensor, Summaries: tl.tensor, scale: float,
    V: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A block's highest logit, and beside that the mass of all its tokens and of those allowed."""
    row, block = tl.program_id(0), tl.program_id(1)
    logits = _load_block(Logits, row, block, V, BLOCK)
    peak = tl.maximum(tl.max(logits), -1e30)  # finite, though a bias may ban a whole block
    weights = tl.exp((logits - peak) * scale)
    Summaries += (row * tl.num_programs(1) + block) * 3
    tl.store(Summaries, peak)
    tl.store(Summaries + 1, tl.sum(weights))
    tl.store(Summaries + 2, tl.sum(_allowed(weights, logits, Cutoffs, row)))


@triton.jit
def _locate(weights: tl.tensor, target: float, SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The entry in which the running sum passes `target`, and what is left of `target` there.

    Whatever the rounding, that entry has weight.
    """
    entries, before = tl.arange(0, SIZE), tl.cumsum(weights) - weights
    first = tl.min(tl.where(weights > 0, entries, SIZE - 1))
    found = tl.max(tl.where((weights > 0) & (before <= target), entries, first))
    return found, target - tl.sum(tl.where(entries == found, before, 0.0))


@triton.jit
def _choose(
    Logits: tl.tensor, Cutoffs: tl.tensor, Summaries: tl.tensor, Uniforms: tl.tensor,
    Tokens: tl.tensor, Logprobs: tl.tensor, Current: tl.tensor, Positions: tl.tensor,
    Steps: tl.tensor, scale: float, capacity: int,
    V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, blocks = tl.program_id(0), tl.arange(0, PADDED_BLOCKS)
    step, position = tl.load(Steps + row), tl.load(Positions + row)
    slot = row.to(tl.int64) * capacity + step
    summaries = Summaries + (row * BLOCKS + blocks) * 3
    peaks = tl.load(summaries, blocks < BLOCKS, other=float("-inf"))
    peak = tl.max(peaks)
    factors = tl.exp((peaks - peak) * scale)
    mass = tl.sum(factors * tl.load(summaries + 1, blocks < BLOCKS, other=0.0))
    if Uniforms is None:
        block = tl.argmax(peaks, 0)
        logits = _load_block(Logits, row, block, V, BLOCK)
        index = tl.argmax(logits, 0)
    else:
        masses = factors * tl.load(summaries + 2, blocks < BLOCKS, other=0.0)
        block, rest = _locate(masses, tl.load(Uniforms + slot) * tl.sum(masses), PADDED_BLOCKS)
        logits = _load_block(Logits, row, block, V, BLOCK)
        weights = _allowed(tl.exp((logits - peak) * scale), logits, Cutoffs, row)
        index, _ = _locate(weights, rest, BLOCK)
    logit = tl.sum(tl.where(tl.arange(0, BLOCK) == index, logits, 0.0))
    token = tl.minimum(block * BLOCK + index, V - 1)  # even from NaNs, a token that exists
    tl.debug_barrier()  # all warps have read the counters that one of them now writes
    tl.store(Tokens + slot, token)
    tl.store(Logprobs + slot, (logit - peak) * scale - tl.log(mass))
    tl.store(Current + row, token)
    tl.store(Positions + row, position + 1)
    tl.store(Steps + row, step + 1)
