"""The compiled pieces of a step. All layers share theirs, so depth costs no compilation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from rlsweep.kernels.packing.attention import Layout
from rlsweep.kernels.packing.layer import run_layer
from rlsweep.kernels.packing.packs import Packs

Arrays = list[jax.Array]
MAX_LOG_RATIO = 20  # Tunix's


@dataclass(frozen=True)
class Objective:
    beta: float
    epsilon: float
    temperature: float


def arrays_of(module: Any) -> Arrays:
    return jax.tree.leaves(nnx.state(module))


class Part:
    """Modules as a flat list of arrays, which a compiled function takes at little cost."""

    def __init__(self, modules: Any, mesh: Mesh, dtype: Any) -> None:
        self._graph, state = nnx.split(modules)
        leaves, self._structure = jax.tree.flatten(state)
        self.shardings = jax.tree.leaves(nnx.get_named_sharding(state, mesh))
        shapes = [leaf.shape for leaf in leaves]
        self.zeros = jax.jit(
            lambda: [jnp.zeros(shape, jnp.float32) for shape in shapes],
            out_shardings=self.shardings,
        )
        # The matrices only: Tunix's norms use their weights in fp32.
        self.cast = jax.jit(
            lambda arrays: [a.astype(dtype) if a.ndim > 1 else a for a in arrays],
            out_shardings=self.shardings,
        )

    def modules(self, arrays: Arrays) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._structure, arrays))


def head_of(model: Any) -> tuple[Any, Any]:
    return model.final_norm, model.embedder if model.config.use_tied_embedding else model.lm_head


class Stages:
    """Each backward piece takes the gradient so far, and adds to it in place."""

    def __init__(self, model: Any, mesh: Mesh, objective: Objective) -> None:
        self._mesh, self._objective, self._dtype = mesh, objective, model.config.dtype
        self.embedder, self.layer, self.head = (
            Part(modules, mesh, self._dtype)
            for modules in (model.embedder, model.layers[0], head_of(model))
        )
        hidden, rows, whole = (
            NamedSharding(mesh, spec) for spec in (P("fsdp", None, "tp"), P("fsdp"), P())
        )
        adding = partial(jax.jit, donate_argnames="total")
        self.embed = jax.jit(self._embed, out_shardings=hidden)
        self.forward = jax.jit(self._forward, out_shardings=hidden)
        self.logprobs = jax.jit(self._logprobs, out_shardings=rows)
        self.head_backward = adding(
            self._head_backward, out_shardings=(self.head.shardings, hidden, whole)
        )
        self.backward = adding(self._backward, out_shardings=(self.layer.shardings, hidden))
        self.embed_backward = adding(self._embed_backward, out_shardings=self.embedder.shardings)

    def _embed(self, weights: Arrays, tokens: jax.Array) -> jax.Array:
        return weights[0][tokens].astype(self._dtype)

    def _embed_backward(self, total: Arrays, tokens: jax.Array, slope: jax.Array) -> Arrays:
        return [total[0].at[tokens].add(slope.astype(jnp.float32))]

    def _forward(self, weights: Arrays, x: jax.Array, pack: Packs, layout: Layout) -> jax.Array:
        return run_layer(self.layer.modules(weights), x, pack, layout, self._mesh)

    def _backward(
        self,
        total: Arrays,
        weights: Arrays,
        x: jax.Array,
        slope: jax.Array,
        pack: Packs,
        layout: Layout,
    ) -> tuple[Arrays, jax.Array]:
        _, pull = jax.vjp(partial(self._forward, pack=pack, layout=layout), weights, x)
        gradient, slope = pull(slope)
        return _added(total, gradient), slope

    def _logprobs(self, weights: Arrays, x: jax.Array, targets: jax.Array) -> jax.Array:
        norm, projection = self.head.modules(weights)
        logits = getattr(projection, "decode", projection)(norm(x))
        logprobs: jax.Array = _target_logprobs(logits, targets, self._objective.temperature)
        return logprobs

    def _head_backward(
        self, total: Arrays, weights: Arrays, x: jax.Array, pack: Packs, reference: jax.Array | None
    ) -> tuple[Arrays, jax.Array, jax.Array]:
        """The last is this pack's share of the loss, and of the KL divergence."""

        def loss_of(weights: Arrays, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            logprobs = self._logprobs(weights, x, pack.targets)
            sums = _loss_and_kl(logprobs, reference, pack, self._objective)
            return sums[0], sums

        (gradient, slope), sums = jax.grad(loss_of, (0, 1), has_aux=True)(weights, x)
        return _added(total, gradient), slope, sums


def _added(total: Arrays, gradient: Sequence[jax.Array]) -> Arrays:
    return [old + new.astype(jnp.float32) for old, new in zip(total, gradient, strict=True)]


@partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _target_logprobs(logits: jax.Array, targets: jax.Array, temperature: float) -> jax.Array:
    """A mask, not a gather, so that both passes fuse and no logits are ever stored in fp32."""
    scaled = logits.astype(jnp.float32) / temperature
    is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
    return jnp.where(is_target, scaled, 0).sum(-1) - jax.nn.logsumexp(scaled, axis=-1)


def _loss_and_kl(
    logprobs: jax.Array, reference: jax.Array | None, pack: Packs, objective: Objective
) -> jax.Array:
    old = jnp.where(jnp.isnan(pack.old_logprobs), logprobs, pack.old_logprobs)
    log_ratio = logprobs - jax.lax.stop_gradient(old)
    ratio = jnp.exp(jnp.clip(log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO))
    clipped = jnp.clip(ratio, 1 - objective.epsilon, 1 + objective.epsilon)
    gain = jnp.minimum(pack.advantages * ratio, pack.advantages * clipped)
    # Masked before the exponential, which could overflow on a prompt or padding.
    gap = jnp.where(pack.weights > 0, 0 if reference is None else reference - logprobs, 0.0)
    kl = (pack.weights * (jnp.exp(gap) - gap - 1)).sum()
    return jnp.stack([objective.beta * kl - (pack.weights * gain).sum(), kl])
