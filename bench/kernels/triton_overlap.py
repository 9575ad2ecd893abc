"""Programmatic dependent launch: a kernel starts while the one before it is still running."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def can_overlap(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap_options(device: torch.device) -> dict[str, bool]:
    """For the launch of a kernel whose last parameter is `OVERLAP`."""
    return {"OVERLAP": True, "launch_pdl": True} if can_overlap(device) else {"OVERLAP": False}


@triton.jit
def await_earlier_kernels(OVERLAP: tl.constexpr) -> None:
    """Before this, a program may neither write, nor read what they write."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
