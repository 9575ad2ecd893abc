"""Plain PyTorch: the sums of squares, an all-reduce, and the scaling."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.backends.torch.compiler import compile_whole
from bench.workloads.tp_qknorm.interface import Sizes


class ThreeStep:
    def __init__(self, compiled: bool = False) -> None:
        self._normalise = compile_whole(_normalise) if compiled else _normalise

    def setup(self, group: Any, sizes: Sizes) -> None:
        self._group, self._sizes = group, sizes

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._normalise(q, k, q_weight, k_weight, self._group, self._sizes)


def _normalise(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, group: Any, sizes: Sizes
) -> tuple[Tensor, Tensor]:
    exact_q, exact_k = q.float(), k.float()
    q_sums, k_sums = exact_q.square().sum(1, True), exact_k.square().sum(1, True)
    if sizes.world_size > 1:
        sums = torch.stack([q_sums, k_sums])
        dist.all_reduce(sums, group=group)
        q_sums, k_sums = sums[0], sums[1]
    return (
        (exact_q * torch.rsqrt(q_sums / sizes.q_width + sizes.eps) * q_weight).to(q.dtype),
        (exact_k * torch.rsqrt(k_sums / sizes.k_width + sizes.eps) * k_weight).to(k.dtype),
    )
