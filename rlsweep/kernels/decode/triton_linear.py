"""A step's GEMMs, with their biases, activations and LoRA adapters inside.

An adapter's first GEMM is a small kernel that runs beside the main one, which applies the second
GEMM to its own tile at the end.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.triton_tiling import COLUMNS, FEW_ROWS, Tiling, tile_parts, tile_whole
from rlsweep.kernels.decode.weights import Linear, Projection
from rlsweep.kernels.triton_overlap import (
    await_earlier_kernels,
    finish_beside,
    overlap_options,
    prefetch,
    start_beside,
)
from rlsweep.kernels.triton_stages import FittedStages

PREFETCH_VALUES = 256  # of each row of weights, while the small kernel before it runs
PREFETCH_MLP_BYTES = 9 * 2**20  # while the attention leaves the memory idle
GATE_ROWS = 32  # in a tile of `_gate`
LORA_ROWS = 32  # in a tile of an adapter's first GEMM
LORA_DEPTH_BYTES = 256


def project(x: Tensor, projection: Projection, following: Projection | None = None) -> Tensor:
    """Up to three matrices in one launch, so that q, k and v need no fused copy.

    With few rows, it also prefetches the start of the MLP that is `following`.
    """
    return _in_parts(x, projection, PREFETCH_VALUES, following if len(x) <= FEW_ROWS else None)


def contract(x: Tensor, down: Projection) -> Tensor:
    """It waits beside `expand`, which leaves no bandwidth to prefetch with."""
    return _in_parts(x, down, 0)


def expand(x: Tensor, up: Projection, activation: str | None) -> Tensor:
    (rows, depth), (width, *_) = x.shape, up.widths
    if activation and rows > 2 * FEW_ROWS and x.itemsize == 2:  # cuBLAS is faster from here on
        return (_gated_after_cublas if up.linears[1:] else torch_ops.expand)(x, up, activation)
    first, *gate = up.linears
    tiling = tile_whole(rows, width, len(up.linears), first.weight.itemsize, x.device)
    low = _lora_input(x, up, depth, LORA_DEPTH_BYTES // x.itemsize)
    out = first.weight.new_empty(rows, width)
    _expand[(triton.cdiv(width, tiling.columns) * triton.cdiv(rows, tiling.rows),)](
        x, *first[:2], *(gate[0][:2] if gate else (None, None)), low, up.lora and up.lora.b, out,
        rows, width, depth, _rank(up), activation, *tiling[:3],
        num_warps=tiling.warps, num_stages=tiling.stages, **overlap_options(x.device),
    )  # fmt: skip
    return out


def linear(x: Tensor, projection: Projection) -> Tensor:
    return expand(x, projection, None)


def head(x: Tensor, projection: Projection) -> Tensor:
    """It runs outside the graphs, and for many rows of one type cuBLAS is faster."""
    if len(x) > FEW_ROWS and x.dtype == projection.linears[0].weight.dtype:
        return torch_ops.head(x, projection)
    return linear(x, projection)


def _gated_after_cublas(x: Tensor, up: Projection, activation: str) -> Tensor:
    low = up.lora and F.linear(x, up.lora.a)
    out, gate = (F.linear(x, weight, bias) for weight, bias, _ in up.linears)
    rows, width = out.shape
    _gate[triton.cdiv(width, COLUMNS), triton.cdiv(rows, GATE_ROWS)](
        out, gate, low, up.lora and up.lora.b, rows, width, _rank(up), activation, GATE_ROWS,
        COLUMNS, **overlap_options(x.device),
    )  # fmt: skip
    return out


def _in_parts(
    x: Tensor, projection: Projection, prefetched: int, following: Projection | None = None
) -> Tensor:
    rows, depth = x.shape
    tiling = tile_parts(rows, sum(projection.widths), depth, x.itemsize, x.device)
    span = triton.cdiv(depth, tiling.depth * tiling.parts) * tiling.depth
    low = _lora_input(x, projection, span, tiling.depth)
    prefetched = prefetched if low is None else 0
    return _launch_parts(x, projection, low, tiling, span, prefetched, following)


def _lora_input(x: Tensor, projection: Projection, span: int, depth: int) -> Tensor | None:
    """The product with A, in the same parts as the main GEMM, so that each part adds its own.

    Where there are several, `depth` must divide `span`.
    """
    if not projection.lora:
        return None
    rows = min(LORA_ROWS, max(16, triton.next_power_of_2(len(x))))
    columns = min(COLUMNS, triton.next_power_of_2(_rank(projection)))
    tiling = Tiling(rows, columns, depth, 4, 3 if columns == COLUMNS else 5)
    return _launch_parts(
        x, Projection((Linear(projection.lora.a, None),)), None, tiling, span, span
    )


def _launch_parts(
    x: Tensor, projection: Projection, low: Tensor | None, tiling: Tiling, span: int,
    prefetched: int, following: Projection | None = None,
) -> Tensor:  # fmt: skip
    (rows, depth), widths = x.shape, projection.widths
    tiles = sum(triton.cdiv(width, tiling.columns) for width in widths)
    parts = x.new_empty(triton.cdiv(depth, span), rows, sum(widths), dtype=torch.float32)
    first, second, third = (projection.linears * 3)[:3]
    _project[triton.cdiv(rows, tiling.rows), tiles, len(parts)](
        x, *first[:2], *second[:2], *third[:2], low, projection.lora and projection.lora.b, parts,
        rows, *(*widths, 0, 0)[:3], depth, span, min(prefetched, span), _rank(projection),
        *_mlp_start(following), *tiling[:3], 32 * tiling.warps,
        num_warps=tiling.warps, num_stages=tiling.stages, **overlap_options(x.device),
    )  # fmt: skip
    return parts


def _mlp_start(up: Projection | None) -> tuple[Tensor | None, Tensor | None, int, int, int]:
    """Its two matrices, their shape, and how many values of each row to prefetch."""
    if up is None:
        return None, None, 0, 0, 0
    first, *gate = (linear.weight for linear in up.linears)
    width, depth = first.shape
    values = PREFETCH_MLP_BYTES // (sum(up.widths) * first.itemsize) // 64 * 64
    return first, gate[0] if gate else None, width, depth, min(depth, values)


def _rank(projection: Projection) -> int:
    return len(projection.lora.a) if projection.lora else 0


@triton.jit
def _load_block(
    matrix: tl.tensor, rows: tl.tensor, count: int, inner: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    inside = (rows < count)[:, None] & (inner < K)[None, :]
    return tl.load(matrix + rows[:, None] * K + inner[None, :], inside, other=0.0)


@triton.jit
def _multiply(w: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    if w.dtype != x.dtype:
        # An fp32 head is the sum of two 16-bit matrices, which tensor cores take.
        high = w.to(x.dtype)
        total = tl.dot((w - high.to(tl.float32)).to(x.dtype), x, total)
        w = high
    return tl.dot(w, x, total, input_precision="ieee")


@triton.jit
def _prefetch_lora(B: tl.tensor, count: int, RANK: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    prefetch(B, tl.where(tl.arange(0, 256) == 0, count * RANK, 0), OVERLAP)


@triton.jit
def _prefetch_rows(
    Matrix: tl.tensor, N: tl.constexpr, K: tl.constexpr, VALUES: tl.constexpr,
    THREADS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The start of each row. All programs take turns, since each one's requests go one by one."""
    if Matrix is not None:
        programs = tl.num_programs(1) * tl.num_programs(2)
        program = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
        for first in range(0, N, programs * THREADS):
            rows = first + tl.arange(0, THREADS) * programs + program
            prefetch(Matrix + rows * K, tl.where(rows < N, VALUES, 0), OVERLAP)


