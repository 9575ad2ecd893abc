"""Attention in which a token sees only itself and the earlier tokens of its own sequence."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

CUDNN_CAPABILITY = 9.0  # its packed layout needs Hopper
CUDNN_MAX_HEAD_DIM = 128
FEWEST_SPANS = 8


class Spans(NamedTuple):
    """Each pack's sequences and then its padding, as cuDNN takes them: -1 fills the rest."""

    lengths: Any  # [packs, spans]
    offsets: Any  # [packs, spans + 1]


def can_use_cudnn(mesh: Mesh, dtype: Any, head_dim: int) -> bool:
    device = mesh.devices.flat[0]
    return (
        device.platform == "gpu"
        and "cuda" in device.client.platform_version.lower()
        and float(device.compute_capability) >= CUDNN_CAPABILITY
        and jnp.dtype(dtype).itemsize == 2
        and head_dim <= CUDNN_MAX_HEAD_DIM
        and head_dim % 8 == 0
    )


def find_spans(segments: NDArray[np.int32]) -> Spans:
    """Their number is a power of two, so that few shapes are compiled."""
    edges = [np.flatnonzero(np.diff(row, prepend=-1, append=-1)) for row in segments]
    count = max(FEWEST_SPANS, 1 << (max(map(len, edges)) - 2).bit_length())
    lengths, offsets = (np.full((len(edges), count + more), -1, np.int32) for more in (0, 1))
    for row, found in enumerate(edges):
        lengths[row, : len(found) - 1], offsets[row, : len(found)] = np.diff(found), found
    return Spans(lengths, offsets)


def masked_attention(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> jax.Array:
    """On any device, at the cost of all pairs in a pack. q is [packs, length, heads, size]."""
    same = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans, mesh: Mesh
) -> jax.Array:
    """At the cost of each sequence's own pairs."""
    # jax.nn's wrapper has no offsets.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    def on_device(q: jax.Array, k: jax.Array, v: jax.Array, spans: Spans) -> jax.Array:
        # JAX 0.10 strides the keys' offsets by the queries' heads.
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
        attended: jax.Array = dot_product_attention(
            q, k, v,
            q_seqlen=spans.lengths, kv_seqlen=spans.lengths,
            q_offsets=spans.offsets, kv_offsets=spans.offsets,
            scale=q.shape[-1] ** -0.5, mask_type=MaskType.PADDING_CAUSAL,
        )  # fmt: skip
        return attended

    heads = P("fsdp", None, "tp", None)
    specs = (heads, heads, heads, P("fsdp"))
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return sharded(q, k, v, spans)
