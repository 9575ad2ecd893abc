"""SGLang's unfused path for MiniMax-M2: two Triton kernels around its own all-reduce."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from sglang.kernels.ops.communication.all_reduce import get_all_reduce_module
from sglang.srt.distributed.device_communicators.configs.custom_all_reduce_v2 import (
    get_supported_world_sizes,
)
from sglang.srt.models.minimax_m2 import rms_apply_serial, rms_sumsq_serial
from torch import Tensor

from bench.core.errors import Unavailable
from bench.workloads.tp_qknorm.implementations.sglang_comm import open_communicator
from bench.workloads.tp_qknorm.interface import Sizes


class SglangThreeStep:
    _communicator: Any = None  # as in SGLang, one rank needs none

    def setup(self, group: Any, sizes: Sizes) -> None:
        self._sizes = sizes
        if sizes.world_size > 1:
            if sizes.world_size not in get_supported_world_sizes():
                raise Unavailable(f"SGLang's all-reduce does not take {sizes.world_size} ranks")
            get_all_reduce_module(torch.float32, sizes.world_size)
            self._communicator = open_communicator()

    def capturing(self) -> AbstractContextManager[object]:
        """Lets the all-reduce use the algorithms that SGLang picks inside a graph."""
        return self._communicator.capture() if self._communicator else nullcontext()

    def __call__(
        self, q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor
    ) -> tuple[Tensor, Tensor]:
        sums, sizes = rms_sumsq_serial(q, k), self._sizes
        if self._communicator:
            if not self._communicator.should_custom_ar(sums):
                raise Unavailable(f"SGLang leaves an all-reduce of {sums.nbytes} bytes to NCCL")
            sums = self._communicator.custom_all_reduce(sums)
        q, k = rms_apply_serial(q, k, q_weight, k_weight, sums, sizes.world_size, sizes.eps)
        return q, k

    def close(self) -> None:
        if self._communicator:
            self._communicator.close()
