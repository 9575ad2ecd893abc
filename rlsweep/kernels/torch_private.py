"""The private parts of PyTorch that the kernels use."""

from types import ModuleType

import torch
from torch import Tensor


def addmm_relu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Applies the ReLU in cuBLAS's epilogue."""
    return torch._addmm_activation(bias, left, right)


def symmetric_memory() -> ModuleType:
    """Imports it late, since builds without torch.distributed lack it."""
    import torch.distributed._symmetric_memory as module

    return module
