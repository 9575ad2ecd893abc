"""Ours."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from bench.workloads.sequence_packing.interface import Training
from rlsweep import PackedStep, StepReport, TrainSequence


class Packed:
    def __init__(self, wave: int = 8) -> None:
        self._wave = wave

    def setup(self, model: Any, optimizer: Any, mesh: Mesh, training: Training) -> None:
        settings = training.settings
        self._step = PackedStep(
            model,
            optimizer,
            mesh,
            reference=training.reference,
            pack_tokens=settings.pack_tokens,
            beta=settings.beta,
            epsilon=settings.epsilon,
            temperature=settings.temperature,
            wave=self._wave,
        )

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        return self._step(sequences)
