"""The kernel: a row stays in registers while its sums of squares go round the ranks."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.kernels.processors import processors
from bench.kernels.qknorm.exchange import Exchange
from bench.kernels.qknorm.triton_exchange import add_peers
from bench.kernels.triton_overlap import await_earlier_kernels, overlap_options

PROGRAM_VALUES = 8192 + 1024  # the most, with padding, unless one row has more
MAX_ROWS = 8
REGISTERS = 128  # of a thread, when there are peers
PROCESSOR_REGISTERS = 65536


class Tiling(NamedTuple):
    rows: int
    warps: int


def tiling_for(padded_width: int, has_peers: bool) -> Tiling:
    rows = min(MAX_ROWS, triton.next_power_of_2(PROGRAM_VALUES // padded_width + 1) // 2)
    return Tiling(max(1, rows), 8 if padded_width <= PROGRAM_VALUES else 16)


def normalise(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, exchange: Exchange | None
) -> None:
    (tokens, q_width), k_width, device = q.shape, k.shape[1], q.device
    blocks = triton.next_power_of_2(q_width), triton.next_power_of_2(k_width)
    rows, warps = tiling_for(sum(blocks), exchange is not None)
    programs, world_size, options = triton.cdiv(tokens, rows), 1, {}
    peers: tuple[object, ...] = (None, None, None, 0, 0, 0)
    if exchange:
        _, capacity, world_size, _ = exchange.mailbox.shape
        buffers = (exchange.addresses, exchange.calls, exchange.late)
        peers = (*buffers, exchange.rank, capacity, int(1e9 * exchange.timeout_s))
        # A program that waits for a peer's must not keep that one's counterpart from starting.
        resident = processors(device) * PROCESSOR_REGISTERS // (32 * warps * REGISTERS)
        programs, options = min(programs, resident), {"maxnreg": REGISTERS}
    lanes = max(32 * warps // rows, triton.next_power_of_2(2 * world_size))
    with torch.cuda.device(device) if q.is_cuda else nullcontext():
        _qk_norm[(programs,)](
            q, k, q_weight, k_weight, q.stride(0), k.stride(0), tokens, eps, *peers,
            world_size, q_width, k_width, *blocks, rows, lanes,
            num_warps=warps, **options, **overlap_options(device),
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "rank", "capacity", "timeout_ns"])
def _qk_norm(
    Q: tl.tensor, K: tl.tensor, QWeight: tl.tensor, KWeight: tl.tensor, q_stride: int,
    k_stride: int, tokens: int, eps: float, Addresses: tl.tensor,
    Calls: tl.tensor, Late: tl.tensor, rank: int, capacity: int, timeout_ns: int,
    WORLD: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, Q_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(OVERLAP)
    q_columns, k_columns = tl.arange(0, Q_BLOCK)[None, :], tl.arange(0, K_BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        rows = first + tl.arange(0, ROWS)
        far, present = rows.to(tl.int64)[:, None], (rows < tokens)[:, None]
        q_places, q_inside = Q + far * q_stride + q_columns, present & (q_columns < Q_WIDTH)
        k_places, k_inside = K + far * k_stride + k_columns, present & (k_columns < K_WIDTH)
        q, k = tl.load(q_places, q_inside, other=0.0), tl.load(k_places, k_inside, other=0.0)
        q, k = q.to(tl.float32), k.to(tl.float32)
        q_sums, k_sums = tl.sum(q * q, 1), tl.sum(k * k, 1)
        if WORLD > 1:
            q_sums, k_sums = add_peers(
                q_sums, k_sums, rows, tokens, Addresses, Calls, Late, rank, capacity,
                timeout_ns, WORLD, LANES,
            )  # fmt: skip
        q *= tl.rsqrt(q_sums / (Q_WIDTH * WORLD) + eps)[:, None]
        k *= tl.rsqrt(k_sums / (K_WIDTH * WORLD) + eps)[:, None]
        # From the cache, and only now: held meanwhile, they would halve the rows in flight.
        q_weight = tl.load(QWeight + q_columns, q_inside)
        k_weight = tl.load(KWeight + k_columns, k_inside)
        tl.store(q_places, q * q_weight, q_inside)
        tl.store(k_places, k * k_weight, k_inside)
