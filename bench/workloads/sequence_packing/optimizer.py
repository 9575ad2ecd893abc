"""The optimizer that all are given, and what its state tells of the step that they took."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from bench.workloads.sequence_packing.sketch import Sketch, sketch_all

PEAK_RATE, WARMUP_STEPS, DECAY_STEPS = 1e-6, 1000, 10_000
MAX_GRADIENT_NORM = 0.1


@dataclass(frozen=True)
class Received:
    steps: int
    gradients: list[Sketch]  # true only of a single step


def make_optimizer(model: Any) -> nnx.Optimizer[Any]:
    schedule = optax.warmup_cosine_decay_schedule(0.0, PEAK_RATE, WARMUP_STEPS, DECAY_STEPS)
    # From the end of the warm-up, since its first step would leave the weights as they are.
    adamw = optax.adamw(lambda count: schedule(count + WARMUP_STEPS), 0.9, 0.99, weight_decay=0.1)
    chain = optax.chain(_noting_norm(), optax.clip_by_global_norm(MAX_GRADIENT_NORM), adamw)
    return nnx.Optimizer(model, chain, wrt=nnx.Param)


def _noting_norm() -> Any:
    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        wide = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), gradients)
        return gradients, optax.tree.norm(wide)

    return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.float32), update)


def blank_state(optimizer: nnx.Optimizer[Any], mesh: Mesh) -> Any:
    """All of this optimizer's state starts at zero."""
    state = nnx.state(optimizer)
    leaves, structure = jax.tree.flatten(state)
    shardings = jax.tree.leaves(nnx.get_named_sharding(state, mesh))
    pairs = zip(leaves, shardings, strict=True)
    return jax.tree.unflatten(structure, [_zeros(x.shape, x.dtype, place)() for x, place in pairs])


@cache
def _zeros(shape: tuple[int, ...], dtype: Any, sharding: NamedSharding) -> Any:
    return jax.jit(partial(jnp.zeros, shape, dtype), out_shardings=sharding)


def read_received(optimizer: nnx.Optimizer[Any], mesh: Mesh) -> Received:
    """After one step from zero, Adam's first moment is the gradient but for its scale."""
    norm, _, (adam, *_) = optimizer.opt_state
    moments, moments_norm = sketch_all(jax.tree.leaves(adam.mu), mesh)
    scale = float(norm[...]) / moments_norm if moments_norm else 0.0
    return Received(int(adam.count[...]), [scale * moment for moment in moments])
