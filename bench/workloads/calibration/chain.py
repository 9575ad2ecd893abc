"""Additions that each wait for the last.

They touch 32 KiB and draw little power, so the kernel takes as long whether a timer flushes the
cache or not, and however long the GPU has been busy.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 128  # a value for each thread


@triton.jit
def _chain(Values: tl.tensor, Additions: tl.tensor, Sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(Values + at)
    for _ in range(tl.load(Additions)):
        total += 1.0
    tl.store(Sums + at, total)


def add_one_by_one(values: Tensor, additions: Tensor) -> Tensor:
    sums = torch.empty_like(values)
    _chain[(len(values) // BLOCK,)](values, additions, sums, BLOCK)
    return sums
