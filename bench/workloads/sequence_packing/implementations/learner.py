"""Tunix's agentic GRPOLearner, as released, for one batch at a time."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh
from tunix.rl import rl_cluster
from tunix.rl.agentic.agentic_grpo_learner import GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from bench.core.errors import Unavailable
from bench.workloads.sequence_packing.implementations.deadlock import finishes
from bench.workloads.sequence_packing.implementations.replay import NumberTokenizer, Replay
from bench.workloads.sequence_packing.implementations.tunix_loss import grpo_config
from bench.workloads.sequence_packing.interface import Training
from rlsweep import TrainSequence

WEIGHT_COPIES = 3  # the old policy, the updated one, and a micro-batch's gradient
ROLES = (rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT)


@dataclass(frozen=True)
class LearnerReport:
    """A `StepReport` of a step that may not have ended."""

    loss: float
    kl: float
    tokens: int
    computed_tokens: int
    stall: str | None


class _Cluster(rl_cluster.RLCluster):  # type: ignore[misc]
    """Notes what reaches the trainer."""

    trained: list[Any]

    def update_actor(self, train_ds: Sequence[Any], *arguments: Any, **options: Any) -> None:
        self.trained += [(e.completion_mask, e.prompt_ids.size) for e in train_ds]
        super().update_actor(train_ds, *arguments, **options)


class Learner:
    def __init__(self, packing: bool = False) -> None:
        self._packing, self._has_stalled = packing, False

    def setup(self, model: Any, optimizer: Any, mesh: Mesh, training: Training) -> None:
        if jax.process_count() > 1:
            raise Unavailable("its threads order each host's rollouts differently; use one node")
        if training.shape.experts and mesh.devices.flat[0].platform == "gpu":
            raise Unavailable("under its mesh, Tunix's experts run a TPU kernel; use a dense model")
        if training.settings.off_policy:
            raise Unavailable("it scores the old policy itself; use workload.off_policy=false")
        self._settings = settings = training.settings
        self._strangers = threading.enumerate()
        self._cluster = _Cluster(
            actor=model,
            reference=training.reference,
            tokenizer=NumberTokenizer(),
            cluster_config=rl_cluster.ClusterConfig(
                role_to_mesh=dict.fromkeys(ROLES, mesh),
                rollout_engine=Replay,
                training_config=rl_cluster.RLTrainingConfig(
                    actor_optimizer=optimizer.tx,
                    eval_every_n_steps=1,
                    mini_batch_size=training.prompts,
                    train_micro_batch_size=_micro_batch(training),
                    max_seq_token_per_tpu=settings.pack_tokens if self._packing else None,
                ),
                rollout_config=_rollout_config(training),
            ),
        )
        # Its own accumulation, around the variables of the optimizer that all share.
        own = self._cluster.actor_trainer.optimizer
        own.opt_state = own.opt_state._replace(inner_opt_state=optimizer.opt_state)
        config = grpo_config(
            settings, max_response_length=settings.response_limit + 1, use_rollout_logps=False
        )
        rewards = self._cluster.rollout.rewards
        self._learner = GRPOLearner(self._cluster, config, rewards, chat_parser=NumberTokenizer())

    def __call__(self, sequences: Sequence[TrainSequence]) -> LearnerReport:
        if self._has_stalled:
            raise RuntimeError("the learner is deadlocked, so it cannot be timed")
        cluster = self._cluster
        cluster.global_steps, cluster.trained = 0, []  # or it would skip the batch as seen
        batch = {"prompts": cluster.rollout.load(sequences, self._settings.generations)}
        self._has_stalled = not finishes(lambda: self._learner.train([batch]), self._strangers)
        masks = jax.device_get([mask for mask, _ in cluster.trained])
        return LearnerReport(
            self._logged("loss"),
            self._logged("kl_loss"),
            sum(int(mask.sum()) for mask in masks),
            sum(mask.size + prompts for mask, prompts in cluster.trained),
            "deadlocked: every thread of the learner waits" if self._has_stalled else None,
        )

    def _logged(self, name: str) -> float:
        logger, key = self._cluster.actor_trainer.metrics_logger, ("actor", name, "train")
        return (
            float(logger.get_metric_history(*key)[-1]) if logger.metric_exists(*key) else math.nan
        )


def _micro_batch(training: Training) -> int:
    """In prompts. It must divide the batch."""
    settings = training.settings
    rows = training.rows_that_fit(settings.prompt_limit + settings.response_limit, WEIGHT_COPIES)
    most = max(1, min(rows, training.micro_batch_rows) // settings.generations)
    return max(size for size in range(1, most + 1) if training.prompts % size == 0)


def _rollout_config(training: Training) -> Any:
    """It drops a completion that reaches its limit, so that is one higher than ours."""
    settings = training.settings
    return RolloutConfig(
        max_prompt_length=max(training.longest_prompt, settings.prompt_limit - 1),
        max_tokens_to_generate=settings.response_limit + 1,
        temperature=settings.temperature,
    )
