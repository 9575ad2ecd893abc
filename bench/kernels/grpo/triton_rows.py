"""The Triton kernels that work on rows, around the GEMMs; `triton_ops` launches them."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["size", "seq_len"])
def split_positions(
    mask: tl.tensor,
    movers: tl.tensor,
    found: tl.tensor,
    size: int,
    seq_len: int,
    BLOCK: tl.constexpr,
) -> None:
    """Program 0 lists the live places in `found[0]` and program 1 the idle; each count is last."""
    listed = found + tl.program_id(0).to(tl.int64) * (size + 1)
    count = 0
    for start in range(0, size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        moves = tl.full((BLOCK,), True, tl.int1)
        if movers is not None:
            moves = tl.load(movers + index // seq_len, index < size, 0.0) != 0
        chosen = (tl.load(mask + index, index < size, 0) != 0) & (moves == (tl.program_id(0) == 0))
        ones = chosen.to(tl.int32)
        tl.store(listed + count + tl.cumsum(ones, 0) - 1, index, chosen)
        count += tl.sum(ones)
    tl.store(listed + size, count)


# debug=True keeps the assertion: a bad token id must not become a stray write later.
@triton.jit(debug=True, do_not_specialize=["seq_len"])
def gather(
    hidden: tl.tensor,
    weight: tl.tensor,
    token_ids: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,
    targets: tl.tensor,
    logits: tl.tensor,
    raised: tl.tensor,
    scale: float,
    seq_len: int,
    hidden_stride_b: int,
    hidden_stride_s: int,
    hidden_stride_h: int,
    ids_stride_b: int,
    ids_stride_s: int,
    VOCAB: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    b, s = position // seq_len, position % seq_len
    target = tl.load(token_ids + b * ids_stride_b + s * ids_stride_s).to(tl.int64)
    tl.device_assert((target >= 0) & (target < VOCAB), "token id outside the vocabulary")
    source = hidden + b * hidden_stride_b + s * hidden_stride_s
    products = tl.zeros((BLOCK,), tl.float32)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        values = tl.load(source + columns.to(tl.int64) * hidden_stride_h, inside, 0.0)
        tl.store(rows + row * HIDDEN + columns, values, inside)
        target_row = tl.load(weight + target * HIDDEN + columns, inside, 0.0)
        products += values.to(tl.float32) * target_row.to(tl.float32)
    tl.store(targets + row, target.to(tl.int32))
    tl.store(logits + row, tl.sum(products) * scale)
    tl.store(raised + row, 0.0)


@triton.jit(do_not_specialize=["count", "parts", "seq_len"])
def weigh_rows(
    rows: tl.tensor,
    logps: tl.tensor,
    slopes: tl.tensor,
    factors: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    raised: tl.tensor,
    count: int,
    parts: int,
    scale: float,
    given_slopes: tl.tensor,
    advantages: tl.tensor,
    row_weights: tl.tensor,
    old_logps: tl.tensor,
    ref_logps: tl.tensor,
    lowest_ratio: float,
    highest_ratio: float,
    beta: float,
    seq_len: int,
    HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    inside = index < count
    position = tl.load(positions + index, inside, 0)
    logp, miss, total = _softmax_of(sums, raised, index, count, parts, BLOCK)
    if given_slopes is not None:
        slope = tl.load(given_slopes + position)
    else:  # as Objective.derivative_at
        advantage = tl.load(advantages + position // seq_len)
        slope = -advantage
        if old_logps is not None:
            ratio = tl.exp(logp - tl.load(old_logps + position))
            clipped = tl.where(advantage > 0, ratio > highest_ratio, ratio < lowest_ratio)
            slope = tl.where(clipped | (advantage == 0), 0.0, slope * ratio)
        if ref_logps is not None:
            slope -= beta * (tl.exp(tl.load(ref_logps + position) - logp) - 1)
        slope *= tl.load(row_weights + position // seq_len)
    spread = -scale * slope / total
    tl.store(logps + position, logp, inside)
    tl.store(slopes + position, slope, inside)
    tl.store(factors + index, spread, inside)
    tl.store(factors + count + index, scale * slope * miss, inside)
    for start in tl.static_range(0, HIDDEN, BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :]
        place, present = (
            rows + index[:, None] * HIDDEN + columns,
            inside[:, None] & (columns < HIDDEN),
        )
        tl.store(place, tl.load(place, present) * spread[:, None], present)


@triton.jit(do_not_specialize=["count", "parts"])
def write_logps(
    logps: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    raised: tl.tensor,
    count: int,
    parts: int,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    logp, _, _ = _softmax_of(sums, raised, index, count, parts, BLOCK)
    tl.store(logps + tl.load(positions + index, index < count), logp, index < count)


@triton.jit
def _softmax_of(
    sums: tl.tensor,
    raised: tl.tensor,
    index: tl.tensor,
    count: int,
    parts: int,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The target's log-prob, 1 - its probability, and the sum of exps."""
    inside = index < count
    others = tl.zeros(index.shape, tl.float32)
    for start in range(0, parts, BLOCK):
        part = (start + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
        others += tl.sum(tl.load(sums + part * count + index, (part < parts) & inside, 0.0), 0)
    lift = tl.load(raised + index, inside, 0.0)
    total = others + tl.exp(-lift)
    miss = others / total
    # log(1 - miss) by its series for confident tokens, where `total` has lost the digits.
    logp = tl.where(miss < 2e-3, -miss * (1 + miss / 2), -lift - tl.log(total))
    return logp, miss, total


@triton.jit(do_not_specialize_on_alignment=["pull"])
def write_hidden_rows(
    grad_hidden: tl.tensor,
    positions: tl.tensor,
    mixed: tl.tensor,
    spread: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    pull: tl.tensor,
    PARTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    target = tl.load(targets + row).to(tl.int64)
    values = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):
        values += tl.load(mixed + (part * tl.num_programs(0) + row) * HIDDEN + columns, inside)
    values *= tl.load(spread + row)
    values += tl.load(pull + row) * tl.load(weight + target * HIDDEN + columns, inside)
    tl.store(grad_hidden + tl.load(positions + row) * HIDDEN + columns, values, inside)


@triton.jit(do_not_specialize=["count", "seq_len"])
def add_target_rows(
    grad_weight: tl.tensor,
    sorted_targets: tl.tensor,
    order: tl.tensor,
    hidden: tl.tensor,
    positions: tl.tensor,
    pull: tl.tensor,
    count: int,
    seq_len: int,
    stride_b: int,
    stride_s: int,
    stride_h: int,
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
            token = tl.load(order + slot)
            position = tl.load(positions + token)
            source = hidden + position // seq_len * stride_b + position % seq_len * stride_s
            total += tl.load(pull + token) * tl.load(source + columns * stride_h, inside)
            slot += 1
        tl.store(destination, total, inside)


@triton.jit
def scale_unless_one(tensor: tl.tensor, factor: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    """Decides on the device, so that plain `loss.backward()` costs neither a pass nor a sync."""
    scale = tl.load(factor)
    if scale != 1.0:
        for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
            index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            tl.store(tensor + index, tl.load(tensor + index, index < size) * scale, index < size)
