"""One GRPO step: packs, the reference's pass, the policy's both ways, and the update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from rlsweep.kernels.packing.attention import Layout, choose_layout, cudnn_capability
from rlsweep.kernels.packing.layer import require_supported
from rlsweep.kernels.packing.packs import Packs, TrainSequence, pack_sequences
from rlsweep.kernels.packing.placement import shard_rows, tunix_context
from rlsweep.kernels.packing.stages import Arrays, Objective, Stages, arrays_of, head_of
from rlsweep.kernels.packing.update import Update

Batch = tuple[Packs, Layout]  # one pack for each shard of `fsdp`


class StepReport(NamedTuple):
    loss: Any  # these two are means over sequences of means over their completions
    kl: Any
    tokens: int  # completion tokens that were trained on
    computed_tokens: int  # positions that the policy ran on, prompts and padding included


class PackedStep:
    """Trains `model` in place. The mesh has the axes `fsdp` and `tp`."""

    def __init__(
        self,
        model: Any,
        optimizer: nnx.Optimizer[Any],
        mesh: Mesh,
        *,
        reference: Any = None,
        pack_tokens: int = 4096,
        beta: float = 0.0,
        epsilon: float = 0.2,
        temperature: float = 1.0,
        wave: int = 8,
    ) -> None:
        require_supported(model)
        if beta and reference is None:
            raise ValueError(f"beta={beta} needs a reference model")
        if temperature <= 0 or wave < 1:
            raise ValueError(f"temperature={temperature} and wave={wave} must be above 0")
        self._model, self._mesh = model, mesh
        self._reference: Any = reference if beta else None
        self._pack_tokens, self._wave = pack_tokens, wave
        self._stages = Stages(model, mesh, Objective(beta, epsilon, temperature))
        self._update = Update(model, optimizer)
        self._structure = jax.tree.structure(nnx.state(model))
        config = model.config
        self._capability = cudnn_capability(mesh, config.dtype, config.head_dim)
        self._alignment = config.flash_attention_block_size if config.use_flash_attention else 1

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        report, gradients = self.gradients(sequences)
        self._update(gradients)
        return report

    def gradients(self, sequences: Sequence[TrainSequence]) -> tuple[StepReport, Any]:
        """In fp32, shaped as `nnx.state(model)`. Nothing is updated."""
        model, shards = self._model, self._mesh.shape["fsdp"]
        packs = pack_sequences(sequences, self._pack_tokens, shards, self._alignment)
        if not 0 <= packs.tokens.min() <= packs.tokens.max() < model.config.vocab_size:
            raise ValueError(f"a token is outside the vocabulary of {model.config.vocab_size}")
        whole = (packs, choose_layout(packs, self._capability))
        starts = range(0, len(packs.tokens), shards)
        with tunix_context(model, self._mesh):
            totals = Totals(self._stages)
            for wave in np.array_split(starts, -(-len(starts) // self._wave)):
                rows = (slice(start, start + shards) for start in wave)
                self._train([shard_rows(whole, self._mesh, part) for part in rows], totals)
        loss, kl = totals.sums
        report = StepReport(loss, kl, int(np.count_nonzero(packs.weights)), packs.tokens.size)
        gradients = jax.tree.leaves(totals.by_module(model.config.use_tied_embedding))
        return report, jax.tree.unflatten(self._structure, gradients)

    def _train(self, wave: Sequence[Batch], totals: "Totals") -> None:
        """Layer by layer, so that each one's weights are cast once for all of a wave."""
        stages, model = self._stages, self._model
        references = self._score(wave) if self._reference else [None] * len(wave)
        inputs = [self._embed(model, wave)]
        for layer in model.layers:
            inputs.append(self._forward(layer, inputs[-1], wave))

        weights, slopes = stages.head.cast(arrays_of(head_of(model))), []
        for x, (pack, _), reference in zip(inputs.pop(), wave, references, strict=True):
            totals.head, slope, sums = stages.head_backward(
                totals.head, weights, x, pack, reference
            )
            totals.sums += sums
            slopes.append(slope)
        for depth in reversed(range(len(model.layers))):
            weights = stages.layer.cast(arrays_of(model.layers[depth]))
            total = totals.layers.get(depth) or stages.layer.zeros()
            for index, x in enumerate(inputs.pop()):
                total, slopes[index] = stages.backward(
                    total, weights, x, slopes[index], *wave[index]
                )
            totals.layers[depth] = total
        for (pack, _), slope in zip(wave, slopes, strict=True):
            totals.embedder = stages.embed_backward(totals.embedder, pack.tokens, slope)

    def _score(self, wave: Sequence[Batch]) -> Sequence[jax.Array | None]:
        hidden = self._embed(self._reference, wave)
        for layer in self._reference.layers:
            hidden = self._forward(layer, hidden, wave)
        weights = self._stages.head.cast(arrays_of(head_of(self._reference)))
        pairs = zip(hidden, wave, strict=True)
        return [self._stages.logprobs(weights, x, pack.targets) for x, (pack, _) in pairs]

    def _embed(self, model: Any, wave: Sequence[Batch]) -> Arrays:
        weights = arrays_of(model.embedder)
        return [self._stages.embed(weights, pack.tokens) for pack, _ in wave]

    def _forward(self, layer: Any, hidden: Arrays, wave: Sequence[Batch]) -> Arrays:
        weights = self._stages.layer.cast(arrays_of(layer))
        pairs = zip(hidden, wave, strict=True)
        return [self._stages.forward(weights, x, *batch) for x, batch in pairs]


class Totals:
    """The sums over the packs so far."""

    def __init__(self, stages: Stages) -> None:
        self.sums: Any = np.zeros(2, np.float32)
        self.head, self.embedder = stages.head.zeros(), stages.embedder.zeros()
        self.layers: dict[int, Arrays] = {}

    def by_module(self, is_tied: bool) -> dict[str, Any]:
        """Under the model's names, by which its state is ordered too."""
        (embedding,), (norm, projection) = self.embedder, self.head
        ends = (
            {"embedder": embedding + projection}
            if is_tied
            else {"embedder": embedding, "lm_head": projection}
        )
        return {**ends, "final_norm": norm, "layers": self.layers}
