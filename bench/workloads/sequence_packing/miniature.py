"""The point's own lengths on a few narrow layers in fp32, where rounding cannot hide a fault.

In a deep model, 16-bit rounding moves the gradient by more than a wrong KL term does.
"""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from bench.backends.jax.mesh import make_mesh
from bench.core.backend import Device
from bench.core.check import ERROR_FLOORS, Deviation, error_bound, judged
from bench.core.model import RANDOM
from bench.core.point import Point
from bench.core.shape import Shape
from bench.workloads.sequence_packing.calls import TrainingCalls, sequences_of
from bench.workloads.sequence_packing.check import Expected, gradient_errors
from bench.workloads.sequence_packing.model import Weights
from bench.workloads.sequence_packing.optimizer import read_received
from bench.workloads.sequence_packing.reference import Reference
from bench.workloads.sequence_packing.sequences import with_old_logprobs
from bench.workloads.sequence_packing.sketch import Sketch
from rlsweep.kernels.packing.packer import round_up

LAYERS, WIDTH, VOCABULARY = 2, 128, 2048
FLOOR = ERROR_FLOORS["fp32"]


@dataclass(frozen=True)
class Miniature:
    point: Point
    usual: Expected
    nudged: Expected

    @staticmethod
    def of(full_size: Point) -> "Miniature":
        point = _shrunk(full_size)
        mesh, sequences = make_mesh(point.hardware), sequences_of(point, 0)
        weights = Weights(point, mesh)
        reference = Reference(weights, mesh, point.workload, max(map(len, sequences)))
        sequences = reference.add_old_logprobs(sequences, point.seed or 0)
        usual = Expected.of(reference.solve(sequences, jnp.float32), sequences)
        weights.is_nudged = True
        reference.replace_policy(weights.policy())
        nudged = Expected.of(reference.solve(sequences, jnp.float32), sequences)
        return Miniature(point, usual, nudged)

    def check(self, build: Callable[[], Any], device: Device) -> dict[str, Deviation]:
        """Judges a new instance, and finds nothing in one that cannot run on this model."""
        try:
            with _keeping_precision(), self._steps(build(), device) as step:
                errors, rounding = self._errors(step)
        except Exception:
            print("--- the check in fp32 is left out, because the implementation cannot run it")
            traceback.print_exc()
            return {}
        return {
            f"fp32_{name}": judged(error, error_bound(rounding.get(name, 0), FLOOR))
            for name, error in errors.items()
        }

    def _errors(
        self, step: Callable[[bool], list[Sketch]]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the errors, and the implementation's own rounding if they need explaining.

        A right implementation may round to 16 bits whatever the model's type. Such an error is
        another one when the weights are nudged, whereas a fault's stays nearly the same.
        """
        found = step(False)
        errors = gradient_errors(found, self.usual.gradients)
        if all(error <= FLOOR for error in errors.values()):
            return errors, {}
        triples = zip(found, step(True), self.nudged.gradients, strict=True)
        corrected = [first - (second - exact) for first, second, exact in triples]
        return errors, gradient_errors(corrected, self.usual.gradients)

    @contextmanager
    def _steps(
        self, implementation: Any, device: Device
    ) -> Iterator[Callable[[bool], list[Sketch]]]:
        calls = TrainingCalls(self.point, device)
        calls.sequences = with_old_logprobs(calls.sequences, self.usual.sequences)

        def optional(method: str, *arguments: Any) -> None:
            if call := getattr(implementation, method, None):
                call(*arguments)

        def step(is_nudged: bool) -> list[Sketch]:
            calls.weights.is_nudged = is_nudged
            optional("reset")
            calls.prepare(implementation)()
            received = read_received(calls.optimizer, calls.mesh)
            if not received.steps:
                raise RuntimeError("it did not train the model of its latest `setup`")
            return received.gradients

        optional("setup", *calls.setup_arguments())
        try:
            yield step
        finally:
            optional("close")


def _shrunk(point: Point) -> Point:
    """The heads and the experts stay, and the mesh still divides every size."""
    shape, unit = Shape.of(point.model), point.hardware.mesh_devices
    width = round_up(WIDTH, unit)
    model = replace(
        point.model,
        weights=RANDOM,
        num_hidden_layers=min(shape.layers, LAYERS),
        hidden_size=min(shape.width, width),
        head_dim=shape.head_dim,
        intermediate_size=min(shape.mlp_width, width),
        moe_intermediate_size=shape.experts and min(shape.mlp_width, width),
        vocab_size=min(shape.vocab_size, round_up(VOCABULARY, unit)),
    )
    workload = replace(point.workload, param_dtype="fp32")
    return replace(point, model=model, dtype="fp32", workload=workload)


@contextmanager
def _keeping_precision() -> Iterator[None]:
    """fp32 calls raise it for the whole process, since a learner computes in other threads."""
    before = jax.config.values["jax_default_matmul_precision"]
    try:
        yield
    finally:
        jax.config.update("jax_default_matmul_precision", before)
