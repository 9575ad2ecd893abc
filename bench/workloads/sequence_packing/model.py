"""Tunix's model for a point, and its weights: sharded, and the same every time."""

import math
import zlib
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen2 import params as qwen2_params
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3 import params as qwen3_params

from bench.backends.jax.ceilings import DTYPES
from bench.core.errors import InputError, describe
from bench.core.point import Point
from bench.core.shape import Shape
from bench.workloads.sequence_packing.sketch import scrambled_indices
from bench.workloads.sequence_packing.source import (
    layer_constants,
    require_divisible,
    weights_source,
)

REMATS = {"block": "BLOCK", "layer": "DECODER", "none": "NONE"}
VECTOR_SPREAD = 0.1
REFERENCE_DRIFT = 0.05  # were the two equal, the KL term would be 0, and its pass unchecked
TOKEN_AXES = {"embedder.input_embedding": 0, "lm_head.w": 1}
NUDGE = 2**-8  # changes how most weights round to bf16, and little else


def tunix_config(point: Point) -> Any:
    assert point.dtype
    shape, workload = Shape.of(point.model), point.workload
    family = qwen2 if point.model.model_type == "qwen2" else qwen3
    rope_theta, norm_eps = layer_constants(point.model)
    experts = {"num_experts": shape.experts, "num_experts_per_tok": shape.chosen_experts}
    return family.ModelConfig(
        num_layers=shape.layers,
        vocab_size=shape.vocab_size,
        embed_dim=shape.width,
        hidden_dim=shape.mlp_width,
        num_heads=shape.heads,
        head_dim=shape.head_dim,
        num_kv_heads=shape.kv_heads,
        rope_theta=rope_theta,
        norm_eps=norm_eps,
        use_tied_embedding=shape.tied,
        remat_config=family.RematConfig[REMATS[workload.remat]],
        dtype=DTYPES[point.dtype],
        param_dtype=DTYPES[workload.param_dtype],
        use_flash_attention=workload.flash_attention,
        flash_attention_block_size=workload.flash_block,
        **(experts if shape.experts else {}),
    )


def abstract_model(config: Any) -> Any:
    """With shapes for weights."""
    kind = qwen2.Qwen2 if isinstance(config, qwen2.ModelConfig) else qwen3.Qwen3
    return nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))


def tensor_names(model: Any) -> list[str]:
    """In the order of its state's leaves."""
    paths = jax.tree.leaves_with_path(nnx.to_pure_dict(nnx.state(model)))
    return [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]


class Weights:
    def __init__(self, point: Point, mesh: Mesh) -> None:
        require_divisible(point.model, *point.hardware.mesh_shape)
        self.config, self._seed = tunix_config(point), point.seed or 0
        abstract = abstract_model(self.config)
        self.names = tensor_names(abstract)
        self._graph, state = nnx.split(abstract)
        self._shapes, self._structure = jax.tree.flatten(state)
        self._shardings = jax.tree.leaves(nnx.get_named_sharding(state, mesh))
        source = weights_source(point.model)
        self._stored = self._load(source, mesh) if source else None
        self.is_nudged = False  # whether the policy's weights are moved by NUDGE

    def initial(self) -> Any:
        """A new state. Implementations may donate it."""
        if self.is_nudged:
            return self._drifted("nudge", NUDGE)
        return jax.tree.unflatten(self._structure, map(self._initial, range(len(self.names))))

    def policy(self) -> Any:
        return nnx.merge(self._graph, self.initial())

    def reference(self) -> Any:
        return nnx.merge(self._graph, self._drifted("reference", REFERENCE_DRIFT))

    def _drifted(self, label: str, share: float) -> Any:
        leaves = []
        for index, name in enumerate(self.names):
            drift = _drifter(self._shardings[index], TOKEN_AXES.get(name))
            leaves.append(drift(self._initial(index), self._key(f"{label} {name}"), share))
        return jax.tree.unflatten(self._structure, leaves)

    def _initial(self, index: int) -> Any:
        name, like, sharding = self.names[index], self._shapes[index], self._shardings[index]
        if self._stored:
            return jax.device_put(self._stored[index], sharding, may_alias=False)
        spread = VECTOR_SPREAD if like.ndim == 1 else self.config.embed_dim**-0.5
        draw = _drawer(like.shape, like.dtype, sharding, TOKEN_AXES.get(name))
        return draw(self._key(name), float(name.endswith("norm.w")), spread)

    def _key(self, name: str) -> Any:
        return np.array([self._seed, zlib.crc32(name.encode())], np.uint32)

    def _load(self, folder: str, mesh: Mesh) -> list[jax.Array]:
        """Into host memory."""
        loader = qwen2_params if isinstance(self.config, qwen2.ModelConfig) else qwen3_params
        try:
            model = loader.create_model_from_safe_tensors(
                folder, self.config, mesh, self.config.param_dtype
            )
        except (AssertionError, AttributeError, ValueError) as error:
            raise InputError(
                f"model.id={folder}: Tunix cannot load it: {describe(error)}"
            ) from error
        pairs = zip(jax.tree.leaves(nnx.state(model)), self._shardings, strict=True)
        return [
            jax.device_put(leaf, place.with_memory_kind("pinned_host")) for leaf, place in pairs
        ]


@cache
def _drawer(
    shape: tuple[int, ...], dtype: Any, sharding: NamedSharding, token_axis: int | None
) -> Any:
    @partial(jax.jit, out_shardings=sharding)
    def draw(key: jax.Array, mean: float, spread: float) -> jax.Array:
        return (mean + spread * _noise(key, shape, token_axis)).astype(dtype)

    return draw


@cache
def _drifter(sharding: NamedSharding, token_axis: int | None) -> Any:
    @partial(jax.jit, out_shardings=sharding, donate_argnums=0)
    def drift(weight: jax.Array, key: jax.Array, share: float) -> jax.Array:
        return (weight * (1 + share * _noise(key, weight.shape, token_axis))).astype(weight.dtype)

    return drift


def _noise(key: jax.Array, shape: tuple[int, ...], token_axis: int | None) -> jax.Array:
    """Uniform, with a variance of 1."""
    unit = scrambled_indices(shape, key[0] * np.uint32(0x9E3779B1) ^ key[1], token_axis) / 2.0**32
    return (unit - 0.5) * math.sqrt(12)
