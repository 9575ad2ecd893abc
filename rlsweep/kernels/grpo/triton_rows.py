"""The Triton kernels that work on rows, after and around the GEMMs."""

import triton
import triton.language as tl

from rlsweep.kernels.grpo.triton_objective import token_terms
from rlsweep.kernels.grpo.triton_stats import (
    COUNT,
    ORIGIN,
    RAISED,
    SPREAD,
    SUMS,
    TARGET,
    TARGET_LOGIT,
    cap_derivative,
    integers,
)


@triton.jit(do_not_specialize=["capacity", "seq_len"])
def weigh_rows(
    positions: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    rows: tl.tensor,
    logps: tl.tensor,
    slopes: tl.tensor,
    pulls: tl.tensor,
    scale: float,
    cap: float | None,
    given_misses: tl.tensor,
    given_slopes: tl.tensor,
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
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inside = index < tl.load(integers(stats) + COUNT * capacity)
    position = tl.load(positions + index, inside, 0)
    others = tl.zeros((TOKENS,), tl.float32)
    for first in range(0, PARTS, BLOCK):
        part = first + tl.arange(0, BLOCK)[:, None]
        sums = tl.load(stats + (part + SUMS) * capacity + index, (part < PARTS) & inside, 0.0)
        others += tl.sum(sums, 0)
    logp, miss, total = _softmax_of(others, tl.load(stats + RAISED * capacity + index, inside, 0.0))
    if given_misses is not None:
        miss = tl.load(given_misses + position)
    if cap is not None:
        target_logit = tl.load(stats + TARGET_LOGIT * capacity + index, inside, 0.0)
        miss *= cap_derivative(target_logit / scale, cap)
    if given_slopes is not None:
        slope = tl.load(given_slopes + position)
    else:
        _, slope, _, _ = token_terms(
            logp, position, inside, advantages, row_weights,
            old_logps, ref_logps, lowest_ratio, highest_ratio, beta,
            ADVANTAGES_PER_TOKEN, CORRECTS_KL, seq_len,
        )  # fmt: skip
    spread = -scale * slope / total
    tl.store(logps + position, logp, inside)
    tl.store(slopes + position, slope, inside)
    tl.store(stats + SPREAD * capacity + index, spread, inside)
    tl.store(pulls + position, scale * slope * miss, inside)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        place = rows + index[:, None] * HIDDEN + columns
        present = inside[:, None] & (columns < HIDDEN)
        tl.store(place, tl.load(place, present) * spread[:, None], present)


@triton.jit(do_not_specialize=["capacity"])
def write_scores(
    positions: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    peaks: tl.tensor,
    moments: tl.tensor,
    logps: tl.tensor,
    lifts: tl.tensor,
    entropy: tl.tensor,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Joins the tiles as an online softmax does. Without `peaks`, all have their row's shift."""
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inside = index < tl.load(integers(stats) + COUNT * capacity)
    lift, others = tl.zeros((TOKENS,), tl.float32), tl.zeros((TOKENS,), tl.float32)
    moment = tl.zeros((TOKENS,), tl.float32)
    for start in range(0, PARTS, BLOCK):
        part = start + tl.arange(0, BLOCK)[:, None]
        place, present = part * capacity + index, (part < PARTS) & inside
        if peaks is None:
            peak = tl.load(stats + RAISED * capacity + index[None, :], inside[None, :], 0.0)
        else:
            peak = tl.load(peaks + place, present, 0.0)
        sums = tl.load(stats + SUMS * capacity + place, present, 0.0)
        drop = tl.minimum(lift - tl.max(peak, 0), 0.0)
        lift -= drop
        peak -= lift[None, :]
        if entropy is not None:
            own = tl.load(moments + place, present, 0.0) + sums * peak
            moment = (moment + others * drop) * tl.exp(drop) + tl.sum(own * tl.exp(peak), 0)
        others = others * tl.exp(drop) + tl.sum(sums * tl.exp(peak), 0)

    logp, _, total = _softmax_of(others, lift)
    position = tl.load(positions + index, inside, 0)
    tl.store(logps + position, logp, inside)
    if lifts is not None:
        tl.store(lifts + position, lift, inside)
    if entropy is not None:
        mean_exponent = (moment - lift * tl.exp(-lift)) / total
        tl.store(entropy + position, -logp - lift - mean_exponent, inside)


@triton.jit
def _softmax_of(others: tl.tensor, lift: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The target's log-prob, 1 - its probability, and the sum of exps."""
    total = others + tl.exp(-lift)
    miss = others / total
    # log(1 - miss) by its series for confident tokens, where `total` has lost the digits.
    logp = tl.where(miss < 2e-3, -miss * (1 + miss / 2), -lift - tl.log(total))
    return logp, miss, total


@triton.jit(do_not_specialize=["capacity"])
def write_hidden_rows(
    positions: tl.tensor,
    stats: tl.tensor,
    capacity: int,
    lead: tl.tensor,
    mixed: tl.tensor,
    weight: tl.tensor,
    pulls: tl.tensor,
    grad_hidden: tl.tensor,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`lead` and the parts of `mixed` sum to exps @ weight. There is a `lead` after packing."""
    slot = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    row, values = slot, tl.zeros((BLOCK,), tl.float32)
    if lead is not None:
        row = tl.load(integers(stats) + ORIGIN * capacity + slot).to(tl.int64)
        values += tl.load(lead + slot * HIDDEN + columns, inside)
    for part in tl.static_range(PARTS):
        values += tl.load(mixed + (part * tl.num_programs(0) + slot) * HIDDEN + columns, inside)
    values *= tl.load(stats + SPREAD * capacity + row)
    position = tl.load(positions + row)
    target = tl.load(integers(stats) + TARGET * capacity + row).to(tl.int64)
    values += tl.load(pulls + position) * tl.load(weight + target * HIDDEN + columns, inside)
    tl.store(grad_hidden + position * HIDDEN + columns, values, inside)


@triton.jit(do_not_specialize=["count", "seq_len"])
def add_target_rows(
    grad_weight: tl.tensor,
    sorted_targets: tl.tensor,
    order: tl.tensor,
    hidden: tl.tensor,
    positions: tl.tensor,
    pulls: tl.tensor,
    count: int,
    seq_len: int,
    stride_b: tl.int64,
    stride_s: tl.int64,
    stride_h: tl.int64,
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
            position = tl.load(positions + tl.load(order + slot))
            source = hidden + position // seq_len * stride_b + position % seq_len * stride_s
            total += tl.load(pulls + position) * tl.load(source + columns * stride_h, inside)
            slot += 1
        tl.store(destination, total, inside)


@triton.jit
def scale_unless_one(
    tensor: tl.tensor, factor: tl.tensor, size: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Decides on the device, so that plain `loss.backward()` costs neither a pass nor a sync."""
    scale = tl.load(factor)
    if scale != 1.0:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(tensor + index, tl.load(tensor + index, index < size) * scale, index < size)
