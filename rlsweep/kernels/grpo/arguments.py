"""How `fused_logprobs` and `fused_grpo_loss` read their arguments, and what they refuse."""

import math

import torch
from torch import Tensor

from rlsweep.kernels.grpo.objective import Objective
from rlsweep.kernels.grpo.sharded import gathered, is_sharded
from rlsweep.kernels.grpo.workspace import Inputs

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo")
IMPORTANCE_LEVELS = ("token", "sequence")


def read_inputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_ids: Tensor,
    mask: Tensor,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    accumulate_fp32: bool,
    chunk_tokens: int | None,
    tma: bool,
) -> Inputs:
    """Casts as autocast would, gathers DTensors, and checks all that the first GEMM relies on."""
    if is_sharded(hidden):
        raise ValueError("hidden must be this rank's own tensor, not a DTensor")
    is_autocast = torch.is_autocast_enabled(hidden.device.type)
    if is_autocast:
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    if is_sharded(weight):
        weight = gathered(weight, hidden.dtype)  # as FSDP2's mixed precision casts it
    elif is_autocast:
        weight = weight.to(hidden.dtype)
    if bias is not None:
        bias = (gathered(bias, bias.dtype) if is_sharded(bias) else bias).contiguous()
    _check_tensors(hidden, weight, bias, token_ids, mask)
    _require_positive("temperature", temperature)
    _require_positive("logit_scale", logit_scale)
    _require_positive("softcap", softcap)
    _require_positive("chunk_tokens", chunk_tokens)
    if tma not in (True, False):
        raise ValueError(f"tma must be True or False, not {tma!r}")
    scale, cap = logit_scale / temperature, None if softcap is None else softcap / logit_scale
    return Inputs(
        hidden, weight.contiguous(), bias, token_ids, scale, cap, accumulate_fp32, chunk_tokens, tma
    )


def _check_tensors(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, token_ids: Tensor, mask: Tensor
) -> None:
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
    if bias is not None and bias.dtype not in FLOAT_TYPES:
        raise ValueError(f"bias must be bf16, fp16 or fp32, not {bias.dtype}")
    if token_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"token_ids must be int32 or int64, not {token_ids.dtype}")
    grid, device = hidden.shape[:2], hidden.device
    require_place("weight", weight, weight.shape, device)
    require_place("bias", bias, weight.shape[:1], device)
    require_place("token_ids", token_ids, grid, device)
    require_place("mask", mask, grid, device)


def check_advantages(advantages: Tensor, mask: Tensor) -> None:
    if advantages.shape not in (mask.shape[:1], mask.shape) or advantages.device != mask.device:
        raise ValueError(
            f"advantages must be {list(mask.shape[:1])} or {list(mask.shape)} on {mask.device}, "
            f"not {list(advantages.shape)} on {advantages.device}"
        )


def check_objective(objective: Objective) -> None:
    mask = objective.raw_mask
    require_place("old_logps", objective.old_logps, mask.shape, mask.device)
    require_place("ref_logps", objective.ref_logps, mask.shape, mask.device)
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


def require_place(
    name: str, tensor: Tensor | None, shape: torch.Size, device: torch.device
) -> None:
    if tensor is not None and (tensor.shape != shape or tensor.device != device):
        raise ValueError(
            f"{name} must be {list(shape)} on {device}, not {list(tensor.shape)} on {tensor.device}"
        )


def _require_positive(name: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{name} must be above zero, not {value}")
