"""A step over micro-batches of rows, each through Tunix's own model and GRPO loss."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tunix.rl import algo_core, common
from tunix.rl.agentic.agentic_grpo_learner import GRPOConfig

from bench.backends.jax.compiler import compile_all
from bench.workloads.sequence_packing.config import SequencePacking
from bench.workloads.sequence_packing.interface import Training
from bench.workloads.sequence_packing.sequences import PAD_ID
from rlsweep import StepReport
from rlsweep.kernels.packing.placement import shard_rows, tunix_context
from rlsweep.kernels.packing.update import Update


def grpo_config(settings: SequencePacking, **more: Any) -> Any:
    config = GRPOConfig(
        num_generations=settings.generations,
        beta=settings.beta,
        epsilon=settings.epsilon,
        kl_loss_mode="low_var_kl",
        **more,
    )
    config.temperature = settings.temperature  # as its learner does
    return config


def blank_example(rows: int, prompt_width: int, completion_width: int, off_policy: bool) -> Any:
    """On the host. Rows that stay blank count for nothing."""
    prompts, completions = (
        np.full((rows, n), PAD_ID, np.int32) for n in (prompt_width, completion_width)
    )
    return common.TrainExample(
        prompt_ids=prompts,
        prompt_mask=None,  # the loss finds the padding by its id
        completion_ids=completions,
        completion_mask=np.zeros_like(completions),
        advantages=np.zeros(rows, np.float32),
        ref_per_token_logps=None,
        old_per_token_logps=np.zeros_like(completions, np.float32) if off_policy else None,
    )


class TunixLossStep:
    def __init__(self, model: Any, optimizer: Any, mesh: Mesh, training: Training) -> None:
        self._model, self._mesh = model, mesh
        self._config, self._update = grpo_config(training.settings), Update(model, optimizer)
        self._graph, state = nnx.split(model)
        self._states = (state, training.reference and nnx.state(training.reference))  # live views
        places = (nnx.get_named_sharding(state, mesh), NamedSharding(mesh, P()))
        shapes = jax.eval_shape(lambda: (state, jnp.zeros(2)))
        self._zeros = jax.jit(
            lambda: jax.tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), shapes),
            out_shardings=places,
        )
        self._accumulate = jax.jit(self._add_micro_batch, donate_argnums=0, out_shardings=places)
        self._compiled: dict[tuple[int, ...], Any] = {}

    def __call__(self, examples: Sequence[Any]) -> StepReport:
        counts = [np.count_nonzero(example.completion_mask.any(axis=1)) for example in examples]
        batches = [
            (shard_rows(example, self._mesh), np.float32(count / sum(counts)))
            for example, count in zip(examples, counts, strict=True)
        ]
        total, models = self._zeros(), self._states
        new = {_shape(b[0]): b for b in batches if _shape(b[0]) not in self._compiled}
        with tunix_context(self._model, self._mesh):
            self._compiled |= compile_all(
                lambda *shape: self._accumulate.lower(total, *models, *new[shape]), new
            )
        for example, share in batches:
            total = self._compiled[_shape(example)](total, *models, example, share)
        gradients, (loss, kl) = total
        self._update(gradients)
        tokens = sum(int(example.completion_mask.sum()) for example in examples)
        computed = sum(
            example.prompt_ids.size + example.completion_ids.size for example in examples
        )
        return StepReport(loss, kl, tokens, computed)

    def _add_micro_batch(
        self, total: Any, policy: Any, frozen: Any, example: Any, share: Any
    ) -> Any:
        if frozen is not None:
            logprobs = common.compute_per_token_logps(
                self._graph, frozen, example.prompt_ids, example.completion_ids, PAD_ID, PAD_ID,
                temperature=self._config.temperature,
            )  # fmt: skip
            example = example.replace(ref_per_token_logps=logprobs)

        def loss_of(policy: Any) -> tuple[jax.Array, jax.Array]:
            model = nnx.merge(self._graph, policy)
            loss, details = algo_core.grpo_loss_fn(model, example, self._config, PAD_ID, PAD_ID)
            return share * loss, share * jnp.stack([loss, details["kl_loss"]])

        return jax.tree.map(jnp.add, total, jax.grad(loss_of, has_aux=True)(policy))


def _shape(example: Any) -> tuple[int, ...]:
    return (*example.prompt_ids.shape, example.completion_ids.shape[1])
