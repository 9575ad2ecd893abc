"""Queries and keys as attention needs them, and the places of keys and values in the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlsweep.kernels.decode import cache
from rlsweep.kernels.decode.batch import Batch
from rlsweep.kernels.decode.triton_parts import sum_parts
from rlsweep.kernels.decode.weights import Attention

PAGE = tl.constexpr(cache.PAGE_TOKENS)
STORE_HEADS = 8  # in one program


def head_arguments(parts: Tensor, attention: Attention, batch: Batch) -> dict[str, Any]:
    """The arguments that all kernels of attention share."""
    rotation, norms = batch.rotations.get(attention.rope), attention.qk_norms
    return {
        "Qkv": parts,
        "Cosines": None if rotation is None else rotation[0],
        "Sines": None if rotation is None else rotation[1],
        "Positions": batch.positions,
        "PromptLengths": batch.prompt_lengths,
        "Tables": batch.tables,
        "table_stride": batch.tables.stride(0),
        "layer_offset": attention.layer * batch.cache.layer_stride,
        "part_stride": parts.stride(0) * (len(parts) > 1),
        "eps": norms[0].eps if norms else 0.0,
        "OFFSET": norms[0].offset if norms else 0.0,
        "PARTS": len(parts),
        "HEADS": attention.heads,
        "KV_HEADS": attention.kv_heads,
        "D": attention.head_dim,
        "BLOCK_D": block_dims(attention),
    }


def block_dims(attention: Attention) -> int:
    return max(16, int(triton.next_power_of_2(attention.head_dim)))


def gains(attention: Attention) -> list[Tensor | None]:
    """Of the queries' norm and of the keys'. They get one type, since one load reads both."""
    if not attention.qk_norms:
        return [None, None]
    query, key = (norm.weight for norm in attention.qk_norms)
    assert query is not None and key is not None
    return [gain.to(torch.promote_types(query.dtype, key.dtype)) for gain in (query, key)]


def store(parts: Tensor, attention: Attention, batch: Batch) -> None:
    """For a prefill, whose one part has the cache's type."""
    block = min(STORE_HEADS, triton.next_power_of_2(attention.kv_heads))
    _store[parts.shape[1], triton.cdiv(attention.kv_heads, block)](
        gains(attention)[1], batch.owners, **head_arguments(parts, attention, batch),
        BLOCK_HEADS=block, num_warps=max(1, block // 2),
    )  # fmt: skip


@triton.jit
def place_of(position: tl.tensor, prompt: tl.tensor) -> tl.tensor:
    """Where a position lies in its row's pages. The row's own tokens begin on a new page."""
    return position + tl.where(position >= prompt, tl.cdiv(prompt, PAGE) * PAGE - prompt, 0)


@triton.jit
def page_at(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit
def load_rotation(
    Cosines: tl.tensor, Sines: tl.tensor, positions: tl.tensor, dims: tl.tensor, mask: tl.tensor,
    D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor] | None:  # fmt: skip
    rotation = None
    if Cosines is not None:
        angles = tl.maximum(positions, 0) * D + dims
        rotation = tl.load(Cosines + angles, mask, 0.0), tl.load(Sines + angles, mask, 0.0)
    return rotation


@triton.jit
def positioned(
    Heads: tl.tensor, dims: tl.tensor, mask: tl.tensor, Gain: tl.tensor,
    rotation: tl.tuple, eps: float, part_stride: int,
    OFFSET: tl.constexpr, PARTS: tl.constexpr, D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Queries or keys, normed and rotated. The last axis is `dims`."""
    x = sum_parts(Heads + dims, mask, part_stride, PARTS)
    if rotation is not None:
        other_half = (dims + D // 2) % D
        partner = sum_parts(Heads + other_half, mask, part_stride, PARTS)
        if Gain is not None:
            scale = tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / D + eps)
            # The mask gives the gains the heads' shape, which spares a change of layout.
            x *= scale * (tl.load(Gain + dims, mask, other=0.0).to(tl.float32) + OFFSET)
            gain = tl.load(Gain + other_half, mask, other=0.0).to(tl.float32)
            partner *= scale * (gain + OFFSET)
        cos, sin = rotation
        x = x * cos + tl.where(dims < D // 2, -partner, partner) * sin
    return x


@triton.jit(do_not_specialize=["table_stride"])
def _store(
    KGain: tl.tensor, Owners: tl.tensor, Qkv: tl.tensor, Cosines: tl.tensor, Sines: tl.tensor,
    Positions: tl.tensor, PromptLengths: tl.tensor, Tables: tl.tensor,
    table_stride: int, layer_offset: int, part_stride: int, eps: float,
    OFFSET: tl.constexpr, PARTS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0)
    heads = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS))[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    inside = (heads < KV_HEADS) & (dims < D)
    owner, position = tl.load(Owners + token), tl.load(Positions + token).to(tl.int32)
    place = place_of(position, tl.load(PromptLengths + owner).to(tl.int32))
    Page = page_at(tl.load(Tables + owner * table_stride + place // PAGE), Qkv.dtype.element_ty)
    Keys = Qkv + (token.to(tl.int64) * (HEADS + 2 * KV_HEADS) + HEADS + heads) * D
    rotation = load_rotation(Cosines, Sines, position, dims, dims < D, D)
    keys = positioned(Keys, dims, inside, KGain, rotation, eps, part_stride, OFFSET, PARTS, D)
    values = sum_parts(Keys + KV_HEADS * D + dims, inside, part_stride, PARTS)
    Places = Page + layer_offset + (heads * PAGE + place % PAGE) * D + dims
    tl.store(Places, keys, inside)
    tl.store(Places + KV_HEADS * PAGE * D, values, inside)
