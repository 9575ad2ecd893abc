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
        self._step = PackedStep(model, optimizer, mesh, wave=self._wave, **step_settings(training))

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        return self._step(sequences)


def step_settings(training: Training) -> dict[str, Any]:
    """The keywords of `PackedStep` that the point decides."""
    names = ("pack_tokens", "beta", "epsilon", "temperature")
    return {"reference": training.reference, **{n: getattr(training.settings, n) for n in names}}
