"""Batches and Tunix's models on a mesh with the axes `fsdp` and `tp`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def shard_rows(arrays: Any, mesh: Mesh, rows: slice = slice(None)) -> Any:
    """A tree of arrays that every host has whole, with these rows spread over `fsdp`."""
    sharding = NamedSharding(mesh, P("fsdp"))

    def place(array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array[rows].shape, sharding, array[rows].__getitem__)

    return jax.tree.map(place, arrays)


def tunix_context(model: Any, mesh: Mesh) -> AbstractContextManager[Any]:
    """The mesh, where Tunix looks for it. Its experts would take a GPU's for a TPU's."""
    has_experts = getattr(model.config, "num_experts", None)
    return nullcontext() if has_experts and mesh.devices.flat[0].platform == "gpu" else mesh
