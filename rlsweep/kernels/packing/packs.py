"""Sequences laid out in packs of one length, with what the loss needs of each token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlsweep.kernels.packing.packer import pack_lengths, round_up

LENGTH_STEPS = 32  # a pack's length is one of this many, so that few shapes are ever compiled


@dataclass(frozen=True)
class TrainSequence:
    prompt: NDArray[np.integer]
    completion: NDArray[np.integer]
    advantage: float
    old_logprobs: NDArray[np.floating] | None = None  # of the completion; None is on-policy

    def __len__(self) -> int:
        return len(self.prompt) + len(self.completion)


class Packs(NamedTuple):
    """Arrays of [packs, length]. The last four are at the token that predicts, not the target."""

    tokens: Any
    positions: Any  # from 0 in each sequence
    segments: Any  # from 1 in each pack; its padding is 0
    targets: Any
    weights: Any  # in the mean over sequences of the mean over their completions; else 0
    advantages: Any
    old_logprobs: Any  # NaN where there are none


def pack_sequences(
    sequences: Sequence[TrainSequence], capacity: int, multiple: int = 1, alignment: int = 1
) -> Packs:
    """The packs number a multiple of `multiple`, and their length one of `alignment`."""
    _require_trainable(sequences)
    if capacity % alignment:
        raise ValueError(f"a pack of {capacity} tokens is no multiple of {alignment}")
    lengths = [len(sequence) for sequence in sequences]
    members = pack_lengths(lengths, capacity, multiple)
    fullest = max(sum(lengths[index] for index in pack) for pack in members)
    step = round_up(math.ceil(capacity / LENGTH_STEPS), alignment)
    shape = (len(members), min(capacity, round_up(fullest, step)))
    tokens, positions, segments = np.zeros((3, *shape), np.int32)
    weights, advantages = np.zeros((2, *shape), np.float32)
    old_logprobs = np.full(shape, np.nan, np.float32)
    counting = np.arange(shape[1])
    for row, pack in enumerate(members):
        start = 0
        for segment, index in enumerate(pack, 1):
            sequence, end = sequences[index], start + lengths[index]
            middle = start + len(sequence.prompt)
            tokens[row, start:middle], tokens[row, middle:end] = (
                sequence.prompt,
                sequence.completion,
            )
            positions[row, start:end], segments[row, start:end] = counting[: end - start], segment
            predicting = (row, slice(middle - 1, end - 1))
            weights[predicting] = 1 / (len(sequences) * (end - middle))
            advantages[predicting] = sequence.advantage
            if sequence.old_logprobs is not None:
                old_logprobs[predicting] = sequence.old_logprobs
            start = end
    targets = np.roll(tokens, -1, axis=1)
    return Packs(tokens, positions, segments, targets, weights, advantages, old_logprobs)


def _require_trainable(sequences: Sequence[TrainSequence]) -> None:
    if not sequences:
        raise ValueError("there is no sequence to train on")
    for index, sequence in enumerate(sequences):
        if not len(sequence.prompt) or not len(sequence.completion):
            raise ValueError(f"sequence {index} has an empty prompt or completion")
        old = sequence.old_logprobs
        if old is not None and len(old) != len(sequence.completion):
            raise ValueError(
                f"sequence {index} has {len(old)} old log-probabilities for "
                f"{len(sequence.completion)} completion tokens"
            )
