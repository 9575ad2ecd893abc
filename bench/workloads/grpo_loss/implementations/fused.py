"""Our kernel."""

from torch import Tensor

from bench.workloads.grpo_loss.objective import Batch, Objective
from rlsweep import fused_grpo_loss


def loss(
    batch: Batch, objective: Objective, accumulate_fp32: bool, chunk_tokens: int | None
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
    ).loss
    return result
