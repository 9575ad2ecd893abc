"""A projection's parts, the residual sum and the norm, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode.triton_parts import sum_parts
from rlsweep.kernels.decode.weights import Norm
from rlsweep.kernels.triton_overlap import await_earlier_kernels, overlap_options


def add_norm(
    residual: Tensor, parts: Tensor | None, norm: Norm, parts_norm: Norm | None, dtype: torch.dtype
) -> Tensor:
    """A `parts_norm` is an RMSNorm with the same epsilon and offset as `norm`."""
    rows, width = residual.shape
    out = torch.empty_like(residual, dtype=dtype)
    block = triton.next_power_of_2(width)
    # A thread loads 16 bytes of each part, in a program of at most 1024 threads.
    warp_values = (
        (64 if torch.version.hip else 32) * 16 // (out if parts is None else parts).itemsize
    )
    count = 0 if parts is None else len(parts)
    _add_norm[(rows,)](
        residual, parts, parts_norm and parts_norm.weight, norm.weight, norm.bias, out, norm.eps,
        rows * width * (count > 1), count, width, norm.centred, norm.offset, block,
        num_warps=max(1, min(block, 4096) // warp_values), **overlap_options(residual.device),
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    Residual: tl.tensor, Parts: tl.tensor, PartsWeight: tl.tensor, Weight: tl.tensor,
    Bias: tl.tensor, Out: tl.tensor, eps: float, part_stride: int,
    PARTS: tl.constexpr, N: tl.constexpr, CENTRED: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside, places = columns < N, tl.program_id(0).to(tl.int64) * N + columns
    if PartsWeight is not None:
        parts_weight = tl.load(PartsWeight + columns, inside, other=0.0).to(tl.float32) + OFFSET
    if Weight is not None:
        weight = tl.load(Weight + columns, inside).to(tl.float32) + OFFSET
    if Bias is not None:
        bias = tl.load(Bias + columns, inside)
    await_earlier_kernels(OVERLAP)
    x = tl.load(Residual + places, inside, other=0.0).to(tl.float32)
    if Parts is not None:
        added = sum_parts(Parts + places, inside, part_stride, PARTS)
        if PartsWeight is not None:
            added *= tl.rsqrt(tl.sum(added * added) / N + eps) * parts_weight
        x += added
        tl.store(Residual + places, x, inside)
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x) / N, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / N + eps)
    if Weight is not None:
        x *= weight
    if Bias is not None:
        x += bias
    tl.store(Out + places, x, inside)
