"""Programmatic dependent launch: a kernel starts while the one before it is still running."""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from rlsweep.kernels.dependent_launch import IS_ALLOWED


@cache
def can_overlap(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (9, 0)


def overlap_options(device: torch.device) -> dict[str, bool]:
    """For the launch of a kernel whose last parameter is `OVERLAP`."""
    is_on = can_overlap(device) and IS_ALLOWED.get()
    return {"OVERLAP": True, "launch_pdl": True} if is_on else {"OVERLAP": False}


@triton.jit
def admit_next_kernel(OVERLAP: tl.constexpr) -> None:
    """Sooner than `await_earlier_kernels` would."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def await_earlier_kernels(OVERLAP: tl.constexpr) -> None:
    """Before this, a program may neither write, nor read what they write."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def start_beside(IS_BESIDE: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """Starts a kernel that may run beside the one before it, and needs its result only at the end.

    That one must call `await_earlier_kernels` before it admits this one. Everything earlier has
    then finished, and may be read. Until `finish_beside`, nothing may be written that
    the one before might read or write, which includes any tensor that was just allocated.
    """
    if IS_BESIDE:
        admit_next_kernel(OVERLAP)
    else:
        await_earlier_kernels(OVERLAP)


@triton.jit
def finish_beside(IS_BESIDE: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    if IS_BESIDE and OVERLAP:
        gdc_wait()


@triton.jit
def prefetch(Starts: tl.tensor, counts: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Asks for `counts` values from each start on to be brought into L2. It is only a hint."""
    if OVERLAP:
        addresses = Starts.to(tl.int64)
        sizes = counts * (Starts.dtype.element_ty.primitive_bitwidth // 8) // 16 * 16
        tl.inline_asm_elementwise(
            """{
            .reg .pred wanted;
            setp.gt.s32 wanted, $2, 0;
            @wanted cp.async.bulk.prefetch.L2.global [$1], $2;
            mov.b32 $0, 0;
            }""",
            "=r,l,r", [addresses, tl.where(addresses % 16 == 0, sizes, 0)],
            dtype=tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
