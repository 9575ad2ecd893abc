"""What a step did, against what each sequence alone asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.core.check import Deviation, error_bound, judged
from bench.workloads.sequence_packing.optimizer import Received
from bench.workloads.sequence_packing.reference import Sums
from bench.workloads.sequence_packing.sketch import Sketch
from rlsweep.kernels.packing.packs import TrainSequence

SMALLEST_TENSOR = 1e-3  # of the whole gradient's norm; a tensor's error is relative to no less


@dataclass(frozen=True)
class Expected:
    loss: float
    loss_scale: float  # of its terms, which cancel: a group's advantages sum to 0
    kl: float
    gradients: list[Sketch]
    sequences: list[TrainSequence]

    @staticmethod
    def of(sums: Sums, sequences: list[TrainSequence]) -> "Expected":
        gradients = [total / len(sums.losses) for total in sums.gradients]
        if not 0 < _norm(_norms(gradients)) < math.inf:
            raise ValueError("the reference is all zeros or not finite, so nothing can be checked")
        losses = sums.losses.mean(), np.abs(sums.losses).mean()
        return Expected(*losses, sums.kls.mean(), gradients, sequences)


def find_bounds(exact: Sums, plain: Sums, floor: float) -> dict[str, float]:
    """By sequence for the two means, whose own errors could cancel by chance."""
    errors = gradient_errors(plain.gradients, exact.gradients)
    errors["loss"] = _norm(plain.losses - exact.losses) / _norm(exact.losses)
    if exact.kls.any():
        errors["kl"] = _norm(plain.kls - exact.kls) / _norm(exact.kls)
    return {name: error_bound(error, floor) for name, error in errors.items()}


def check_step(
    report: Any, received: Received, tokens: int, expected: Expected, bounds: dict[str, float]
) -> dict[str, Deviation]:
    errors = gradient_errors(received.gradients, expected.gradients)
    errors["loss"] = abs(float(report.loss) - expected.loss) / expected.loss_scale
    if "kl" in bounds:
        errors["kl"] = abs(float(report.kl) - expected.kl) / expected.kl
    found = {
        "tokens": exactly(int(report.tokens) == tokens, f"trained: {report.tokens} of {tokens}"),
        "steps": exactly(received.steps == 1, f"of the optimizer: {received.steps}, not 1"),
    }
    return found | {name: judged(error, bounds[name]) for name, error in errors.items()}


def exactly(holds: bool, defect: str) -> Deviation:
    return Deviation(0.0, 0.0) if holds else Deviation(None, 0.0, defect)


def gradient_errors(actual: Sequence[Sketch], exact: Sequence[Sketch]) -> dict[str, float]:
    """The second sees one bad tensor among hundreds, which the first averages away."""
    errors, sizes = _norms([a - b for a, b in zip(actual, exact, strict=True)]), _norms(exact)
    worst = np.max(errors / np.maximum(sizes, SMALLEST_TENSOR * _norm(sizes)))
    return {"gradient": _norm(errors) / _norm(sizes), "gradient_tensor": float(worst)}


def _norms(sketches: Sequence[Sketch]) -> Sketch:
    return np.array([_norm(sketch) for sketch in sketches])


def _norm(values: Sketch) -> float:
    return float(np.linalg.norm(values))
