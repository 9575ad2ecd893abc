"""Whole copies of parameters that are DTensors, as under FSDP2."""

import sys
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor | None) -> bool:
    # Importing the module takes a second, and whoever has a DTensor has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Every rank of the mesh must call this, and run backward through the result."""
    whole: Tensor = _Gather.apply(parameter, dtype)
    return whole


class _Gather(torch.autograd.Function):
    """Backward averages over the mesh, as FSDP2 does. `full_tensor` would keep one rank's part."""

    @staticmethod
    def forward(ctx: Any, parameter: Any, dtype: torch.dtype) -> Any:
        ctx.layout = parameter.device_mesh, parameter.placements, parameter.dtype
        return parameter.detach().to(dtype).full_tensor()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        from torch.distributed.tensor import DTensor, Partial

        mesh, placements, dtype = ctx.layout
        share = gradient.to(dtype) / mesh.size()
        summands = DTensor.from_local(share, mesh, [Partial()] * mesh.ndim)
        return summands.redistribute(mesh, placements), None
