"""cut-cross-entropy."""

from inspect import signature
from typing import Any

import torch
from cut_cross_entropy import linear_cross_entropy
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.grpo_loss.objective import Batch, Objective, loss_through

KEYWORDS = frozenset(signature(linear_cross_entropy).parameters)
NEWER = "pip install 'cut-cross-entropy @ git+https://github.com/apple/ml-cross-entropy.git'"


def loss(batch: Batch, objective: Objective, **options: Any) -> Tensor:
    """`options` are keywords of `linear_cross_entropy`."""
    if unknown := options.keys() - KEYWORDS:
        raise Unavailable(f"this version takes no {min(unknown)}; for the newest: {NEWER}")
    # The versions that can sum in fp32 also take fp32 inputs.
    if batch.weight.dtype == torch.float32 and "accum_e_fp32" not in KEYWORDS:
        raise Unavailable("its backward takes 16-bit inputs only: use dtype=bf16 or fp16")
    if batch.bias is not None and "bias" not in KEYWORDS:
        raise Unavailable(
            f"this version takes no bias, which this head has; for the newest: {NEWER}"
        )

    def logps(
        hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, **_: Any
    ) -> Tensor:
        # It has no temperature or scale of its own.
        if (divisor := temperature / batch.logit_scale) != 1:
            hidden = hidden / divisor
        head: dict[str, Any] = {} if batch.bias is None else {"bias": batch.bias / divisor}
        if batch.softcap is not None:
            head["softcap"] = batch.softcap / temperature
        losses: Tensor = linear_cross_entropy(
            hidden, weight, targets, reduction="none", **head, **options
        )
        return -losses

    return loss_through(logps, batch, objective)
