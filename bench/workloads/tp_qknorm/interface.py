"""What an implementation is set up with, beside the process group."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sizes:
    tokens: int
    q_width: int  # before the split; a rank has its `world_size`-th part
    k_width: int
    world_size: int
    eps: float
    dtype: torch.dtype
    device: torch.device
