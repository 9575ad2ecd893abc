"""`fused_logprobs` and its place in autograd."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlsweep.kernels.grpo.sharded import gathered, is_sharded


class Logprobs(NamedTuple):
    logps: Tensor  # fp32, zero where masked
    entropy: Tensor | None  # the same; None unless asked for


@torch.compiler.disable  # its shapes depend on the mask's values
def fused_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    entropy: bool = True,
    chunk_tokens: int | None = None,
) -> Logprobs:
    """The log-probs of `token_ids` and the entropies, from logits that are never held whole."""
    if is_sharded(weight):
        weight = gathered(weight, hidden.dtype)
    if bias is not None and is_sharded(bias):
        bias = gathered(bias, hidden.dtype)

    def score(rows: Tensor, targets: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(rows, weight, bias).float() * logit_scale
        if softcap is not None:
            logits = softcap * (logits / softcap).tanh()
        logps = (logits / temperature).log_softmax(1)
        return torch.stack([logps.gather(1, targets[:, None])[:, 0], -(logps.exp() * logps).sum(1)])

    mask = torch.ones_like(token_ids, dtype=torch.bool) if mask is None else mask.bool()
    size = chunk_tokens or 2048
    chunks = zip(hidden[mask].split(size), token_ids[mask].long().split(size), strict=True)
    scores = torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], 1)
    logps, entropies = (row.new_zeros(mask.shape).masked_scatter(mask, row) for row in scores)
    return Logprobs(logps, entropies if entropy else None)
