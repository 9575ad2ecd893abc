"""A rollout's second half: the trainer's forward pass over the completions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def score(
    model: Any, prompts: Tensor, prompt_mask: Tensor, tokens: Tensor, scored: Tensor, scale: float
) -> Tensor:
    """Each token's log-prob, with its graph; 0 where `scored` is false."""
    mask = torch.cat([prompt_mask, scored[:, :-1]], 1)
    logits = model(
        torch.cat([prompts, tokens[:, :-1]], 1),
        attention_mask=mask,
        position_ids=(mask.cumsum(1) - 1).clamp(min=0),
        use_cache=False,
        logits_to_keep=tokens.shape[1],
    ).logits[:, -tokens.shape[1] :]
    scaled = logits.flatten(0, 1).float().mul_(scale)
    return -F.cross_entropy(scaled, tokens.flatten(), reduction="none").view_as(tokens) * scored
