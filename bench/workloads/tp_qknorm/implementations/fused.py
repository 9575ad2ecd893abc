"""Our own kernel."""

from typing import Any

import torch
from torch import Tensor

from bench.backends.torch.ranks import world
from bench.core.errors import Unavailable
from bench.workloads.tp_qknorm.interface import Sizes
from rlsweep import FusedQKNorm
from rlsweep.kernels.qknorm.norm import MAX_WIDTH, MAX_WORLD_SIZE


class Fused:
    def setup(self, group: Any, sizes: Sizes) -> None:
        if sizes.q_width + sizes.k_width > MAX_WIDTH * sizes.world_size:
            raise Unavailable(f"takes q and k at most {MAX_WIDTH} wide together on a rank")
        if sizes.world_size > MAX_WORLD_SIZE or world.ranks[-1].node or not _reaches_peers():
            raise Unavailable(
                f"needs at most {MAX_WORLD_SIZE} ranks on one node, with peer access between GPUs"
            )
        self._norm = FusedQKNorm(group, sizes.tokens, sizes.eps)

    def reset(self) -> None:
        self._norm.raise_if_late()

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._norm(q, k, q_weight, k_weight)


def _reaches_peers() -> bool:
    gpus = range(min(len(world.ranks), torch.cuda.device_count()))
    return all(a == b or torch.cuda.can_device_access_peer(a, b) for a in gpus for b in gpus)
