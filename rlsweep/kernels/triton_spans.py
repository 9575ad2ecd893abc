"""Causal attention over spans of a few hundred tokens, forward and backward. It is for Hopper.

PyTorch's FlashAttention does not use that GPU's warp-group MMA, and its tiles of 128 tokens are
often half empty. Here a tile's rows are the query heads of one key head, token by token, so 64 rows
are 8 tokens of 8 heads. A span's last query is at its last key.

Tensors are contiguous `[tokens, heads, D]`, with D of 64 or 128. `starts` says where each span's
queries and keys begin, as int32 `[2, spans + 1]`.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
SPAN_BLOCK = tl.constexpr(128)


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# These were tuned on an H100, for heads of 128.
FORWARD = Tiling(64, 64, 4, 3)
QUERY_GRADS = Tiling(128, 64, 8, 3)
KEY_GRADS = Tiling(32, 64, 4, 3)  # Its rows must divide those of QUERY_GRADS.
KEY_GRADS_ROWS = 3072  # the most for one program, or a long span would keep the GPU waiting


def forward(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Also returns the log-sum-exps `[heads, tokens]`."""
    tokens, heads, _ = query.shape
    out, log_sums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
    with torch.cuda.device_of(query):
        _attend_spans[_grid(query, key, starts, FORWARD.rows)](
            query, key, value, out, log_sums, **_arguments(query, key, starts, scale, FORWARD)
        )
    return out, log_sums


def backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor,
    starts: Tensor, most_keys: int, origins: Tensor, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Each key and value is a copy of token `origins[i]`'s, which gets its gradient.

    Those gradients are summed in fp32, in no fixed order.
    """
    query_grad, grid = torch.empty_like(query), _grid(query, key, starts, QUERY_GRADS.rows)
    stats = log_sums.new_empty(2, key.shape[1], grid[0], QUERY_GRADS.rows)
    sums = log_sums.new_zeros(2, len(query), *key.shape[1:])
    key_tiles = triton.cdiv(most_keys, KEY_GRADS.keys)
    with torch.cuda.device_of(query):
        _query_grads[grid](
            query, key, value, grad, out, log_sums, *stats, query_grad,
            **_arguments(query, key, starts, scale, QUERY_GRADS),
        )  # fmt: skip
        _key_grads[*_grid(query, key, starts, KEY_GRADS_ROWS), key_tiles](
            query, key, value, grad, *stats, origins, *sums, ROWS=KEY_GRADS_ROWS,
            STATS_ROWS=QUERY_GRADS.rows, **_arguments(query, key, starts, scale, KEY_GRADS),
        )  # fmt: skip
    return query_grad, sums[0].to(key.dtype), sums[1].to(key.dtype)


def _grid(query: Tensor, key: Tensor, starts: Tensor, rows: int) -> tuple[int, int]:
    """A span's last tile may be partly empty, so there is one more for each span."""
    (tokens, heads, _), kv_heads = query.shape, key.shape[1]
    return tokens * (heads // kv_heads) // rows + starts.shape[1] - 1, kv_heads


def _arguments(
    query: Tensor, key: Tensor, starts: Tensor, scale: float, tiling: Tiling
) -> dict[str, Any]:
    tokens, heads, head_dim = query.shape
    return {
        "Starts": starts,
        "spans": starts.shape[1] - 1,
        "tokens": tokens,
        "scale": scale,
        "GROUP": heads // key.shape[1],
        "KV_HEADS": key.shape[1],
        "D": head_dim,
        "BLOCK_M": tiling.rows,
        "BLOCK_N": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


@triton.jit
def _locate(
    Starts: tl.tensor, spans: int, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's span and first row there, then the start and count of the queries and keys.

    The row may be past the span's end.
    """
    span = -1
    for first in range(0, spans, SPAN_BLOCK):
        each = first + tl.arange(0, SPAN_BLOCK)
        first_tiles = tl.load(Starts + each, each < spans, other=0) * GROUP // ROWS + each
        span += tl.sum(((first_tiles <= tl.program_id(0)) & (each < spans)).to(tl.int32))
    first_row = (tl.program_id(0) - tl.load(Starts + span) * GROUP // ROWS - span) * ROWS
    first_query, queries = _extent(Starts + span)
    first_key, keys = _extent(Starts + spans + 1 + span)
    return span, first_row, first_query, queries, first_key, keys


@triton.jit
def _extent(Starts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = tl.load(Starts)
    return first.to(tl.int64), tl.load(Starts + 1) - first


@triton.jit
def _entries(rows: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Where rows lie in `[tokens, heads]`, counted from their span's first token."""
    return (rows // GROUP * KV_HEADS + tl.program_id(1)) * GROUP + rows % GROUP


@triton.jit
def _offsets(
    first_query: tl.tensor, first_key: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Of the span's queries, and of its keys for this program's key head."""
    return first_query * KV_HEADS * GROUP * D, (first_key * KV_HEADS + tl.program_id(1)) * D


@triton.jit
def _log_sum_places(
    rows: tl.tensor, first_query: tl.tensor, tokens: int, GROUP: tl.constexpr
) -> tl.tensor:
    return (tl.program_id(1) * GROUP + rows % GROUP) * tokens + first_query + rows // GROUP


@triton.jit
def _load(Heads: tl.tensor, entries: tl.tensor, inside: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.load(Heads + entries[:, None] * D + tl.arange(0, D), inside[:, None], other=0.0)


@triton.jit(do_not_specialize=["spans", "tokens"])
def _attend_spans(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Out: tl.tensor, LogSums: tl.tensor,
    Starts: tl.tensor, spans: int, tokens: int, scale: float, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    _, first_row, first_query, queries, first_key, keys = _locate(Starts, spans, GROUP, BLOCK_M)
    if first_row >= queries * GROUP:
        return
    rows, earlier = first_row + tl.arange(0, BLOCK_M), keys - queries
    entries, inside = _entries(rows, GROUP, KV_HEADS), rows < queries * GROUP
    q_offset, k_offset = _offsets(first_query, first_key, GROUP, KV_HEADS, D)
    q = _load(Q + q_offset, entries, inside, D)
    last_keys = (earlier + rows // GROUP)[:, None]
    scale *= LOG2_E
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    mass, total = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, tl.minimum(keys, earlier + tl.cdiv(first_row + BLOCK_M, GROUP)), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        k = _load(K + k_offset, columns * KV_HEADS, columns < keys, D)
        v = _load(V + k_offset, columns * KV_HEADS, columns < keys, D)
        scores = tl.dot(q, tl.trans(k))
        if start + BLOCK_N - 1 > earlier + first_row // GROUP:
            scores = tl.where(columns[None, :] <= last_keys, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        peak, mass = higher, mass * decay + tl.sum(weights, 1)
    Out += q_offset
    tl.store(Out + entries[:, None] * D + tl.arange(0, D), total / mass[:, None], inside[:, None])
    places = _log_sum_places(rows, first_query, tokens, GROUP)
    tl.store(LogSums + places, (peak + tl.log2(mass)) * (1 / LOG2_E), inside)


@triton.jit(do_not_specialize=["spans", "tokens"])
def _query_grads(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Grad: tl.tensor, Out: tl.tensor, LogSums: tl.tensor,
    Shifts: tl.tensor, Deltas: tl.tensor, QueryGrad: tl.tensor,
    Starts: tl.tensor, spans: int, tokens: int, scale: float, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """It also stores two numbers a row, in whole tiles, which `_key_grads` loads with no mask."""
    _, first_row, first_query, queries, first_key, keys = _locate(Starts, spans, GROUP, BLOCK_M)
    if first_row >= queries * GROUP:
        return
    rows, earlier = first_row + tl.arange(0, BLOCK_M), keys - queries
    entries, inside = _entries(rows, GROUP, KV_HEADS), rows < queries * GROUP
    q_offset, k_offset = _offsets(first_query, first_key, GROUP, KV_HEADS, D)
    q, grad = _load(Q + q_offset, entries, inside, D), _load(Grad + q_offset, entries, inside, D)
    out = _load(Out + q_offset, entries, inside, D)
    places = _log_sum_places(rows, first_query, tokens, GROUP)
    shifts = tl.load(LogSums + places, inside, other=float("inf")) * LOG2_E
    deltas = tl.sum(out.to(tl.float32) * grad.to(tl.float32), 1)
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(Shifts + tile * BLOCK_M + tl.arange(0, BLOCK_M), shifts)
    tl.store(Deltas + tile * BLOCK_M + tl.arange(0, BLOCK_M), deltas)
    last_keys = (earlier + rows // GROUP)[:, None]
    total = tl.zeros((BLOCK_M, D), tl.float32)
    for start in range(0, tl.minimum(keys, earlier + tl.cdiv(first_row + BLOCK_M, GROUP)), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        k = _load(K + k_offset, columns * KV_HEADS, columns < keys, D)
        v = _load(V + k_offset, columns * KV_HEADS, columns < keys, D)
        scores, pulls = tl.dot(q, tl.trans(k)), tl.dot(grad, tl.trans(v))
        if start + BLOCK_N - 1 > earlier + first_row // GROUP:
            scores = tl.where(columns[None, :] <= last_keys, scores, float("-inf"))
        weights = tl.exp2(scores * (scale * LOG2_E) - shifts[:, None])
        total = tl.dot((weights * (pulls - deltas[:, None])).to(k.dtype), k, total)
    QueryGrad += q_offset
    tl.store(QueryGrad + entries[:, None] * D + tl.arange(0, D), total * scale, inside[:, None])


@triton.jit(do_not_specialize=["spans", "tokens"])
def _key_grads(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, Grad: tl.tensor, Shifts: tl.tensor,
    Deltas: tl.tensor, Origins: tl.tensor, KeySums: tl.tensor, ValueSums: tl.tensor,
    Starts: tl.tensor, spans: int, tokens: int, scale: float, GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    ROWS: tl.constexpr, STATS_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Adds what up to `ROWS` rows give to one tile of keys."""
    span, first_row, first_query, queries, first_key, keys = _locate(Starts, spans, GROUP, ROWS)
    first_column, earlier = tl.program_id(2) * BLOCK_N, keys - queries
    end = tl.minimum(first_row + ROWS, queries * GROUP)
    first_row = tl.maximum(first_row, (first_column - earlier) * GROUP)
    if first_row >= end:
        return
    columns = first_column + tl.arange(0, BLOCK_N)
    q_offset, k_offset = _offsets(first_query, first_key, GROUP, KV_HEADS, D)
    k = _load(K + k_offset, columns * KV_HEADS, columns < keys, D)
    v = _load(V + k_offset, columns * KV_HEADS, columns < keys, D)
    first_rows = ((columns - earlier) * GROUP)[:, None]
    tiles = tokens * GROUP // STATS_ROWS + spans
    stats = (tl.program_id(1) * tiles + first_query * GROUP // STATS_ROWS + span) * STATS_ROWS
    key_total, value_total = tl.zeros((BLOCK_N, D), tl.float32), tl.zeros((BLOCK_N, D), tl.float32)
    for block in range(first_row // BLOCK_M, tl.cdiv(end, BLOCK_M)):
        rows = block * BLOCK_M + tl.arange(0, BLOCK_M)
        entries, inside = _entries(rows, GROUP, KV_HEADS), rows < end
        q = _load(Q + q_offset, entries, inside, D)
        grad = _load(Grad + q_offset, entries, inside, D)
        shifts, deltas = tl.load(Shifts + stats + rows), tl.load(Deltas + stats + rows)
        scores, pulls = tl.dot(k, tl.trans(q)), tl.dot(v, tl.trans(grad))
        if first_column + BLOCK_N - 1 > earlier + block * BLOCK_M // GROUP:
            scores = tl.where(first_rows <= rows[None, :], scores, float("-inf"))
        weights = tl.exp2(scores * (scale * LOG2_E) - shifts[None, :])
        value_total = tl.dot(weights.to(v.dtype), grad, value_total)
        key_total = tl.dot((weights * (pulls - deltas[None, :])).to(k.dtype), q, key_total)
    origins = tl.load(Origins + first_key + columns, columns < keys, other=0)
    places = (origins * KV_HEADS + tl.program_id(1))[:, None] * D + tl.arange(0, D)
    tl.atomic_add(KeySums + places, key_total * scale, (columns < keys)[:, None], sem="relaxed")
    tl.atomic_add(ValueSums + places, value_total, (columns < keys)[:, None], sem="relaxed")
