"""Attention in which a token sees only itself and the earlier tokens of its own sequence.

The host looks at the packs and picks a layout, whose type says how the device attends.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from rlsweep.kernels.packing.packs import Packs
from rlsweep.kernels.packing.private import cudnn_attention

CUDNN_MASKS, CUDNN_SPANS = 8.0, 9.0  # the compute capabilities that they need
CUDNN_MAX_HEAD_DIM = 128
FEWEST_SPANS = 8
BLOCKS, SMALLEST_BLOCK = 8, 128


class Spans(NamedTuple):
    """For cuDNN, at the cost of each sequence's own pairs. A pack's padding is its last span."""

    lengths: Any  # [packs, spans]; -1 fills the rest
    offsets: Any  # [packs, spans + 1]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Masked:
    """For cuDNN before Hopper, at the cost of all causal pairs in a pack."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Band:
    """For any device: each block of queries meets only the keys within `reach` before it."""

    block: int
    reach: int


Layout = Spans | Masked | Band


def cudnn_capability(mesh: Mesh, dtype: Any, head_dim: int) -> float:
    """The GPU's; 0 where cuDNN cannot attend."""
    device = mesh.devices.flat[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version.lower()
    suits = jnp.dtype(dtype).itemsize == 2 and head_dim <= CUDNN_MAX_HEAD_DIM and head_dim % 8 == 0
    return float(device.compute_capability) if is_cuda and suits else 0.0


def choose_layout(packs: Packs, capability: float) -> Layout:
    length = packs.tokens.shape[1]
    if capability >= CUDNN_SPANS:
        return _find_spans(packs.segments)
    if capability >= CUDNN_MASKS and length % 2 == 0:
        return Masked()
    block = max(SMALLEST_BLOCK, -(-length // BLOCKS))
    return Band(block, -(-int(packs.positions.max()) // block) * block)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, layout: Layout, mesh: Mesh
) -> jax.Array:
    """Each is [packs, length, heads, size]."""
    if isinstance(layout, Band):
        return _in_band(q, k, v, segments, layout)
    heads, rows = P("fsdp", None, "tp", None), P("fsdp")
    specs = (heads, heads, heads, rows, rows)
    sharded = jax.shard_map(_by_cudnn, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return sharded(q, k, v, segments, layout)


def _find_spans(segments: NDArray[np.int32]) -> Spans:
    """Their number is a power of two, so that few shapes are compiled."""
    edges = [np.flatnonzero(np.diff(row, prepend=-1, append=-1)) for row in segments]
    count = max(FEWEST_SPANS, 1 << (max(map(len, edges)) - 2).bit_length())
    lengths, offsets = (np.full((len(edges), count + more), -1, np.int32) for more in (0, 1))
    for row, found in enumerate(edges):
        lengths[row, : len(found) - 1], offsets[row, : len(found)] = np.diff(found), found
    return Spans(lengths, offsets)


def _in_band(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, band: Band
) -> jax.Array:
    places, blocks = jnp.arange(q.shape[1]), []
    for start in range(0, q.shape[1], band.block):
        own = slice(start, start + band.block)
        seen = slice(max(0, start - band.reach), own.stop)
        mask = _same(segments[:, own], segments[:, seen]) & (places[own, None] >= places[seen])
        blocks.append(jax.nn.dot_product_attention(q[:, own], k[:, seen], v[:, seen], mask=mask))
    return jnp.concatenate(blocks, axis=1)


def _by_cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, layout: Spans | Masked
) -> jax.Array:
    if isinstance(layout, Masked):
        mask = _same(segments, segments)
        return jax.nn.dot_product_attention(
            q, k, v, mask=mask, is_causal=True, implementation="cudnn"
        )
    # JAX 0.10 strides the keys' offsets by the queries' heads.
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    cudnn = cudnn_attention()
    attended: jax.Array = cudnn.dot_product_attention(
        q, k, v,
        q_seqlen=layout.lengths, kv_seqlen=layout.lengths,
        q_offsets=layout.offsets, kv_offsets=layout.offsets,
        scale=q.shape[-1] ** -0.5, mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )  # fmt: skip
    return attended


def _same(of_queries: jax.Array, of_keys: jax.Array) -> jax.Array:
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]
