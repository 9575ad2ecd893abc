"""An optimizer's step as one compiled call that reuses the memory of what it replaces."""

from typing import Any

import jax
from flax import nnx


class Update:
    def __init__(self, model: Any, optimizer: nnx.Optimizer[Any]) -> None:
        self._trained = (model, optimizer)
        graph = nnx.graphdef(self._trained)

        def update(state: Any, gradients: Any) -> Any:
            model, optimizer = nnx.merge(graph, state, copy=True)
            weights = nnx.state(model)
            optimizer.update(
                model, jax.tree.map(lambda g, w: g.astype(w.dtype), gradients, weights)
            )
            return nnx.state((model, optimizer))

        self._update = jax.jit(update, donate_argnames="state")

    def __call__(self, gradients: Any) -> None:
        nnx.update(self._trained, self._update(nnx.state(self._trained), gradients))