@triton.jit
def _add_lora(
    total: tl.tensor, B: tl.tensor, columns: tl.tensor, width: int, Low: tl.tensor,
    rows: tl.tensor, M: int, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    BLOCK: tl.constexpr = 16 if RANK <= 16 else 32 if RANK <= 32 else 64
    for start in tl.range(0, RANK, BLOCK, num_stages=1):
        ranks = start + tl.arange(0, BLOCK)
        b = _load_block(B, columns, width, ranks, RANK)
        low = _load_block(Low, rows, M, ranks, RANK).to(b.dtype)
        total = tl.dot(b, tl.trans(low), total, input_precision="ieee")
    return total


@triton.jit
def _activate(up: tl.tensor, gate: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        up *= gate * tl.sigmoid(gate)
    elif ACTIVATION == "gelu_pytorch_tanh":  # (1 + tanh(z)) / 2 is the sigmoid of 2z
        up *= gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION == "relu":
        up = tl.where(up < 0, 0.0, up)  # unlike a maximum, it keeps a NaN
    return up


@FittedStages
@triton.jit(do_not_specialize=["M"])
def _project(
    X: tl.tensor, W0: tl.tensor, B0: tl.tensor, W1: tl.tensor, B1: tl.tensor, W2: tl.tensor,
    B2: tl.tensor, Low: tl.tensor, LoraB: tl.tensor, Parts: tl.tensor,
    M: int, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr,
    SPAN: tl.constexpr, PREFETCHED: tl.constexpr, RANK: tl.constexpr,
    Up: tl.tensor, Gate: tl.tensor, UP_N: tl.constexpr, UP_K: tl.constexpr, UP_VALUES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, THREADS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tile, part = tl.program_id(1), tl.program_id(2)
    TILES0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    TILES1: tl.constexpr = (N1 + BLOCK_N - 1) // BLOCK_N
    weight, bias, width, offset, first_tile = W0, B0, N0, 0, 0
    if tile >= TILES0:
        weight, width, offset, first_tile = W1, N1, N0, TILES0
        if B0 is not None:
            bias = B1
    if tile >= TILES0 + TILES1:
        weight, width, offset, first_tile = W2, N2, N0 + N1, TILES0 + TILES1
        if B0 is not None:
            bias = B2

    first_column, first = (tile - first_tile) * BLOCK_N, part * SPAN
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    if PREFETCHED:
        # A lane for each thread, or two threads would ask for the same row.
        lanes = tl.arange(0, THREADS)
        asks = (lanes < BLOCK_N) & (first_column + lanes < width) & (tl.program_id(0) == 0)
        counts = tl.where(asks, tl.minimum(PREFETCHED, K - first), 0)
        prefetch(weight + (first_column + lanes) * K + first, counts, OVERLAP)
    if RANK:
        LoraB += offset * RANK
        count = tl.minimum(BLOCK_N, width - first_column)
        _prefetch_lora(LoraB + first_column * RANK, count, RANK, OVERLAP)
    if B0 is not None:
        biases = tl.load(bias + columns, columns < tl.where(part == 0, width, 0), other=0.0)
    _prefetch_rows(Up, UP_N, UP_K, UP_VALUES, THREADS, OVERLAP)
    _prefetch_rows(Gate, UP_N, UP_K, UP_VALUES, THREADS, OVERLAP)
    start_beside(RANK > 0, OVERLAP)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, SPAN, BLOCK_K):
        inner = first + start + tl.arange(0, BLOCK_K)
        w = _load_block(weight, columns, width, inner, K)
        total = _multiply(w, tl.trans(_load_block(X, rows, M, inner, K)), total)
    finish_beside(RANK > 0, OVERLAP)
    if RANK:
        total = _add_lora(total, LoraB, columns, width, Low + part * M * RANK, rows, M, RANK)
    if B0 is not None:
        total += biases[:, None]
    places = (part * M + rows[None, :]) * (N0 + N1 + N2) + offset + columns[:, None]
    tl.store(Parts + places, total, (columns < width)[:, None] & (rows < M)[None, :])


@FittedStages
@triton.jit(do_not_specialize=["M"])
def _expand(
    X: tl.tensor, Up: tl.tensor, UpBias: tl.tensor, Gate: tl.tensor, GateBias: tl.tensor,
    Low: tl.tensor, LoraB: tl.tensor, Out: tl.tensor, M: int,
    N: tl.constexpr, K: tl.constexpr, RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    row_tiles = tl.cdiv(M, BLOCK_M)  # they run together, so the weights are read once
    rows = tl.program_id(0) % row_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    first_column = tl.program_id(0) // row_tiles * BLOCK_N
    columns, width = tl.arange(0, BLOCK_N), N - first_column
    Up += first_column.to(tl.int64) * K
    if Gate is not None:
        Gate += first_column.to(tl.int64) * K
    if RANK:
        LoraB += first_column * RANK
        _prefetch_lora(LoraB, tl.minimum(BLOCK_N, width), RANK, OVERLAP)
        if Gate is not None:
            _prefetch_lora(LoraB + N * RANK, tl.minimum(BLOCK_N, width), RANK, OVERLAP)
    start_beside(RANK > 0, OVERLAP)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    gate = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.trans(_load_block(X, rows, M, inner, K))
        up = _multiply(_load_block(Up, columns, width, inner, K), x, up)
        if Gate is not None:
            gate = _multiply(_load_block(Gate, columns, width, inner, K), x, gate)
    finish_beside(RANK > 0, OVERLAP)
    if RANK:
        up = _add_lora(up, LoraB, columns, width, Low, rows, M, RANK)
        if Gate is not None:
            gate = _add_lora(gate, LoraB + N * RANK, columns, width, Low, rows, M, RANK)
    if UpBias is not None:
        up += tl.load(UpBias + first_column + columns, columns < width, other=0.0)[:, None]
    if GateBias is not None:
        gate += tl.load(GateBias + first_column + columns, columns < width, other=0.0)[:, None]
    up = _activate(up, gate, ACTIVATION)
    inside = (columns < width)[:, None] & (rows < M)[None, :]
    tl.store(Out + rows[None, :] * N + first_column + columns[:, None], up, inside)


@triton.jit(do_not_specialize=["M"])
def _gate(
    Up: tl.tensor, Gate: tl.tensor, Low: tl.tensor, LoraB: tl.tensor, M: int,
    N: tl.constexpr, RANK: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The end of `_expand`, in place, for products that are already stored."""
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    places = rows[None, :] * N + columns[:, None]
    inside = (columns < N)[:, None] & (rows < M)[None, :]
    await_earlier_kernels(OVERLAP)
    up = tl.load(Up + places, inside, other=0.0).to(tl.float32)
    gate = tl.load(Gate + places, inside, other=0.0).to(tl.float32)
    if RANK:
        up = _add_lora(up, LoraB, columns, N, Low, rows, M, RANK)
        gate = _add_lora(gate, LoraB + N * RANK, columns, N, Low, rows, M, RANK)
    tl.store(Up + places, _activate(up, gate, ACTIVATION), inside)
