"""The head's steps as Triton launches. `torch_ops` defines what each one computes."""

from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from bench.kernels.grpo import triton_kernels as kernels

ROW_BLOCK = 1024


class Tiling(NamedTuple):
    tokens: int
    vocab: int
    depth: int
    warps: int
    stages: int
    programs: int
    split_epilogue: bool = False
    flatten: bool = True


@cache
def tiling_for(device: torch.device) -> Tiling:
    properties = torch.cuda.get_device_properties(device)
    if properties.major == 9:
        return Tiling(128, 256, 64, warps=8, stages=3, programs=properties.multi_processor_count)
    # Untuned: small enough for the shared memory of any GPU since Ampere.
    return Tiling(128, 128, 32, warps=4, stages=3, programs=2 * properties.multi_processor_count)


def gather(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, positions: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(positions)
    rows = weight.new_empty(count, weight.shape[1])
    targets = positions.new_empty(count, dtype=torch.int32)
    logits = positions.new_empty(count, dtype=torch.float32)
    kernels.gather[(count,)](
        hidden, weight, token_ids, positions, rows, targets, logits, scale,
        hidden.shape[1], *hidden.stride(), *token_ids.stride(), *weight.shape, ROW_BLOCK,
    )  # fmt: skip
    return rows, targets, logits


def exponentiate(
    rows: Tensor,
    weight: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    scale: float,
    headroom: float,
    exps: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tiling = tiling_for(rows.device)
    width = tiling.vocab // 2 if tiling.split_epilogue else tiling.vocab
    raised = torch.zeros_like(target_logits)
    sums = raised.new_empty(triton.cdiv(len(weight), tiling.vocab), len(rows))
    tiles = (
        TensorDescriptor.from_tensor(rows, [tiling.tokens, tiling.depth]),
        TensorDescriptor.from_tensor(weight, [tiling.vocab, tiling.depth]),
        None if exps is None else TensorDescriptor.from_tensor(exps, [tiling.tokens, width]),
    )
    # The second launch returns at once unless a row was raised, so the host never has to ask.
    for redo in (False, True):
        kernels.exp_gemm[(tiling.programs,)](
            *tiles, targets, target_logits, raised, sums, scale, headroom, len(rows),
            *weight.shape, tiling.tokens, tiling.vocab, tiling.depth, tiling.programs, redo,
            tiling.split_epilogue, tiling.flatten,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
    return sums.sum(0), raised


def write_hidden_rows(
    grad_hidden: Tensor,
    positions: Tensor,
    mixed: Tensor,
    spread: Tensor,
    weight: Tensor,
    targets: Tensor,
    pull: Tensor,
) -> None:
    hidden_size = weight.shape[1]
    kernels.write_hidden_rows[(len(positions), triton.cdiv(hidden_size, ROW_BLOCK))](
        grad_hidden, positions, mixed, spread, weight, targets, pull, hidden_size, ROW_BLOCK
    )


def add_target_rows(
    grad_weight: Tensor, targets: Tensor, hidden: Tensor, positions: Tensor, pull: Tensor
) -> None:
    hidden_size = hidden.shape[2]
    sorted_targets, order = targets.int().sort(stable=True)
    kernels.add_target_rows[(len(targets), triton.cdiv(hidden_size, ROW_BLOCK))](
        grad_weight, sorted_targets, order, hidden, positions, pull, len(targets),
        hidden.shape[1], *hidden.stride(), hidden_size, ROW_BLOCK,
    )  # fmt: skip


def scale_in_place(tensor: Tensor, factor: Tensor) -> None:
    programs = 8 * tiling_for(tensor.device).programs
    kernels.scale_unless_one[(programs,)](tensor, factor, tensor.numel(), 4 * ROW_BLOCK)
