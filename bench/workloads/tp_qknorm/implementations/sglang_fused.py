"""SGLang's fused CUDA kernel, set up as its MiniMax-M2 model does."""

from typing import Any

from sglang.kernels.ops.communication.all_reduce import (
    fused_parallel_qknorm,
    get_fused_parallel_qknorm_max_occupancy,
)
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.tp_qknorm.implementations.sglang_comm import open_communicator
from bench.workloads.tp_qknorm.interface import Sizes
from rlsweep.kernels.processors import processors

WORLD_SIZES = (2, 4, 8)
THREAD_BYTES, WARP, MAX_THREADS = 16, 32, 1024


class SglangFused:
    def setup(self, group: Any, sizes: Sizes) -> None:
        _require_supported(sizes)
        occupancy = get_fused_parallel_qknorm_max_occupancy(
            sizes.dtype, sizes.world_size, sizes.q_width, sizes.k_width
        )
        self._communicator = open_communicator(
            max_pull_size=0,
            max_pull_blocks=0,
            max_push_size=8 * sizes.tokens,
            max_push_blocks=processors(sizes.device) * occupancy,
        )
        self._eps, self.metrics = sizes.eps, {"occupancy": occupancy}

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        fused_parallel_qknorm(self._communicator.obj, q, k, q_weight, k_weight, self._eps)
        return q, k

    def close(self) -> None:
        if hasattr(self, "_communicator"):
            self._communicator.close()


def _require_supported(sizes: Sizes) -> None:
    """What the kernel's static assertions would say, after a minute in nvcc."""
    if sizes.world_size not in WORLD_SIZES:
        raise Unavailable("SGLang's fused kernel takes hardware.world_size=2, 4 or 8")
    each = THREAD_BYTES // sizes.dtype.itemsize
    q, k = (width // sizes.world_size for width in (sizes.q_width, sizes.k_width))
    if q % (WARP * each) or k % each or q + k > MAX_THREADS * each:
        raise Unavailable(
            f"SGLang's fused kernel needs a rank's widths to be multiples of {WARP * each} (q) "
            f"and {each} (k), and at most {MAX_THREADS * each} together; they are {q} and {k}"
        )
