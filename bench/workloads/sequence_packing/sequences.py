"""A step's seeded tokens and advantages."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.workloads.lengths.draw import Lengths
from rlsweep.kernels.packing.packs import TrainSequence

PAD_ID = 0  # never drawn, since Tunix finds padding by its id
CHANGED_SHARE = 4  # one group in this many differs in the second draw
EDGE_MARGIN = 0.3  # in log-ratio; the gradient jumps at a clip edge, so no ratio lies near one


def draw_sequences(
    lengths: Lengths, generations: int, vocab_size: int, seed: int, draw: int = 0, variant: int = 0
) -> list[TrainSequence]:
    """Group by group. A second draw changes only some, so that its reference costs little.

    A variant replaces a random half of the tokens by their twins.
    """
    sequences = []
    groups = zip(
        *(part.reshape(-1, generations) for part in (lengths.prompts, lengths.completions)),
        strict=True,
    )
    for group, (prompts, completions) in enumerate(groups):
        random = np.random.default_rng([seed, group, draw * (group % CHANGED_SHARE == 0)])
        rewards = random.random(generations)
        advantages = (rewards - rewards.mean()) / rewards.std(ddof=1)
        tokens = random.integers(
            PAD_ID + 1, vocab_size, prompts.max() + completions.sum(), np.int32
        )
        if variant:
            swapped = np.random.default_rng([seed, group, variant]).random(len(tokens)) < 0.5
            tokens = np.where(swapped, _twins(tokens, vocab_size), tokens)
        tokens.flags.writeable = False
        prompt, *drawn = np.split(tokens, prompts.max() + completions.cumsum() - completions)
        for length, completion, advantage in zip(prompts, drawn, advantages, strict=True):
            sequences.append(TrainSequence(prompt[:length], completion, float(advantage)))
    return sequences


def draw_log_ratios(count: int, epsilon: float, seed: Sequence[int]) -> NDArray[np.float64]:
    """A sixth lie beyond each clip edge. The first never does, so every sequence has a gradient."""
    low, high = np.log1p(-epsilon), np.log1p(epsilon)
    choices = [low - EDGE_MARGIN, high + EDGE_MARGIN, low / 4, high / 4, low / 8, high / 8]
    return np.append(high / 4, np.random.default_rng(seed).choice(choices, count - 1))


def with_old_logprobs(
    sequences: Sequence[TrainSequence], solved: Sequence[TrainSequence]
) -> list[TrainSequence]:
    """Takes them from `solved`, the same sequences as the reference was given."""
    pairs = zip(sequences, solved, strict=True)
    return [replace(sequence, old_logprobs=copy(other.old_logprobs)) for sequence, other in pairs]


def pair_of(tokens: Any) -> Any:
    """Tokens 1 and 2 are twins, then 3 and 4, and so on. Random weights are the same for twins."""
    return (tokens + 1) // 2


def _twins(tokens: NDArray[np.int32], vocab_size: int) -> NDArray[np.int32]:
    """The last token may have none, and then stays."""
    return np.minimum(np.where(tokens % 2, tokens + 1, tokens - 1), np.int32(vocab_size - 1))
