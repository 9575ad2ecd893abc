"""Training steps with a fault, and steps without."""

from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp

from bench.workloads.sequence_packing.implementations.packed import Packed

LENGTHS = Path(__file__).with_name("lengths.txt")
POINT = ["workload=sequence_packing", "hardware=cpu_mesh", "dtype=bf16"]
# All seeds get the same lengths, and so the same programs.
POINT += ["model.num_hidden_layers=1", "batch_size=2", f"workload.lengths='{LENGTHS}'"]


class WrongSettings(Packed):
    def __init__(self, **factors):
        super().__init__()
        self.factors = factors

    def setup(self, model, optimizer, mesh, training):
        changes = {n: factor * getattr(training.settings, n) for n, factor in self.factors.items()}
        settings = replace(training.settings, **changes)
        super().setup(model, optimizer, mesh, replace(training, settings=settings))


class Scales(Packed):
    """Multiplies the gradient by `factor` on every `period`th call."""

    def __init__(self, factor, period=1):
        super().__init__()
        self.factor, self.period, self.calls = factor, period, 0

    def __call__(self, sequences):
        self.calls += 1
        report, gradients = self._step.gradients(sequences)
        factor = 1 if self.calls % self.period else self.factor
        self._step._update(jax.tree.map(lambda gradient: factor * gradient, gradients))
        return report


class DropsTheLongest(Packed):
    """Reports the right loss, and leaves that share of the sequences out of the gradient."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def __call__(self, sequences):
        report, ordered = self._step.gradients(sequences)[0], sorted(sequences, key=len)
        kept = len(ordered) - max(1, int(self.share * len(ordered)))
        self._step(ordered[:kept] + [replace(s, advantage=0.0) for s in ordered[kept:]])
        return report


class RemembersItsSequences(Packed):
    kept = None

    def __call__(self, sequences):
        self.kept = self.kept or sequences
        return self._step(self.kept)


class AlwaysIn16Bits(Packed):
    """Is right at a bf16 point, and rounds as much when it is given a model in fp32."""

    def setup(self, model, optimizer, mesh, training):
        super().setup(model, optimizer, mesh, training)
        stages, cast = self._step._stages, self._step._stages.layer.cast
        stages.layer.cast = lambda arrays: [
            array.astype(jnp.bfloat16).astype(array.dtype) for array in cast(arrays)
        ]


class OnlyIn16Bits(Packed):
    def setup(self, model, optimizer, mesh, training):
        assert training.value_bytes == 2
        super().setup(model, optimizer, mesh, training)


FAULTS = {
    "kl_of_the_wrong_sign": WrongSettings(beta=-1),
    "temperature_off_by_a_hundredth": WrongSettings(temperature=1.01),
    "drops_the_longest_fifth": DropsTheLongest(0.2),
    "one_percent_more": Scales(1.01),
    "remembers_its_sequences": RemembersItsSequences(),
    "every_fifth_call_nan": Scales(jnp.nan, 5),
    "every_fifth_call_doubled": Scales(2, 5),
}
RIGHT = {"packed": Packed()}  # each more would take a minute to trace for all seeds
