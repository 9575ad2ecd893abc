"""One program's pass over a run of keys and values, with a running softmax.

Its result is each query's highest score, and beside that its keys' mass and its weighted sum of
values. Scores are in powers of two.
"""

import triton
import triton.language as tl

from rlsweep.kernels.decode.triton_heads import PAGE, page_at

LOWEST = tl.constexpr(-1e30)  # a score below all others; unlike -inf, it can be subtracted


@triton.jit
def split_keys(begin: int, end: int, BLOCK_KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's share of the places from `begin` to `end`. No block spans two pages."""
    begin = begin // BLOCK_KEYS * BLOCK_KEYS
    span = tl.cdiv(tl.maximum(end - begin, 0), tl.num_programs(2) * BLOCK_KEYS) * BLOCK_KEYS
    first = begin + tl.program_id(2) * span
    return first, tl.minimum(first + span, end)


@triton.jit
def _block_at(
    Table: tl.tensor, address: tl.tensor, offset: int, start: int, last: int, prompt: int,
    dtype: tl.constexpr, D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The block's first key, its places, which of them are written, and the next block's page."""
    Keys = page_at(address, dtype) + offset + (start - start // PAGE * PAGE) * D
    # It is read a turn ahead, or the pipeline would spend its stages on it.
    address = tl.load(Table + (start + BLOCK_KEYS) // PAGE, start + BLOCK_KEYS < last, other=0)
    places = start + tl.arange(0, BLOCK_KEYS)
    in_prompt = start < tl.cdiv(prompt, PAGE) * PAGE
    return Keys, places, places < tl.where(in_prompt, tl.minimum(prompt, last), last), address


@triton.jit
def scan_for_tile(
    q: tl.tensor, Table: tl.tensor, address: tl.tensor, offset: int, first: int, last: int,
    prompt: int, lows: tl.tensor, highs: tl.tensor, scale: float,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """`address` is the page of `first`. A query sees the places from `lows` to before `highs`."""
    dims = tl.arange(0, q.shape[1])
    peak = tl.full((q.shape[0],), LOWEST, tl.float32)
    mass = tl.zeros((q.shape[0],), tl.float32)
    total = tl.zeros(q.shape, tl.float32)
    in_block = tl.arange(0, BLOCK_KEYS)[:, None] * D + dims[None, :]
    for start in range(first, last, BLOCK_KEYS):
        Keys, places, is_written, address = _block_at(
            Table, address, offset, start, last, prompt, q.dtype, D, BLOCK_KEYS
        )
        inside = is_written[:, None] & (dims < D)[None, :]
        k = tl.load(Keys + in_block, inside, other=0.0)
        v = tl.load(Keys + in_block + KV_HEADS * PAGE * D, inside, other=0.0)
        visible = is_written[None, :]
        if lows is not None:
            visible = visible & (places[None, :] >= lows)
        if highs is not None:
            visible = visible & (places[None, :] < highs)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], input_precision="ieee")
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    return peak, mass, total


@triton.jit
def scan_for_row(
    q: tl.tensor, Table: tl.tensor, address: tl.tensor, offset: int, first: int, last: int,
    prompt: int, low: int, scale: float,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The same for few queries. They are the MMA's right operand, of which it takes only 8."""
    keys, dims = tl.arange(0, BLOCK_KEYS), tl.arange(0, q.shape[1])
    peak = tl.full((q.shape[0],), LOWEST, tl.float32)
    masses = tl.zeros((BLOCK_KEYS, q.shape[0]), tl.float32)  # summed once, as that joins the warps
    total = tl.zeros((q.shape[1], q.shape[0]), tl.float32)
    in_block = keys[:, None] * D + dims[None, :]
    # The values are loaded transposed, since Triton does not pipeline a load that it transposes.
    in_values = KV_HEADS * PAGE * D + keys[None, :] * D + dims[:, None]
    for start in range(first, last, BLOCK_KEYS):
        Keys, places, visible, address = _block_at(
            Table, address, offset, start, last, prompt, q.dtype, D, BLOCK_KEYS
        )
        k = tl.load(Keys + in_block, visible[:, None] & (dims < D)[None, :], other=0.0)
        v = tl.load(Keys + in_values, visible[None, :] & (dims < D)[:, None], other=0.0)
        if low is not None:
            visible = visible & (places >= low)
        scores = tl.dot(k, tl.trans(q), input_precision="ieee") * scale
        scores = tl.where(visible[:, None], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)[None, :]
        total = tl.dot(v, weights.to(q.dtype), total * decay, input_precision="ieee")
        peak, masses = higher, masses * decay + weights
    return peak, tl.sum(masses, 0), tl.trans(total)


@triton.jit
def include(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, score: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    higher = tl.maximum(peak, score)
    weight, decay = tl.exp2(score - higher), tl.exp2(peak - higher)
    return higher, mass * decay + weight, total * decay[:, None] + weight[:, None] * value


@triton.jit
def store_result(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, Means: tl.tensor, LogMasses: tl.tensor,
    entries: tl.tensor, wanted: tl.tensor, D: tl.constexpr,
) -> None:  # fmt: skip
    dims = tl.arange(0, total.shape[1])[None, :]
    mass = tl.maximum(mass, 1.0)  # it is less only where there are no keys
    tl.store(
        Means + entries[:, None] * D + dims, total / mass[:, None], wanted[:, None] & (dims < D)
    )
    if LogMasses is not None:
        tl.store(LogMasses + entries, peak + tl.log2(mass), wanted)
