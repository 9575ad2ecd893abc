"""`FusedQKNorm`: its buffers, and what it asks of its arguments."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MAX_WORLD_SIZE = 16  # a warp has a thread for each of their sums
MAX_TIMEOUT_S = 86400
MAX_WIDTH = 2**15  # of q and k together on one rank: a row stays in registers


class FusedQKNorm:
    """Normalises each rank's shards of q and k over their whole widths, in place, with one kernel.

    All ranks of `group` make it together, on their current GPUs, and then make the same calls in
    the same order, on one stream. `group=None` is a single rank. Calls can be captured in a graph.
    """

    def __init__(
        self, group: Any, max_tokens: int, eps: float = 1e-6, timeout_s: float = 60.0
    ) -> None:
        world_size = 1 if group is None else dist.get_world_size(group)
        if max_tokens < 1:
            raise ValueError(f"max_tokens={max_tokens}: must be at least 1")
        if not 0 <= eps < math.inf:
            raise ValueError(f"eps={eps}: must be finite, and at least 0")
        if not 0 < timeout_s <= MAX_TIMEOUT_S:
            raise ValueError(f"timeout_s={timeout_s}: must be above 0 and at most {MAX_TIMEOUT_S}")
        if world_size > MAX_WORLD_SIZE:
            raise ValueError(f"group: has {world_size} ranks, and at most {MAX_WORLD_SIZE} fit")
        from rlsweep.kernels.qknorm import exchange, triton_norm  # PyTorch's CPU builds lack Triton

        self._launch, self._max_tokens, self._eps = triton_norm.normalise, max_tokens, eps
        self._exchange = exchange.connect(group, max_tokens, timeout_s) if world_size > 1 else None

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        """q and k are [tokens, this rank's width], and may be slices of one projection."""
        _require_shard("q", q, q_weight, like=q)
        _require_shard("k", k, k_weight, like=q)
        if len(q) > self._max_tokens:
            raise ValueError(f"q: has {len(q)} tokens, and max_tokens is {self._max_tokens}")
        if q.shape[1] + k.shape[1] > MAX_WIDTH:
            raise ValueError(f"q and k: together at most {MAX_WIDTH} wide on a rank")
        if len(q):
            self._launch(q, k, q_weight, k_weight, self._eps, self._exchange)
        return q, k

    def raise_if_late(self) -> None:
        """Waits for the device. Raises TimeoutError if a call gave up on a peer, and wrote NaN."""
        if self._exchange and (late := int(self._exchange.late)):
            raise TimeoutError(
                f"rank {late - 1} did not send its sums in {self._exchange.timeout_s:g} s"
            )


def _require_shard(name: str, shard: Tensor, weight: Tensor, like: Tensor) -> None:
    if shard.dim() != 2 or len(shard) != len(like) or not shard.shape[1]:
        raise ValueError(f"{name}: must be [tokens, width], not {list(shard.shape)}")
    if weight.shape != shard.shape[1:]:
        raise ValueError(f"{name}_weight: must be [{shard.shape[1]}], not {list(weight.shape)}")
    if shard.shape[1] > 1 and (shard.stride(1), weight.stride(0)) != (1, 1):
        raise ValueError(f"{name} and {name}_weight: must be contiguous along the width")
    if not shard.is_floating_point() or {shard.device, weight.device} != {like.device}:
        raise ValueError(f"{name} and {name}_weight: must be floating tensors on q's device")
    if torch.is_grad_enabled() and (shard.requires_grad or weight.requires_grad):
        raise ValueError(f"{name}: FusedQKNorm has no backward; call it under torch.no_grad()")
