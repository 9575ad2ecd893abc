"""The reference, made once for a point, and the calls with their check."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bench.backends.jax.mesh import make_mesh
from bench.core.backend import Device
from bench.core.check import ERROR_FLOORS, Deviation
from bench.core.model import PRETRAINED
from bench.core.point import Point
from bench.workloads.sequence_packing.calls import TrainingCalls, sequences_of
from bench.workloads.sequence_packing.check import Expected, check_step, exactly, find_bounds
from bench.workloads.sequence_packing.miniature import Miniature
from bench.workloads.sequence_packing.model import TOKEN_AXES, Weights
from bench.workloads.sequence_packing.optimizer import Received, read_received
from bench.workloads.sequence_packing.reference import Reference, Sums
from bench.workloads.sequence_packing.sequences import with_old_logprobs
from bench.workloads.sequence_packing.sketch import Sketch, sketch_all

REPORTED = ("loss", "kl", "tokens", "computed_tokens")
OPTIMIZER_ROUNDINGS = 2  # a 16-bit gradient is rounded on its way into Adam's moment


@dataclass(frozen=True)
class PackingSolution:
    draws: tuple[Expected, Expected]
    bounds: dict[str, float]
    miniature: Miniature | None  # where the bounds are those of 16 bits

    def build(self, point: Point, device: Device) -> "PackingProblem":
        return PackingProblem(point, device, self)


def solve(point: Point) -> PackingSolution:
    is_fp32 = point.dtype == point.workload.param_dtype == "fp32"
    return PackingSolution(*_solve_draws(point), None if is_fp32 else Miniature.of(point))


def _solve_draws(point: Point) -> tuple[tuple[Expected, Expected], dict[str, float]]:
    assert point.dtype
    mesh = make_mesh(point.hardware)
    weights = Weights(point, mesh)
    first, second = sequences_of(point, 0), sequences_of(point, 1)
    reference = Reference(weights, mesh, point.workload, max(map(len, first)))
    first, second = (reference.add_old_logprobs(draw, point.seed or 0) for draw in (first, second))
    changes = np.array([a.advantage != b.advantage for a, b in zip(first, second, strict=True)])

    def solve_part(sequences: list[Any], chosen: np.ndarray, dtype: Any = jnp.float32) -> Sums:
        return reference.solve([sequences[i] for i in np.flatnonzero(chosen)], dtype)

    kept = [solve_part(first, ~changes)] if not changes.all() else []
    exact, changed = (Sums.join([*kept, solve_part(draw, changes)]) for draw in (first, second))
    plain = exact
    if point.dtype != "fp32":
        parts = [part for part in (~changes, changes) if part.any()]
        plain = Sums.join([solve_part(first, part, weights.config.dtype) for part in parts])
    floor = max(ERROR_FLOORS[point.dtype], ERROR_FLOORS[point.workload.param_dtype])
    floor *= 1 if point.workload.param_dtype == "fp32" else OPTIMIZER_ROUNDINGS
    return (Expected.of(exact, first), Expected.of(changed, second)), find_bounds(
        exact, plain, floor
    )


class PackingProblem(TrainingCalls):
    """Gradients and steps are read from the optimizer, so no implementation vouches for its own."""

    def __init__(self, point: Point, device: Device, solution: PackingSolution) -> None:
        super().__init__(point, device)
        self._point, self._device, self._solution, self._draw = point, device, solution, 0
        self._initial = self._sketch_weights()
        self._frozen = self._reference_arrays()
        self.vary_inputs(0)

    def check(self, outputs: Any) -> dict[str, Deviation]:
        return self._judge(outputs, read_received(self.optimizer, self.mesh), self._solution.bounds)

    def check_miniature(self, build: Callable[[], Any]) -> dict[str, Deviation]:
        miniature = self._solution.miniature
        return miniature.check(build, self._device) if miniature else {}

    def vary_inputs(self, variant: int) -> None:
        """The tokens change, or the frozen model's log-probs could be remembered."""
        sequences = sequences_of(self._point, self._draw, variant)
        self.sequences = with_old_logprobs(sequences, self._solution.draws[self._draw].sequences)

    def spot_check(self, outputs: Any) -> dict[str, Deviation]:
        """Twin tokens change only the gradients of the embedding and the head: any finite pass."""
        received, bounds = read_received(self.optimizer, self.mesh), self._solution.bounds
        for index, name in enumerate(self.weights.names):
            if name in TOKEN_AXES and np.isfinite(received.gradients[index]).all():
                received.gradients[index] = self._solution.draws[self._draw].gradients[index]
        if (
            self._point.model.weights == PRETRAINED
        ):  # they have no twins, so any finite value passes
            bounds = dict.fromkeys(bounds, sys.float_info.max)
        return self._judge(outputs, received, bounds)

    def _judge(
        self, outputs: Any, received: Received, bounds: dict[str, float]
    ) -> dict[str, Deviation]:
        if missing := [name for name in REPORTED if not hasattr(outputs, name)]:
            return {"report": exactly(False, f"has no {missing[0]}; return a StepReport")}
        tokens = sum(len(sequence.completion) for sequence in self.sequences)
        expected = self._solution.draws[self._draw]
        found = check_step(outputs, received, tokens, expected, bounds)
        if stall := getattr(outputs, "stall", None):
            found = {"step": exactly(False, stall), **found}
        if received.steps and self._point.workload.param_dtype == "fp32":
            pairs = zip(self._initial, self._sketch_weights(), strict=True)
            moved = sum(not np.array_equal(*pair) for pair in pairs)
            found["weights"] = exactly(2 * moved > len(self._initial), "were not updated")
        return found

    def restore_inputs(self) -> list[str]:
        """Arrays cannot change, but can be donated or replaced. The sequences are read-only."""
        pairs = zip(self._frozen, self._reference_arrays(), strict=True)
        if all(then is now and not now.is_deleted() for then, now in pairs):
            return []
        nnx.update(self.training.reference, nnx.state(self.weights.reference()))
        self._frozen = self._reference_arrays()
        return ["reference"]

    def change_inputs(self) -> None:
        self._draw = 1
        self.vary_inputs(0)

    def metrics(self, outputs: Any) -> dict[str, float]:
        """The padding's share is known only where all sequences were trained."""
        found: dict[str, float] = {"trained_tokens": int(outputs.tokens)}
        if outputs.tokens == sum(len(sequence.completion) for sequence in self.sequences):
            found["padding_share"] = 1 - sum(map(len, self.sequences)) / int(
                outputs.computed_tokens
            )
        return found

    def _sketch_weights(self) -> list[Sketch]:
        return sketch_all(jax.tree.leaves(nnx.state(self.model)), self.mesh)[0]

    def _reference_arrays(self) -> list[jax.Array]:
        reference = self.training.reference
        return jax.tree.leaves(nnx.state(reference)) if reference else []
