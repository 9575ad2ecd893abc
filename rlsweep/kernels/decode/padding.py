"""Which places of a batch hold a real token."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def read_prompts(input_ids: Any, attention_mask: Any, vocab_size: int) -> list[NDArray[np.int64]]:
    """Each row's tokens without its padding, on the host. Raises ValueError."""
    ids = read_integers(input_ids, "input_ids")
    if ids.ndim != 2 or not ids.size:
        raise ValueError("input_ids: must be token ids of shape [rows, tokens], and not empty")
    real = np.ones(ids.shape, bool)
    if attention_mask is not None:
        is_tensor = isinstance(attention_mask, Tensor)
        real = np.asarray(attention_mask.bool().cpu() if is_tensor else attention_mask, bool)
    if real.shape != ids.shape:
        raise ValueError(f"attention_mask: has shape {list(real.shape)}, unlike input_ids")
    if not real.any(1).all():
        raise ValueError("attention_mask: leaves a row with no prompt")
    if (real & ((ids < 0) | (ids >= vocab_size))).any():
        raise ValueError(f"input_ids: must be from 0 to {vocab_size - 1}")
    return [row[kept] for row, kept in zip(ids, real, strict=True)]


def read_integers(values: Any, name: str) -> NDArray[np.int64]:
    """From Python, NumPy or PyTorch, on any device. Raises ValueError."""
    if isinstance(values, set | frozenset | list | tuple):
        values = [value.tolist() if isinstance(value, Tensor) else value for value in values]
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: must be integers, in rows of one length") from error
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name}: must be integers, not {array.dtype}")
    return array.astype(np.int64)


def completion_mask(tokens: Tensor, eos_token_ids: Tensor) -> Tensor:
    """Each row up to and including its first EOS. It does not depend on which id pads."""
    ends = torch.isin(tokens, eos_token_ids)
    return ends.cumsum(1) == ends
