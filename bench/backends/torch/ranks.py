"""This process as a rank of torch.distributed: its device, its group, and who its peers are."""

import os
import socket
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from bench.backends.torch import nvlink
from bench.backends.torch.private import collectives_begun
from bench.core.errors import InputError
from bench.core.hardware import HardwareConfig

# Beyond any `timeout_s`: the launcher decides when a rank hangs, and says which.
COLLECTIVE_LIMIT = timedelta(days=8)


@dataclass(frozen=True)
class RankInfo:
    rank: int
    node: int
    host: str
    pid: int
    gpu: str | None  # its kind
    uuid: str | None
    nvlink_peers: list[str] | None  # their UUIDs; None where the driver does not say


@dataclass
class World:
    """All the ranks. It stays empty in a process that is no rank."""

    ranks: list[RankInfo] = field(default_factory=list)
    calls_returned: int = 0

    @property
    def neighbours(self) -> list[RankInfo]:
        """Returns the other ranks on this one's device."""
        if not self.ranks:
            return []
        own = self.ranks[dist.get_rank()]
        return [s for s in self.ranks if s is not own and (s.host, s.uuid) == (own.host, own.uuid)]

    @property
    def shares_gpus(self) -> bool:
        uuids = [rank.uuid for rank in self.ranks if rank.uuid]
        return len(set(uuids)) < len(uuids)


world = World()


def join(hardware: HardwareConfig, on_gpu: bool) -> dict[str, Any]:
    """Makes the default process group, once, and returns the topology."""
    if not world.ranks:
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        if not hardware.launcher:
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                os.environ.setdefault(variable, "lo")
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        else:
            if on_gpu:
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            dist.init_process_group(backend, timeout=COLLECTIVE_LIMIT)
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, _describe_rank(hardware, on_gpu))
        world.ranks = ranks
        _require_like_gpus(hardware)
        if world.shares_gpus:
            _allow_sharing()
        if on_gpu and ranks[1:]:
            dist.all_reduce(torch.zeros(1, device="cuda"))  # NCCL connects at its first use
    version = ".".join(map(str, torch.cuda.nccl.version())) if on_gpu else torch.__version__
    collectives = f"{'nccl' if on_gpu else 'gloo'} {version}"
    return {"collectives": collectives, "ranks": [asdict(rank) for rank in world.ranks]}


def count_progress() -> tuple[int, int]:
    """A GPU's collectives only queue, so a rank that waits for them has left its call."""
    return collectives_begun(), world.calls_returned


def _describe_rank(hardware: HardwareConfig, on_gpu: bool) -> RankInfo:
    rank, gpu, uuid = dist.get_rank(), None, None
    if on_gpu:
        properties = torch.cuda.get_device_properties()
        gpu, uuid = properties.name, f"GPU-{properties.uuid}"
    node, peers = rank // hardware.ranks_per_node, nvlink.peers_of(uuid) if uuid else None
    return RankInfo(rank, node, socket.gethostname(), os.getpid(), gpu, uuid, peers)


def _require_like_gpus(hardware: HardwareConfig) -> None:
    if len(kinds := sorted({str(rank.gpu) for rank in world.ranks})) > 1:
        raise InputError(f"the ranks' GPUs are of different kinds: {', '.join(kinds)}")
    if world.shares_gpus and not hardware.share_device:
        raise InputError("some ranks have the same GPU; that needs hardware.share_device=true")


def _allow_sharing() -> None:
    """NCCL refuses two ranks on a GPU unless it takes them for different hosts."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{dist.get_rank()}"
    os.environ["NCCL_IB_DISABLE"] = "1"
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
