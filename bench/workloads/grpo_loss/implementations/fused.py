"""Our kernels."""

from typing import Any

from torch import Tensor

from bench.workloads.grpo_loss.objective import Batch, Objective, loss_terms
from rlsweep import fused_grpo_loss, fused_logprobs


def loss(
    batch: Batch,
    objective: Objective,
    accumulate_fp32: bool,
    chunk_tokens: int | None,
    tma: bool = True,
) -> Tensor:
    result: Tensor = fused_grpo_loss(
        batch.hidden,
        batch.weight,
        batch.token_ids,
        batch.mask,
        batch.advantages,
        batch.old_logps,
        batch.ref_logps if objective.beta else None,
        **vars(objective),
        accumulate_fp32=accumulate_fp32,
        chunk_tokens=chunk_tokens,
        bias=batch.bias,
        logit_scale=batch.logit_scale,
        softcap=batch.softcap,
        tma=tma,
    ).loss
    return result


def through_logprobs(batch: Batch, objective: Objective, **options: Any) -> Tensor:
    """As a trainer calls it, with the objective in PyTorch. `options` are its keywords."""
    logps, _ = fused_logprobs(
        batch.hidden,
        batch.weight,
        batch.token_ids,
        batch.mask,
        temperature=objective.temperature,
        **batch.transforms(),
        **options,
    )
    return loss_terms(logps, batch, objective).sum()
