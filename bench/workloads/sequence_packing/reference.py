"""The loss and gradient of each sequence alone, through Tunix's model, with no other beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import NDArray

from bench.backends.jax.compiler import compile_all
from bench.workloads.sequence_packing.config import SequencePacking
from bench.workloads.sequence_packing.model import Weights, abstract_model
from bench.workloads.sequence_packing.sequences import draw_log_ratios
from bench.workloads.sequence_packing.sketch import Sketch, sketch
from rlsweep.kernels.packing.packer import round_up
from rlsweep.kernels.packing.packs import TrainSequence

SHORT_ROW = 128  # no second shape is compiled to save less than this


@dataclass(frozen=True)
class Sums:
    losses: NDArray[np.float64]  # these two by sequence
    kls: NDArray[np.float64]
    gradients: list[Sketch]  # by tensor, summed over the sequences

    @staticmethod
    def join(parts: Sequence["Sums"]) -> "Sums":
        tensors = zip(*(part.gradients for part in parts), strict=True)
        return Sums(
            np.concatenate([part.losses for part in parts]),
            np.concatenate([part.kls for part in parts]),
            [np.sum(sketches, axis=0) for sketches in tensors],
        )


class Reference:
    """Rows end in padding, which causal attention hides from all that counts."""

    def __init__(
        self, weights: Weights, mesh: Mesh, settings: SequencePacking, longest: int
    ) -> None:
        self._config, self._names, self._settings = weights.config, weights.names, settings
        frozen = _stacked(weights.reference()) if settings.beta else None
        self._models = (_stacked(weights.policy()), frozen)
        short = min(longest, max(SHORT_ROW, longest // 4))
        self._widths = sorted({round_up(width, 8) for width in (short, longest)})
        alone = jax.jit(self._solve_one, static_argnums=0, out_shardings=NamedSharding(mesh, P()))

        def lower(dtype: Any, width: int) -> Any:
            with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
                return alone.lower(dtype, *self._models, _blank_row(width), 0.0)

        dtypes = dict.fromkeys([jnp.float32, self._config.dtype])
        self._compiled = compile_all(lower, product(dtypes, self._widths))

    def replace_policy(self, policy: Any) -> None:
        self._models = (_stacked(policy), self._models[1])

    def add_old_logprobs(
        self, sequences: Sequence[TrainSequence], seed: int
    ) -> list[TrainSequence]:
        """If the point is off-policy, they are the policy's own less a drawn log-ratio."""
        if not self._settings.off_policy:
            return list(sequences)
        completed = []
        for index, sequence in enumerate(sequences):
            own = self._run(sequence, jnp.float32)[2][len(sequence.prompt) - 1 : len(sequence) - 1]
            old = own - draw_log_ratios(len(own), self._settings.epsilon, [seed, index])
            completed.append(replace(sequence, old_logprobs=old.astype(np.float32)))
        return completed

    def solve(self, sequences: Sequence[TrainSequence], dtype: Any) -> Sums:
        values, total = [], None
        for sequence in sequences:
            pair, sketches, _ = self._run(sequence, dtype)
            values.append(pair)
            total = sketches if total is None else jax.tree.map(np.add, total, sketches)
        losses, kls = np.array(values).T
        return Sums(losses, kls, [_find(total, name) for name in self._names])

    def _run(self, sequence: TrainSequence, dtype: Any) -> Any:
        width = next(width for width in self._widths if width >= len(sequence))
        tokens, counted, old = _blank_row(width)
        tokens[: len(sequence)] = np.concatenate([sequence.prompt, sequence.completion])
        counted[len(sequence.prompt) - 1 : len(sequence) - 1] = True
        if sequence.old_logprobs is not None:
            old[counted] = sequence.old_logprobs
        row = tokens, counted, old
        solved = self._compiled[dtype, width](*self._models, row, sequence.advantage)
        return jax.tree.map(np.float64, jax.device_get(solved))

    def _solve_one(
        self, dtype: Any, policy: Any, frozen: Any, row: Any, advantage: float
    ) -> tuple[jax.Array, Any, jax.Array]:
        """Returns the loss with its KL divergence, the gradient's sketches, and the log-probs."""
        (tokens, counted, old), epsilon = row, self._settings.epsilon

        def loss_of(weights: Any) -> tuple[jax.Array, Any]:
            logprobs = self._logprobs(dtype, weights, tokens)
            sampled = jnp.where(jnp.isnan(old), jax.lax.stop_gradient(logprobs), old)
            gain = advantage * (ratio := jnp.exp(logprobs - sampled))
            if self._settings.off_policy:
                gain = jnp.minimum(gain, advantage * jnp.clip(ratio, 1 - epsilon, 1 + epsilon))
            anchor = self._logprobs(dtype, frozen, tokens) if frozen else logprobs
            gap = jnp.where(counted, anchor - logprobs, 0)
            kl = jnp.mean(jnp.exp(gap) - gap - 1, where=counted)
            loss = self._settings.beta * kl - jnp.mean(gain, where=counted)
            return loss, (jnp.stack([loss, kl]), logprobs)

        gradients, (values, logprobs) = jax.grad(loss_of, has_aux=True)(policy)
        layers = jax.tree.map(jax.vmap(sketch), gradients.pop("layers"))
        return values, jax.tree.map(sketch, gradients) | {"layers": layers}, logprobs

    def _logprobs(self, dtype: Any, weights: Any, tokens: jax.Array) -> jax.Array:
        """Tunix's forward pass, with its layers in a scan so that one is compiled, not all."""
        remat = type(self._config.remat_config).NONE
        config = replace(self._config, dtype=dtype, remat_config=remat, use_flash_attention=False)
        graph = nnx.graphdef(abstract_model(replace(config, num_layers=1)))

        def model_with(layer: Any) -> Any:
            return nnx.merge(graph, weights | {"layers": {0: layer}})

        def all_layers(x: jax.Array, *arguments: Any, **options: Any) -> tuple[None, jax.Array]:
            def one(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
                return model_with(layer).layers[0](x, *arguments, **options)[1], None

            return None, jax.lax.scan(jax.checkpoint(one), x, weights["layers"])[0]

        model = model_with(jax.tree.map(lambda stack: stack[0], weights["layers"]))
        scanned = SimpleNamespace(**vars(model) | {"layers": [all_layers]})
        positions = jnp.arange(len(tokens))
        causal = positions[:, None] >= positions
        logits, _ = type(model).__call__(scanned, tokens[None], positions[None], None, causal[None])
        logprobs = jax.nn.log_softmax(logits[0, :-1] / self._settings.temperature)
        return jnp.take_along_axis(logprobs, tokens[1:, None], axis=1)[:, 0]


def _blank_row(width: int) -> tuple[NDArray[np.int32], NDArray[np.bool_], NDArray[np.float32]]:
    """The tokens, which of their predictions count, and the old log-probs; NaN is on-policy."""
    old = np.full(width - 1, np.nan, np.float32)
    return np.zeros(width, np.int32), np.zeros(width - 1, bool), old


def _stacked(model: Any) -> Any:
    weights = nnx.to_pure_dict(nnx.state(model))
    layers = [weights["layers"][depth] for depth in range(len(model.layers))]
    return weights | {"layers": jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)}


def _find(stacked: Any, name: str) -> Sketch:
    keys = name.split(".")
    depth = int(keys.pop(1)) if keys[0] == "layers" else ...
    for key in keys:
        stacked = stacked[key]
    found: Sketch = stacked[depth]
    return found
