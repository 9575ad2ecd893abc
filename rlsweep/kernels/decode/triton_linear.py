"""GEMMs of a few rows, whose cost is reading the weights once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode import torch_ops
from rlsweep.kernels.decode.triton_parts import count_parts
from rlsweep.kernels.decode.weights import Linear
from rlsweep.kernels.processors import processors
from rlsweep.kernels.triton_overlap import await_earlier_kernels, overlap_options, prefetch

MAX_ROWS = 64  # more go to cuBLAS
MAX_PARTS = 8
BLOCK_N = 64  # the weights are the left operand, of which Hopper's MMA takes 64 rows
STAGE_BYTES = 16 * 1024  # of weights, in each stage of the pipeline
PREFETCH_VALUES = 256  # of each row of weights, while the small kernel before it runs


def project(x: Tensor, *linears: Linear) -> Tensor:
    """Up to three matrices in one launch, so that q, k and v need no fused copy."""
    return _in_parts(x, linears, PREFETCH_VALUES)


def contract(x: Tensor, down: Linear) -> Tensor:
    """It waits beside `expand`, which leaves no bandwidth to prefetch with."""
    return _in_parts(x, (down,), 0)


def expand(x: Tensor, up: Linear, gate: Linear | None) -> Tensor:
    if len(x) > MAX_ROWS:
        return torch_ops.expand(x, up, gate)
    return _whole(x, up, gate, activated=True)


def linear(x: Tensor, head: Linear) -> Tensor:
    if len(x) > MAX_ROWS or head.weight.numel() >= 2**31:
        return torch_ops.linear(x, head)
    return _whole(x, head, None, activated=False)


def _in_parts(x: Tensor, linears: tuple[Linear, ...], prefetched: int) -> Tensor:
    rows, depth = x.shape
    if rows > MAX_ROWS:
        return torch_ops.project(x, *linears)
    widths = [len(linear.weight) for linear in linears]
    tiles = sum(triton.cdiv(width, BLOCK_N) for width in widths)
    block_k = STAGE_BYTES // (BLOCK_N * x.itemsize)
    blocks = triton.cdiv(depth, block_k)
    most = min(MAX_PARTS, triton.cdiv(blocks, _stages(rows)))  # a part fills its pipeline
    span = triton.cdiv(blocks, count_parts(tiles, most, x.device))
    parts = x.new_empty(triton.cdiv(blocks, span), rows, sum(widths), dtype=torch.float32)
    first, second, third = (*linears, *linears, *linears)[:3]
    _project[tiles, len(parts)](
        x, *first, *second, *third, parts, rows, *(*widths, 0, 0)[:3], depth, span,
        min(prefetched, span * block_k), _block_m(rows), BLOCK_N, block_k,
        num_stages=_stages(rows), **overlap_options(x.device),
    )  # fmt: skip
    return parts


def _whole(x: Tensor, up: Linear, gate: Linear | None, activated: bool) -> Tensor:
    (rows, depth), width = x.shape, len(up.weight)
    block_k = STAGE_BYTES // (BLOCK_N * x.itemsize * (2 if gate else 1))
    # Halved tiles even out a GPU that whole ones barely fill; with more rows, x would cost more.
    is_halved = rows <= 16 and width < 2 * BLOCK_N * processors(x.device)
    block_n = BLOCK_N // (1 + is_halved)
    out = x.new_empty(rows, width)
    _expand[(triton.cdiv(width, block_n),)](
        x, *up, *(gate or (None, None)), out, rows, width, depth, activated,
        _block_m(rows), block_n, block_k,
        num_warps=block_n // 16, num_stages=_stages(rows), **overlap_options(x.device),
    )  # fmt: skip
    return out


def _block_m(rows: int) -> int:
    return max(16, int(triton.next_power_of_2(rows)))


def _stages(rows: int) -> int:
    """As many as let two programs share a processor's shared memory."""
    return 4 if rows <= 32 else 3


@triton.jit
def _load_block(
    matrix: tl.tensor, rows: tl.tensor, count: int, inner: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    inside = (rows < count)[:, None] & (inner < K)[None, :]
    return tl.load(matrix + rows[:, None] * K + inner[None, :], inside, other=0.0)


@triton.jit(do_not_specialize=["M"])
def _project(
    X: tl.tensor, W0: tl.tensor, B0: tl.tensor, W1: tl.tensor, B1: tl.tensor, W2: tl.tensor,
    B2: tl.tensor, Parts: tl.tensor, M: int,
    N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr,
    PREFETCHED: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    tile, part = tl.program_id(0), tl.program_id(1)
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

    rows, columns = tl.arange(0, BLOCK_M), (tile - first_tile) * BLOCK_N + tl.arange(0, BLOCK_N)
    if PREFETCHED:
        # A lane for each thread, or two threads would ask for the same row.
        lanes, first = tl.arange(0, 2 * BLOCK_N), part * SPAN * BLOCK_K
        wanted = (tile - first_tile) * BLOCK_N + lanes
        counts = tl.where(
            (lanes < BLOCK_N) & (wanted < width), tl.minimum(PREFETCHED, K - first), 0
        )
        prefetch(weight + wanted * K + first, counts, OVERLAP)
    if B0 is not None:
        biases = tl.load(bias + columns, columns < tl.where(part == 0, width, 0), other=0.0)
    await_earlier_kernels(OVERLAP)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for block in range(SPAN):
        inner = (part * SPAN + block) * BLOCK_K + tl.arange(0, BLOCK_K)
        w, x = _load_block(weight, columns, width, inner, K), _load_block(X, rows, M, inner, K)
        total = tl.dot(w, tl.trans(x), total, input_precision="ieee")
    if B0 is not None:
        total += biases[:, None]
    places = (part * M + rows[None, :]) * (N0 + N1 + N2) + offset + columns[:, None]
    tl.store(Parts + places, total, (columns < width)[:, None] & (rows < M)[None, :])


@triton.jit(do_not_specialize=["M"])
def _expand(
    X: tl.tensor, Up: tl.tensor, UpBias: tl.tensor, Gate: tl.tensor, GateBias: tl.tensor,
    Out: tl.tensor, M: int, N: tl.constexpr, K: tl.constexpr, ACTIVATED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(OVERLAP)
    rows, columns = tl.arange(0, BLOCK_M), tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    gate = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.trans(_load_block(X, rows, M, inner, K))
        up = tl.dot(_load_block(Up, columns, N, inner, K), x, up, input_precision="ieee")
        if Gate is not None:
            gate = tl.dot(_load_block(Gate, columns, N, inner, K), x, gate, input_precision="ieee")
    if UpBias is not None:
        up += tl.load(UpBias + columns, columns < N, other=0.0)[:, None]
    if GateBias is not None:
        gate += tl.load(GateBias + columns, columns < N, other=0.0)[:, None]
    if Gate is not None:
        up *= gate * tl.sigmoid(gate)
    elif ACTIVATED:
        up = tl.maximum(up, 0.0)
    inside = (columns < N)[:, None] & (rows < M)[None, :]
    tl.store(Out + rows[None, :] * N + columns[:, None], up, inside)
