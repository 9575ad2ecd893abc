"""Our own kernel."""

from typing import Any

from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.tp_qknorm.interface import Sizes
from rlsweep import FusedQKNorm
from rlsweep.kernels.errors import UnsupportedDevice
from rlsweep.kernels.qknorm.norm import MAX_WIDTH, MAX_WORLD_SIZE


class Fused:
    def setup(self, group: Any, sizes: Sizes) -> None:
        if sizes.q_width + sizes.k_width > MAX_WIDTH * sizes.world_size:
            raise Unavailable(f"takes q and k at most {MAX_WIDTH} wide together on a rank")
        if sizes.world_size > MAX_WORLD_SIZE:
            raise Unavailable(f"takes at most {MAX_WORLD_SIZE} ranks")
        try:
            self._norm = FusedQKNorm(group, sizes.tokens, sizes.eps)
        except UnsupportedDevice as error:
            raise Unavailable(str(error).removeprefix("group: ")) from None

    def reset(self) -> None:
        self._norm.raise_if_late()

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self._norm(q, k, q_weight, k_weight)
