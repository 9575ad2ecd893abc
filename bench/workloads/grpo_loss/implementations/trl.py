"""TRL's chunked log-probs, as its GRPO trainer calls them."""

from typing import Any

import trl.trainer.utils  # noqa: F401 - or the first backward is charged for this import
from torch import Tensor
from trl.kernels import ChunkedLogProbFunction

from bench.workloads.grpo_loss.objective import Batch, Objective, loss_through


def chunked(batch: Batch, objective: Objective, chunk: int) -> Tensor:
    def logps(
        hidden: Tensor, weight: Tensor, targets: Tensor, temperature: float, **_: Any
    ) -> Tensor:
        bias, softcap, logit_scale = batch.bias, batch.softcap, batch.logit_scale
        extra_outputs = ()  # the entropy and its kin are work that no peer does
        outputs: tuple[Tensor, ...] = ChunkedLogProbFunction.apply(
            hidden, weight, bias, targets, temperature, chunk, softcap, logit_scale, extra_outputs
        )
        return outputs[0]

    return loss_through(logps, batch, objective)
