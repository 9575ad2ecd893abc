"""Plain PyTorch: the sums of squares, an all-reduce, and the scaling."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.backends.torch.compiler import require_compiler
from bench.workloads.tp_qknorm.interface import Sizes


class ThreeStep:
    def __init__(self, compiled: bool = False, gpu_options: dict[str, Any] | None = None) -> None:
        """`gpu_options` are Inductor's, and hold for this function alone."""
        if compiled:
            require_compiler()
        self._compiled, self._gpu_options = compiled, gpu_options

    def setup(self, group: Any, sizes: Sizes) -> None:
        self._group, self._sizes = group, sizes
        self._normalise: Callable[..., tuple[Tensor, Tensor]] = _normalise
        if self._compiled:
            options = self._gpu_options if sizes.device.type == "cuda" else None
            self._normalise = torch.compile(
                _normalise, fullgraph=True, dynamic=False, options=options
            )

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
