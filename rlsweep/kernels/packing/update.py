"""An optimizer's step as one compiled call that reuses the memory of what it replaces."""

from typing import Any

import jax
from flax import nnx


class Update:
    def __init__(self, model: Any, optimizer: nnx.Optimizer[Any]) -> None:
        graph, state = nnx.split((model, optimizer))
        structure = jax.tree.structure(state)
        # Found once: walking a deep model's graph at each step would leave the device idle.
        self._variables = jax.tree.leaves(state, lambda node: isinstance(node, nnx.Variable))

        def update(arrays: list[jax.Array], gradients: list[jax.Array]) -> list[jax.Array]:
            model, optimizer = nnx.merge(graph, jax.tree.unflatten(structure, arrays))
            weights, shape = jax.tree.flatten(nnx.state(model))
            cast = [g.astype(w.dtype) for g, w in zip(gradients, weights, strict=True)]
            optimizer.update(model, jax.tree.unflatten(shape, cast))
            return jax.tree.leaves(nnx.state((model, optimizer)))

        self._update = jax.jit(update, donate_argnames="arrays")

    def __call__(self, gradients: Any) -> None:
        arrays = [variable.get_value() for variable in self._variables]
        updated = self._update(arrays, jax.tree.leaves(gradients))
        for variable, array in zip(self._variables, updated, strict=True):
            variable.set_value(array)
