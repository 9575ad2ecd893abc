"""The head's steps as Triton launches. `torch_ops` defines what each one computes."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bench.kernels.grpo import triton_rows as kernels
from bench.kernels.grpo.objective import Objective
from bench.kernels.grpo.triton_gemm import exp_gemm

ROW_BLOCK = 1024
SCAN_BLOCK = 4096
WEIGHED_TOKENS = 8
VOCAB_PARTS = 4


class Tiling(NamedTuple):
    tokens: int
    vocab: int
    depth: int
    warps: int
    stages: int
    programs: int


@cache
def tiling_for(device: torch.device) -> Tiling:
    properties = torch.cuda.get_device_properties(device)
    if properties.major == 9:
        return Tiling(128, 256, 64, warps=8, stages=4, programs=properties.multi_processor_count)
    # Untuned: small enough for the shared memory of any GPU since Ampere.
    return Tiling(128, 128, 32, warps=8, stages=3, programs=2 * properties.multi_processor_count)


def split_positions(mask: Tensor, movers: Tensor | None) -> tuple[Tensor, Tensor]:
    """One launch and the call's only wait for the device."""
    size = mask.numel()
    found = mask.new_empty(2, size + 1, dtype=torch.int64)
    kernels.split_positions[(2,)](
        mask.contiguous(), movers, found, size, mask.shape[1], SCAN_BLOCK, num_warps=8
    )
    live, idle = found[:, size].tolist()
    return found[0, :live], found[1, :idle]


def gather(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, positions: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    count = positions.shape[0]
    rows = weight.new_empty(count, weight.shape[1])
    targets = positions.new_empty(count, dtype=torch.int32)
    logits = positions.new_empty(count, dtype=torch.float32)
    raised = torch.empty_like(logits)
    kernels.gather[(count,)](
        hidden, weight, token_ids, positions, rows, targets, logits, raised, scale,
        hidden.shape[1], *hidden.stride(), *token_ids.stride(), *weight.shape, ROW_BLOCK,
    )  # fmt: skip
    return rows, targets, logits, raised


def exponentiate(
    rows: Tensor,
    weight: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    raised: Tensor,
    scale: float,
    headroom: float,
    exps: Tensor | None,
) -> Tensor:
    tiling, count = tiling_for(rows.device), rows.shape[0]
    sums = raised.new_empty(_blocks(weight.shape[0], tiling.vocab), count)
    tiles = (
        TensorDescriptor.from_tensor(rows, [tiling.tokens, tiling.depth]),
        TensorDescriptor.from_tensor(weight, [tiling.vocab, tiling.depth]),
        None
        if exps is None
        else TensorDescriptor.from_tensor(exps, [tiling.tokens, tiling.vocab // 2]),
    )
    # The second launch returns at once unless a row was raised, so the host never has to ask.
    for redo in (False, True):
        exp_gemm[(tiling.programs,)](
            *tiles, targets, target_logits, raised, sums, scale, headroom, count,
            *weight.shape, tiling.tokens, tiling.vocab, tiling.depth, tiling.programs, redo,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    return sums


def write_logps(logps: Tensor, positions: Tensor, sums: Tensor, raised: Tensor) -> None:
    parts, count = sums.shape
    kernels.write_logps[(_blocks(count, WEIGHED_TOKENS),)](
        logps, positions, sums, raised, count, parts, WEIGHED_TOKENS, ROW_BLOCK, num_warps=8
    )


def weigh_rows(
    rows: Tensor,
    logps: Tensor,
    slopes: Tensor,
    positions: Tensor,
    sums: Tensor,
    raised: Tensor,
    source: Objective | Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    parts, count = sums.shape
    factors = raised.new_empty(2, count)
    slope_arguments: tuple[Any, ...] = (source, None, None, None, None, 0.0, 0.0, 0.0)
    if isinstance(source, Objective):
        slope_arguments = (
            None, source.advantages, source.row_weights, source.old_logps,
            source.ref_logps if source.beta else None,
            1.0 - source.epsilon_low, 1.0 + source.epsilon_high, float(source.beta),
        )  # fmt: skip
    kernels.weigh_rows[(_blocks(count, WEIGHED_TOKENS),)](
        rows, logps, slopes, factors, positions, sums, raised, count, parts, scale,
        *slope_arguments, logps.shape[1], rows.shape[1], WEIGHED_TOKENS, ROW_BLOCK, num_warps=8,
    )  # fmt: skip
    return factors[0], factors[1]


def write_hidden_rows(
    grad_hidden: Tensor,
    positions: Tensor,
    exps: Tensor,
    spread: Tensor,
    weight: Tensor,
    targets: Tensor,
    pull: Tensor,
) -> None:
    (count, vocab_size), hidden_size = exps.shape, weight.shape[1]
    parts = vocab_parts(count, vocab_size, hidden_size, tiling_for(exps.device).programs)
    if parts == 1:
        mixed = exps @ weight
    else:
        mixed = exps.unflatten(1, (parts, -1)).transpose(0, 1) @ weight.view(parts, -1, hidden_size)
    kernels.write_hidden_rows[(count, _blocks(hidden_size, ROW_BLOCK))](
        grad_hidden, positions, mixed, spread, weight, targets, pull, parts, hidden_size, ROW_BLOCK
    )


def vocab_parts(count: int, vocab_size: int, hidden_size: int, processors: int) -> int:
    """`exps @ weight` has few, long tiles. Where they leave processors idle, its sum is split."""
    for width in (256, 320):  # cuBLAS's tiles on Hopper, by 128 rows
        tiles = _blocks(count, 128) * _blocks(hidden_size, width)
        if count * hidden_size > 0.95 * _blocks(tiles, processors) * processors * 128 * width:
            return 1
    return VOCAB_PARTS if vocab_size % (8 * VOCAB_PARTS) == 0 else 1


def add_target_rows(
    grad_weight: Tensor, targets: Tensor, hidden: Tensor, positions: Tensor, pull: Tensor
) -> None:
    hidden_size = hidden.shape[2]
    sorted_targets, order = targets.int().sort(stable=True)
    kernels.add_target_rows[(len(targets), _blocks(hidden_size, ROW_BLOCK))](
        grad_weight, sorted_targets, order, hidden, positions, pull, len(targets),
        hidden.shape[1], *hidden.stride(), hidden_size, ROW_BLOCK,
    )  # fmt: skip


def scale_in_place(tensor: Tensor, factor: Tensor) -> None:
    programs = 8 * tiling_for(tensor.device).programs
    kernels.scale_unless_one[(programs,)](tensor, factor, tensor.numel(), 4 * ROW_BLOCK)


def _blocks(size: int, block: int) -> int:
    return -(-size // block)  # triton.cdiv takes microseconds
