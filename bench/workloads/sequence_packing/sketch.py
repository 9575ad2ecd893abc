"""A tensor as a short vector of sums with random signs, which keeps norms and distances.

Every element counts, yet a gradient of gigabytes can be handed between processes.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from bench.workloads.sequence_packing.sequences import pair_of

Sketch = NDArray[np.float64]


def scrambled_indices(
    shape: tuple[int, ...], salt: Any, token_axis: int | None = None
) -> jax.Array:
    """32 random bits for each element. Unlike jax.random's, they compile at once on a CPU.

    Along `token_axis`, twin tokens get the same bits.
    """
    bits = jnp.full(shape, salt, jnp.uint32)
    for axis in range(len(shape)):
        indices = jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        bits += (pair_of(indices) if axis == token_axis else indices) * np.uint32(0x9E3779B1)
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's finaliser
            bits = (bits ^ (bits >> shift)) * np.uint32(factor)
        bits ^= bits >> 16
    return bits


def sketch(tensor: jax.Array) -> jax.Array:
    """Along its longest axis."""
    values = tensor.astype(jnp.float32)
    signed = jnp.where(scrambled_indices(tensor.shape, 1) >> 31, -values, values)
    longest = int(np.argmax(tensor.shape))
    return signed.sum([axis for axis in range(tensor.ndim) if axis != longest])


def sketch_all(tensors: Sequence[jax.Array], mesh: Mesh) -> tuple[list[Sketch], float]:
    """With their exact norm, taken together."""
    sketches, squares = zip(*jax.device_get(list(map(_sketcher(mesh), tensors))), strict=True)
    return [found.astype(np.float64) for found in sketches], float(
        np.sum(squares, dtype=float) ** 0.5
    )


@cache
def _sketcher(mesh: Mesh) -> Any:
    @partial(jax.jit, out_shardings=NamedSharding(mesh, P()))
    def summarise(tensor: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sketch(tensor), jnp.square(tensor.astype(jnp.float32)).sum()

    return summarise
