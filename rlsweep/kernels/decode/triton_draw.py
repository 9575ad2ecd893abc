"""Chooses tokens by inverting the cumulative distribution: first a block, then a token in it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode import completions as states
from rlsweep.kernels.decode.completions import Completions, Slots
from rlsweep.kernels.decode.sampling import Sampling
from rlsweep.kernels.decode.triton_nucleus import nucleus
from rlsweep.kernels.triton_overlap import await_earlier_kernels, overlap_options

BLOCK = 2048
ENDED, FAILED = tl.constexpr(states.ENDED), tl.constexpr(states.FAILED)


def draw(logits: Tensor, slots: Slots, completions: Completions, sampling: Sampling) -> None:
    rows, vocab_size = logits.shape
    blocks, overlap = triton.cdiv(vocab_size, BLOCK), overlap_options(logits.device)

    def summarise(values: Tensor, cutoffs: Tensor | None) -> Tensor:
        summaries = values.new_empty(rows, blocks, 3, dtype=torch.float32)
        _summarise[rows, blocks](
            values, cutoffs, summaries, sampling.scale, vocab_size, BLOCK, num_warps=2, **overlap
        )
        return summaries

    scores = sampling.scores(logits, completions.history, slots.rows)
    cutoffs = sampling.cutoffs(scores, nucleus)
    unpenalised = (None, None) if scores is logits else (logits, summarise(logits, None))
    eos_ids = completions.eos_ids
    _choose[(rows,)](
        scores, cutoffs, summarise(scores, cutoffs), *unpenalised, *slots, completions.uniforms,
        completions.history, completions.logprobs, completions.lengths, completions.limits,
        completions.states, eos_ids, sampling.scale, completions.start, completions.max_steps,
        len(eos_ids), max(32, triton.next_power_of_2(len(eos_ids))), vocab_size, blocks,
        triton.next_power_of_2(blocks), BLOCK, **overlap,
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
    V: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A block's highest logit, and beside that the mass of all its tokens and of those allowed."""
    await_earlier_kernels(OVERLAP)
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
def _combine(
    Summaries: tl.tensor, slot: int, scale: float, BLOCKS: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The blocks' peaks, the row's peak, and beside that its mass and each block's allowed mass."""
    blocks = tl.arange(0, PADDED)
    Summaries += (slot * BLOCKS + blocks) * 3
    peaks = tl.load(Summaries, blocks < BLOCKS, other=float("-inf"))
    peak = tl.max(peaks)
    factors = tl.exp((peaks - peak) * scale)
    mass = tl.sum(factors * tl.load(Summaries + 1, blocks < BLOCKS, other=0.0))
    return peaks, peak, mass, factors * tl.load(Summaries + 2, blocks < BLOCKS, other=0.0)


@triton.jit(do_not_specialize=["start", "max_steps", "eos_count"])
def _choose(
    Scores: tl.tensor, Cutoffs: tl.tensor, Summaries: tl.tensor, Logits: tl.tensor,
    LogitSummaries: tl.tensor, Rows: tl.tensor, Current: tl.tensor, Positions: tl.tensor,
    Uniforms: tl.tensor, History: tl.tensor, Logprobs: tl.tensor, Lengths: tl.tensor,
    Limits: tl.tensor, States: tl.tensor, EosIds: tl.tensor,
    scale: float, start: int, max_steps: int, eos_count: int, PADDED_EOS: tl.constexpr,
    V: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`Logits` is given where a penalty has made the scores differ from them."""
    # These are read before the wait: they were written before the step's first kernel.
    slot, each = tl.program_id(0), tl.arange(0, PADDED_EOS)
    row, position = tl.load(Rows + slot), tl.load(Positions + slot)
    step, limit = tl.load(Lengths + row), tl.load(Limits + row)
    eos_ids = tl.load(EosIds + each, each < eos_count, other=-1)
    if Uniforms is not None:
        uniform = tl.load(Uniforms + row * max_steps + step, position >= 0, other=0.0)
    await_earlier_kernels(OVERLAP)
    if position >= 0:
        peaks, peak, mass, masses = _combine(Summaries, slot, scale, BLOCKS, PADDED_BLOCKS)
        if Uniforms is None:
            block = tl.argmax(peaks, 0)
            scores = _load_block(Scores, slot, block, V, BLOCK)
            index = tl.argmax(scores, 0)
        else:
            block, rest = _locate(masses, uniform * tl.sum(masses), PADDED_BLOCKS)
            scores = _load_block(Scores, slot, block, V, BLOCK)
            weights = _allowed(tl.exp((scores - peak) * scale), scores, Cutoffs, slot)
            index, _ = _locate(weights, rest, BLOCK)
        token = tl.minimum(block * BLOCK + index, V - 1)  # even from NaNs, a token that exists
        if Logits is None:
            logit = tl.sum(tl.where(tl.arange(0, BLOCK) == index, scores, 0.0))
        else:
            logit = tl.load(Logits + slot.to(tl.int64) * V + token).to(tl.float32)
            _peaks, peak, mass, _masses = _combine(
                LogitSummaries, slot, scale, BLOCKS, PADDED_BLOCKS
            )
        logprob = (logit - peak) * scale - tl.log(mass)
        is_last = (tl.max((eos_ids == token).to(tl.int32)) > 0) | (step + 1 >= limit)
        has_failed = logprob != logprob
        tl.debug_barrier()  # all warps have read the counters that one of them now writes
        tl.store(History + row * (start + max_steps) + start + step, token)
        tl.store(Logprobs + row * max_steps + step, logprob)
        tl.store(Lengths + row, step + 1)
        tl.store(States + row, tl.where(has_failed, FAILED, ENDED), is_last | has_failed)
        tl.store(Current + slot, token)
        tl.store(Positions + slot, tl.where(is_last | has_failed, -1, position + 1))
