"""Buckets on the kernels of `packed`, so that the two differ in their layout alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from bench.workloads.sequence_packing.implementations.packed import step_settings
from bench.workloads.sequence_packing.implementations.rows import into_buckets, micro_batches
from bench.workloads.sequence_packing.interface import Training
from rlsweep import PackedStep, Packs, StepReport, TrainSequence
from rlsweep.kernels.packing.attention import CUDNN_MASKS, Spans, choose_layout
from rlsweep.kernels.packing.placement import shard_rows, tunix_context
from rlsweep.kernels.packing.step import Batch, Totals


class BucketedSameKernels:
    def __init__(self, buckets: int = 6, tokens: int = 12288, wave: int = 8) -> None:
        self._make_step = partial(_BucketedStep, buckets, tokens, wave=wave)

    def setup(self, model: Any, optimizer: Any, mesh: Mesh, training: Training) -> None:
        self._step = self._make_step(model, optimizer, mesh, **step_settings(training))

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        return self._step(sequences)


class _BucketedStep(PackedStep):
    def __init__(self, buckets: int, tokens: int, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._buckets, self._tokens = buckets, tokens

    def gradients(self, sequences: Sequence[TrainSequence]) -> tuple[StepReport, Any]:
        model, shards = self._model, self._mesh.shape["fsdp"]
        batches = [
            self._lay_out(members, (rows, width), len(sequences))
            for width, bucket in into_buckets(sequences, self._buckets, self._alignment)
            for rows, members in micro_batches(bucket, shards * self._tokens // width, shards)
        ]
        with tunix_context(model, self._mesh):
            totals = Totals(self._stages)
            for start in range(0, len(batches), self._wave):
                self._train(shard_rows(batches[start : start + self._wave], self._mesh), totals)
        trained = sum(int(np.count_nonzero(rows.weights)) for rows, _ in batches)
        computed = sum(rows.tokens.size for rows, _ in batches)
        loss, kl = totals.sums
        gradients = jax.tree.leaves(totals.by_module(model.config.use_tied_embedding))
        report = StepReport(loss, kl, trained, computed)
        return report, jax.tree.unflatten(self._structure, gradients)

    def _lay_out(
        self, sequences: Sequence[TrainSequence], shape: tuple[int, int], total: int
    ) -> Batch:
        """One sequence to a row. Its padding comes last, where causal attention hides it."""
        tokens, (weights, advantages) = np.zeros(shape, np.int32), np.zeros((2, *shape), np.float32)
        old_logprobs = np.full_like(weights, np.nan)
        for row, sequence in enumerate(sequences):
            tokens[row, : len(sequence)] = np.concatenate([sequence.prompt, sequence.completion])
            predicting = (row, slice(len(sequence.prompt) - 1, len(sequence) - 1))
            weights[predicting] = 1 / (total * len(sequence.completion))
            advantages[predicting] = sequence.advantage
            if sequence.old_logprobs is not None:
                old_logprobs[predicting] = sequence.old_logprobs
        rows = Packs(
            tokens=tokens,
            positions=np.indices(shape, np.int32)[1],
            segments=np.ones_like(tokens),
            targets=np.roll(tokens, -1, axis=1),
            weights=weights,
            advantages=advantages,
            old_logprobs=old_logprobs,
        )
        if self._capability >= CUDNN_MASKS:  # whole rows need neither a mask nor offsets
            return rows, Spans(np.full(shape[0], shape[1], np.int32), None)
        return rows, choose_layout(rows, self._capability)
