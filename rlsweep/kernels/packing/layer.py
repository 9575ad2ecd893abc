"""One of Tunix's decoder layers on packs: its own modules around our attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import Mesh
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3

from rlsweep.kernels.errors import UnsupportedModel
from rlsweep.kernels.packing.attention import Layout, attend
from rlsweep.kernels.packing.packs import Packs
from rlsweep.kernels.packing.private import qwen2_waves


def require_supported(model: Any) -> None:
    if type(model) not in (qwen2.Qwen2, qwen3.Qwen3):
        raise UnsupportedModel(
            f"{type(model).__name__} is not Tunix's Qwen2 or Qwen3, with no adapter or quantisation"
        )


def run_layer(layer: Any, x: jax.Array, pack: Packs, layout: Layout, mesh: Mesh) -> jax.Array:
    """The caller recomputes whole layers, so Tunix's own rematerialisation is passed by."""
    attention, normed = layer.attn, layer.input_layernorm(x)
    if layer.config.use_flash_attention:
        x += _splash(attention, normed, pack)
    else:
        q, k, v = _project(attention, normed)
        q, k = map(_rotation(attention, pack.positions), (q, k))
        x += attention.o_proj(attend(q, k, v, pack.segments, layout, mesh))
    output: jax.Array = getattr(layer.mlp, "block", layer.mlp)(layer.post_attention_layernorm(x))
    return x + output


def _project(attention: Any, x: jax.Array) -> list[jax.Array]:
    q, k, v = attention.q_proj(x), attention.k_proj(x), attention.v_proj(x)
    if isinstance(attention, qwen3.Attention):
        return [attention.q_norm(q), attention.k_norm(k), v]
    biased = zip((q, k, v), (attention.q_bias, attention.k_bias, attention.v_bias), strict=True)
    return [y + bias[...].astype(y.dtype).reshape(y.shape[2:]) for y, bias in biased]


def _rotation(attention: Any, positions: jax.Array) -> Callable[[jax.Array], jax.Array]:
    if isinstance(attention, qwen3.Attention):
        return partial(qwen3.apply_rope, positions=positions, head_dim=attention.head_dim)
    sin, cos = _angles(attention.config, positions)
    return partial(qwen2.apply_rotary_embedding, sin=sin, cos=cos)


def _angles(config: Any, positions: jax.Array) -> list[jax.Array]:
    waves = qwen2_waves(positions, config.head_dim, config.rope_theta)
    return [wave.astype(config.dtype) for wave in waves]


def _splash(attention: Any, x: jax.Array, pack: Packs) -> jax.Array:
    """Tunix's TPU kernel is causal, and keeps segments apart."""
    if isinstance(attention, qwen3.Attention):
        arguments = [pack.positions, None, None]
    else:
        arguments = [None, None, *_angles(attention.config, pack.positions)]
    attended: jax.Array = attention.block(x, *arguments, segment_ids=pack.segments)[1]
    return attended
