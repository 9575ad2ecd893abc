"""What `fused_grpo_loss` refuses."""

import math

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.workspace import Inputs

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo")
IMPORTANCE_LEVELS = ("token", "sequence")


def check_inputs(inputs: Inputs, mask: Tensor, advantages: Tensor) -> None:
    """All that the first GEMM relies on."""
    hidden, weight, token_ids = inputs[:3]
    if hidden.ndim != 3 or weight.ndim != 2 or hidden.shape[2] != weight.shape[1]:
        raise ValueError(
            "hidden must be [B, S, H] and weight [V, H], "
            f"not {list(hidden.shape)} and {list(weight.shape)}"
        )
    if hidden.dtype != weight.dtype or hidden.dtype not in FLOAT_TYPES:
        raise ValueError(
            "hidden and weight must both be bf16, fp16 or fp32, "
            f"not {hidden.dtype} and {weight.dtype}"
        )
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"token_ids must be int32 or int64, not {token_ids.dtype}")
    grid, device = hidden.shape[:2], hidden.device
    _require_place("weight", weight, weight.shape, device)
    _require_place("token_ids", token_ids, grid, device)
    _require_place("mask", mask, grid, device)
    _require_place("advantages", advantages, grid[:1], device)
    _require_positive("temperature", inputs.temperature)
    _require_positive("chunk_tokens", inputs.chunk_tokens)


def check_objective(objective: Objective) -> None:
    mask = objective.raw_mask
    _require_place("old_logps", objective.old_logps, mask.shape, mask.device)
    _require_place("ref_logps", objective.ref_logps, mask.shape, mask.device)
    if objective.loss_type not in LOSS_TYPES:
        raise ValueError(f"loss_type must be one of {LOSS_TYPES}, not {objective.loss_type!r}")
    if objective.importance_level not in IMPORTANCE_LEVELS:
        raise ValueError(
            f"importance_level must be one of {IMPORTANCE_LEVELS}, "
            f"not {objective.importance_level!r}"
        )
    if objective.beta and objective.ref_logps is None:
        raise ValueError(f"beta={objective.beta} needs ref_logps")
    if not (objective.epsilon_low >= 0 and objective.epsilon_high >= 0):
        raise ValueError("epsilon_low and epsilon_high must not be negative")
    _require_positive("max_completion_length", objective.max_completion_length)


def _require_place(
    name: str, tensor: Tensor | None, shape: torch.Size, device: torch.device
) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.device != device):
        raise ValueError(
            f"{name} must be {list(shape)} on {device}, not {list(tensor.shape)} on {tensor.device}"
        )


def _require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be above zero, not {value}")
