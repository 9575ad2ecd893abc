"""The kernel: a row stays in registers while its sums of squares go round the ranks."""

import math
from contextlib import nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.processors import processors
from rlsweep.kernels.qknorm.exchange import Exchange
from rlsweep.kernels.qknorm.triton_exchange import add_peers
from rlsweep.kernels.triton_overlap import await_earlier_kernels, overlap_options

# With padding. Few warps wait least at their barriers; more values would not fit the registers.
WARP_VALUES = 1152
MAX_WARPS = 16
REGISTERS = 128  # of a thread, where programs must all be resident
PROCESSOR_REGISTERS = 65536


def normalise(
    q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float, exchange: Exchange | None
) -> None:
    (tokens, q_width), k_width, device = q.shape, k.shape[1], q.device
    is_reachable = device == exchange.mailbox.device if exchange else q.is_cuda
    if not (is_reachable or triton.knobs.runtime.interpret):
        raise ValueError(f"q: is on {device}, and must be on this rank's GPU")
    blocks = triton.next_power_of_2(q_width), triton.next_power_of_2(k_width)
    warps = min(MAX_WARPS, triton.next_power_of_2(triton.cdiv(sum(blocks), WARP_VALUES)))
    programs, world_size, options = tokens, 1, {}
    peers: tuple[object, ...] = (None, None, None, 0, 0, 0)
    if exchange:
        _, capacity, world_size, _ = exchange.mailbox.shape
        buffers = (exchange.addresses, exchange.calls, exchange.late)
        peers = (*buffers, exchange.rank, capacity, math.ceil(1e3 * exchange.timeout_s))
        # A program that waits for a peer's must not keep that one's counterpart from starting.
        resident = processors(device) * PROCESSOR_REGISTERS // (32 * warps * REGISTERS)
        programs, options = min(programs, resident), {"maxnreg": REGISTERS}
    with torch.cuda.device(device) if q.is_cuda else nullcontext():
        _qk_norm[(programs,)](
            q, k, q_weight, k_weight, q.stride(0), k.stride(0), tokens, eps, *peers,
            world_size, q_width, k_width, *blocks, 32 * warps,
            num_warps=warps, **options, **overlap_options(device),
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "rank", "capacity", "timeout_ms"])
def _qk_norm(
    Q: tl.tensor, K: tl.tensor, QWeight: tl.tensor, KWeight: tl.tensor, q_stride: int,
    k_stride: int, tokens: int, eps: float, Addresses: tl.tensor, Calls: tl.tensor,
    Late: tl.tensor, rank: int, capacity: int, timeout_ms: int,
    WORLD: tl.constexpr, Q_WIDTH: tl.constexpr, K_WIDTH: tl.constexpr, Q_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr, THREADS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernels(OVERLAP)
    q_columns, k_columns = tl.arange(0, Q_BLOCK), tl.arange(0, K_BLOCK)
    in_q, in_k, programs = q_columns < Q_WIDTH, k_columns < K_WIDTH, tl.num_programs(0)
    first = tl.program_id(0).to(tl.int64)
    next_q = tl.load(Q + first * q_stride + q_columns, in_q, other=0.0)
    next_k = tl.load(K + first * k_stride + k_columns, in_k, other=0.0)
    for row in range(first, tokens if WORLD > 1 else first + 1, programs):
        q, k = next_q.to(tl.float32), next_k.to(tl.float32)
        q_sum, k_sum = tl.sum(q * q), tl.sum(k * k)
        if WORLD > 1:  # the next row comes from memory while the sums travel
            ahead = row + programs
            more_q, more_k = (
                tl.where(ahead < tokens, in_q, False),
                tl.where(ahead < tokens, in_k, False),
            )
            next_q = tl.load(Q + ahead * q_stride + q_columns, more_q, other=0.0)
            next_k = tl.load(K + ahead * k_stride + k_columns, more_k, other=0.0)
            q_sum, k_sum = add_peers(
                q_sum, k_sum, row, Addresses, Calls, Late, rank, capacity, timeout_ms, WORLD,
                THREADS,
            )  # fmt: skip
        # The weights come from the cache, and only now: held meanwhile, they would cost registers.
        q *= tl.rsqrt(q_sum / (Q_WIDTH * WORLD) + eps) * tl.load(QWeight + q_columns, in_q)
        k *= tl.rsqrt(k_sum / (K_WIDTH * WORLD) + eps) * tl.load(KWeight + k_columns, in_k)
        tl.store(Q + row * q_stride + q_columns, q, in_q)
        tl.store(K + row * k_stride + k_columns, k, in_k)
