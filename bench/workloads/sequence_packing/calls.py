"""The models, the optimizer and the sequences. Every call starts from the same state."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from bench.backends.jax.memory import bytes_per_device
from bench.backends.jax.mesh import make_mesh
from bench.core.backend import Device
from bench.core.point import DTYPE_BYTES, Point
from bench.core.shape import Shape
from bench.workloads.sequence_packing.interface import Training
from bench.workloads.sequence_packing.model import Weights
from bench.workloads.sequence_packing.optimizer import blank_state, make_optimizer
from bench.workloads.sequence_packing.sequences import draw_sequences
from rlsweep.kernels.packing.packs import TrainSequence


def sequences_of(point: Point, draw: int, variant: int = 0) -> list[TrainSequence]:
    workload, vocab_size = point.workload, point.model.vocab_size
    lengths = workload.step_lengths(point)
    return draw_sequences(lengths, workload.generations, vocab_size, point.seed or 0, draw, variant)


class TrainingCalls:
    def __init__(self, point: Point, device: Device) -> None:
        assert point.batch_size and point.dtype
        if point.dtype == "fp32":  # or an accelerator would multiply in fewer bits
            jax.config.update("jax_default_matmul_precision", "highest")
        self.mesh = make_mesh(point.hardware)
        self.weights = Weights(point, self.mesh)
        self.model = self.weights.policy()
        self.optimizer = make_optimizer(self.model)
        self.sequences = sequences_of(point, 0)
        self._reset()
        room = min(device.memory_bytes, point.hardware.memory_limit_bytes or device.memory_bytes)
        self.training = Training(
            self.weights.reference() if point.workload.beta else None,
            point.workload,
            point.batch_size,
            max(len(sequence.prompt) for sequence in self.sequences),
            Shape.of(point.model),
            DTYPE_BYTES[point.dtype],
            self.mesh.size * (room - sum(point.workload.state_bytes(point).values())),
        )
        held = (self.model, self.optimizer, self.training.reference)
        self.input_bytes = bytes_per_device(nnx.state(held))

    def setup_arguments(self) -> tuple[Any, ...]:
        self._reset()
        return self.model, self.optimizer, self.mesh, self.training

    def prepare(self, implementation: Callable[..., Any]) -> Callable[[], Any]:
        self._reset()
        return partial(implementation, list(self.sequences))

    def _reset(self) -> None:
        # Deleted, so that nobody who kept them holds memory through a peer's call.
        for array in jax.tree.leaves(nnx.state((self.model, self.optimizer))):
            if not array.is_deleted():
                array.delete()
        nnx.update(self.model, self.weights.initial())
        nnx.update(self.optimizer, blank_state(self.optimizer, self.mesh))
