"""Which places of a batch hold a real token."""

import torch
from torch import Tensor


def pack_prompts(input_ids: Tensor, mask: Tensor | None, vocab_size: int) -> tuple[Tensor, Tensor]:
    """The prompts padded on the right with zeros, and their lengths. Raises ValueError."""
    if input_ids.dim() != 2 or not input_ids.numel() or input_ids.is_floating_point():
        raise ValueError("input_ids: must be token ids of shape [rows, tokens], and not empty")
    if mask is not None and mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask: has shape {list(mask.shape)}, unlike input_ids")
    real = torch.ones_like(input_ids).bool() if mask is None else mask.to(input_ids.device).bool()
    packed = (input_ids.long() * real).gather(
        1, (~real).to(torch.uint8).argsort(dim=1, stable=True)
    )
    lengths = real.sum(1)
    shortest, longest, lowest, highest = torch.stack(
        [*lengths.aminmax(), *packed.aminmax()]
    ).tolist()
    if not shortest:
        raise ValueError("attention_mask: leaves a row with no prompt")
    if lowest < 0 or highest >= vocab_size:
        raise ValueError(f"input_ids: must be from 0 to {vocab_size - 1}")
    return packed[:, :longest], lengths


def completion_mask(tokens: Tensor, eos_token_ids: Tensor) -> Tensor:
    """Each row up to and including its first EOS. It does not depend on which id pads."""
    ends = torch.isin(tokens, eos_token_ids)
    return ends.cumsum(1) == ends
