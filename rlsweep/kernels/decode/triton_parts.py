"""Work that is split to fill the GPU. The next kernel sums the parts, in a fixed order."""

import torch
import triton
import triton.language as tl

from rlsweep.kernels.processors import processors

PROGRAMS_PER_PROCESSOR = 2


def count_parts(
    programs: int, most: int, device: torch.device, each: int = PROGRAMS_PER_PROCESSOR
) -> int:
    """Into how many to split each of `programs`, so that a processor has at most `each`."""
    return max(1, min(most, each * processors(device) // programs))


@triton.jit
def sum_parts(pointers: tl.tensor, mask: tl.tensor, stride: int, PARTS: tl.constexpr) -> tl.tensor:
    total = tl.load(pointers, mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, other=0.0).to(tl.float32)
    return total
