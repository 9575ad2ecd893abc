"""One sequence to a row: all padded to the limits, or each to the nearest of a few sizes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from bench.workloads.sequence_packing.implementations.buckets import choose_widths
from bench.workloads.sequence_packing.implementations.tunix_loss import TunixLossStep, blank_example
from bench.workloads.sequence_packing.interface import Training
from rlsweep import StepReport, TrainSequence
from rlsweep.kernels.packing.packer import round_up

ALIGNMENT = 8  # of a row's width, for the matrix units


def into_buckets(
    sequences: Sequence[TrainSequence], buckets: int, alignment: int
) -> Iterator[tuple[int, Sequence[TrainSequence]]]:
    """Yields each bucket's width and members. The widths are the best for these very lengths."""
    needed = np.array([round_up(len(s), max(alignment, ALIGNMENT)) for s in sequences])
    widths = choose_widths(needed, buckets)
    places = np.searchsorted(widths, needed)
    for place, width in enumerate(widths):
        yield width, [sequences[index] for index in np.flatnonzero(places == place).tolist()]


def micro_batches(
    sequences: Sequence[TrainSequence], most_rows: int, shards: int
) -> Iterator[tuple[int, Sequence[TrainSequence]]]:
    """Each with its number of rows: one for all, that leaves the fewest blank."""
    most_rows = max(1, most_rows // shards) * shards
    sizes = range(most_rows, most_rows // 2, -shards)
    fewest = min(sizes, key=lambda rows: round_up(len(sequences), rows))
    rows = min(fewest, round_up(len(sequences), shards))
    for start in range(0, len(sequences), rows):
        yield rows, sequences[start : start + rows]


class _Rows:
    def setup(self, model: Any, optimizer: Any, mesh: Mesh, training: Training) -> None:
        self._step = TunixLossStep(model, optimizer, mesh, training)
        self._training, self._shards = training, mesh.shape["fsdp"]


class Padded(_Rows):
    """As Tunix's learners lay them out: prompts padded on the left, completions on the right."""

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        training, examples = self._training, []
        widths = (training.settings.prompt_limit, training.settings.response_limit)
        most_rows = min(training.micro_batch_rows, training.rows_that_fit(sum(widths)))
        for rows, members in micro_batches(sequences, most_rows, self._shards):
            examples.append(example := blank_example(rows, *widths, training.settings.off_policy))
            for row, sequence in enumerate(members):
                example.prompt_ids[row, -len(sequence.prompt) :] = sequence.prompt
                example.completion_ids[row, : len(sequence.completion)] = sequence.completion
                _mark_completion(example, row, 0, sequence)
        return self._step(examples)


class Bucketed(_Rows):
    """Prompts get no padding."""

    def __init__(self, buckets: int = 6, tokens: int | None = None) -> None:
        self._buckets, self._tokens = buckets, tokens

    def __call__(self, sequences: Sequence[TrainSequence]) -> StepReport:
        training, settings, examples = self._training, self._training.settings, []
        alignment = settings.flash_block if settings.flash_attention else 1
        for width, bucket in into_buckets(sequences, self._buckets, alignment):
            most_rows = training.rows_that_fit(width)
            if self._tokens:
                most_rows = min(most_rows, self._shards * self._tokens // width)
            for rows, members in micro_batches(bucket, most_rows, self._shards):
                examples.append(example := blank_example(rows, 1, width - 1, settings.off_policy))
                for row, sequence in enumerate(members):
                    tokens = np.concatenate([sequence.prompt, sequence.completion])
                    example.prompt_ids[row] = tokens[0]
                    example.completion_ids[row, : len(tokens) - 1] = tokens[1:]
                    _mark_completion(example, row, len(sequence.prompt) - 1, sequence)
        return self._step(examples)


def _mark_completion(example: Any, row: int, start: int, sequence: TrainSequence) -> None:
    places = (row, slice(start, start + len(sequence.completion)))
    example.completion_mask[places], example.advantages[row] = 1, sequence.advantage
    if sequence.old_logprobs is not None:
        example.old_per_token_logps[places] = sequence.old_logprobs
