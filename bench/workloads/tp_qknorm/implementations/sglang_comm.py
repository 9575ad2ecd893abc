"""SGLang's communicator, outside its server."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.distributed.device_communicators.custom_all_reduce_v2 import CustomAllReduceV2
from sglang.srt.distributed.parallel_state import init_world_group
from sglang.srt.runtime_context import get_parallel

from bench.backends.torch.ranks import world
from bench.core.errors import Unavailable


def open_communicator(**limits: int) -> Any:
    """After each rank has compiled its kernels: its barriers keep one from waiting on nvcc."""
    require_separate_gpus()
    device = torch.device("cuda", torch.cuda.current_device())
    communicator = CustomAllReduceV2(_world().cpu_group, device, **limits)
    if communicator.disabled:
        raise Unavailable(
            "SGLang turns CustomAllReduceV2 off for these ranks; it needs peer access between "
            "their GPUs, and NVLink for more than 2"
        )
    return communicator


def require_separate_gpus() -> None:
    if world.shares_gpus:
        raise Unavailable("SGLang's communicator needs a GPU for each rank")


@cache
def _world() -> Any:
    ranks = list(range(dist.get_world_size()))
    world = init_world_group(ranks, torch.cuda.current_device(), "nccl")
    get_parallel().override_permanently(world_group=world)
    return world
