"""The buffers through which ranks send each other their sums."""

import socket
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlsweep.kernels.errors import UnsupportedDevice
from rlsweep.kernels.torch_private import symmetric_memory


@dataclass(frozen=True)
class Exchange:
    rank: int
    mailbox: Tensor  # int64 [2, max_tokens, world_size, 2]: by parity, row, sender, and q or k
    addresses: Tensor  # int64 [world_size]: of each rank's mailbox
    calls: Tensor  # int32 [max_tokens]: how many have included each row
    late: Tensor  # int32 [1]: one more than a rank that did not send in time, or 0
    timeout_s: float


def connect(group: Any, max_tokens: int, timeout_s: float) -> Exchange:
    require_peer_access(group)
    symmetric = symmetric_memory()
    device = torch.device("cuda", torch.cuda.current_device())
    shape = (2, max_tokens, dist.get_world_size(group), 2)
    mailbox = symmetric.empty(shape, dtype=torch.int64, device=device).zero_()
    torch.cuda.synchronize()  # before the rendezvous, after which a peer may write
    handle = symmetric.rendezvous(mailbox, group)
    dist.barrier(group)
    with device:
        addresses = torch.tensor(handle.buffer_ptrs, dtype=torch.int64)
        calls, late = (torch.zeros(size, dtype=torch.int32) for size in (max_tokens, 1))
    return Exchange(handle.rank, mailbox, addresses, calls, late, timeout_s)


def require_peer_access(group: Any) -> None:
    """Raises UnsupportedDevice on every rank, unless each can write to the GPUs of all others."""
    if torch.version.hip:
        raise UnsupportedDevice("group: the exchange between ranks is in PTX, which ROCm lacks")
    own, gpus = torch.cuda.current_device(), range(torch.cuda.device_count())
    # Ranks may number their GPUs differently, so they name them by UUID.
    uuids = [str(torch.cuda.get_device_properties(gpu).uuid) for gpu in gpus]
    barred = [uuids[i] for i in gpus if i != own and not torch.cuda.can_device_access_peer(own, i)]
    ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, (socket.gethostname(), uuids[own], barred), group)
    if len(hosts := sorted({host for host, _, _ in ranks})) > 1:
        raise UnsupportedDevice(f"group: must be on one node, and spans {', '.join(hosts)}")
    for rank, (_, _, barred) in enumerate(ranks):
        for peer, (_, uuid, _) in enumerate(ranks):
            if uuid in barred:
                raise UnsupportedDevice(
                    f"group: rank {rank}'s GPU has no peer access to rank {peer}'s; "
                    "nvidia-smi topo -p2p w shows which have"
                )
