"""`Objective`'s per-token case in Triton, where PyTorch would take some thirty launches."""

import triton
import triton.language as tl


@triton.jit
def token_terms(
    logp: tl.tensor,
    position: tl.tensor,
    inside: tl.tensor,
    advantages: tl.tensor,
    row_weights: tl.tensor,
    old_logps: tl.tensor,
    ref_logps: tl.tensor,
    lowest_ratio: float,
    highest_ratio: float,
    beta: float,
    ADVANTAGES_PER_TOKEN: tl.constexpr,
    CORRECTS_KL: tl.constexpr,
    seq_len: int,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each token's part of the loss, its slope, whether it is clipped, and its k3."""
    row = position // seq_len
    advantage = tl.load(advantages + (position if ADVANTAGES_PER_TOKEN else row), inside, 0.0)
    old = logp
    if old_logps is not None:
        old = tl.load(old_logps + position, inside, 0.0)
    ratio = tl.exp(logp - old)
    above, below = (
        (advantage > 0) & (ratio > highest_ratio),
        (advantage < 0) & (ratio < lowest_ratio),
    )
    # Zero times an overflowed ratio would be NaN.
    is_held = (advantage >= 0) & (ratio > highest_ratio)
    term = -advantage * tl.where(is_held, highest_ratio, tl.where(below, lowest_ratio, ratio))
    slope = tl.where(above | below, 0.0, term)
    k3 = tl.zeros_like(logp)
    if ref_logps is not None:
        gap = tl.load(ref_logps + position, inside, 0.0) - logp
        # By its series near zero, where exp(gap) - 1 - gap would be all rounding.
        series = gap * gap * (1 / 2 + gap * (1 / 6 + gap * (1 / 24 + gap / 120)))
        k3 = tl.where(tl.abs(gap) < 0.1, series, tl.exp(gap) - 1 - gap)
        fall = k3 + gap  # minus the derivative of k3 by the log-prob
        if CORRECTS_KL:
            k3, fall = k3 * ratio, gap * ratio
        if beta != 0:
            term += beta * k3
            slope -= beta * fall
    weight = tl.load(row_weights + row, inside, 0.0)
    return term * weight, slope * weight, above | below, k3


@triton.jit(do_not_specialize=["size", "seq_len"])
def evaluate(
    logps: tl.tensor,
    mask: tl.tensor,
    loss: tl.tensor,
    clip_fraction: tl.tensor,
    kl: tl.tensor,
    size: int,
    advantages: tl.tensor,
    row_weights: tl.tensor,
    old_logps: tl.tensor,
    ref_logps: tl.tensor,
    lowest_ratio: float,
    highest_ratio: float,
    beta: float,
    ADVANTAGES_PER_TOKEN: tl.constexpr,
    CORRECTS_KL: tl.constexpr,
    seq_len: int,
    BLOCK: tl.constexpr,
) -> None:
    """One program, so that the sums are the same on every run."""
    terms, k3s = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    clips, tokens = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, size, BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < size
        counted = tl.load(mask + position, inside, 0) != 0
        term, _, clipped, k3 = token_terms(
            tl.load(logps + position, inside, 0.0), position, inside, advantages, row_weights,
            old_logps, ref_logps, lowest_ratio, highest_ratio, beta,
            ADVANTAGES_PER_TOKEN, CORRECTS_KL, seq_len,
        )  # fmt: skip
        terms += tl.where(counted, term, 0.0)
        k3s += tl.where(counted, k3, 0.0)
        clips += (counted & clipped).to(tl.int32)
        tokens += counted.to(tl.int32)
    total = tl.maximum(tl.sum(tokens), 1).to(tl.float32)
    tl.store(loss, tl.sum(terms))
    tl.store(clip_fraction, tl.sum(clips) / total)
    tl.store(kl, tl.sum(k3s) / total)
