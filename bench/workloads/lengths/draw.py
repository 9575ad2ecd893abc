"""The lengths of one step's sequences."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.workloads.lengths.file import LengthsFile

# The share of the completions in each range, whose ends are in 1024ths of the response limit.
DISTRIBUTIONS = {
    "high_variance": ((0.8, 16, 128), (0.2, 512, 921)),
    "random": ((1.0, 512, 1024),),
}


@dataclass(frozen=True)
class Lengths:
    prompts: NDArray[np.int64]
    completions: NDArray[np.int64]

    @property
    def totals(self) -> NDArray[np.int64]:
        return self.prompts + self.completions


def is_named(source: str) -> bool:
    return source.lower() in DISTRIBUTIONS


def draw_lengths(
    source: str | LengthsFile, count: int, prompt_len: int, limit: int, seed: int
) -> Lengths:
    random, prompts = np.random.default_rng(seed), np.full(count, prompt_len)
    if isinstance(source, str):
        return Lengths(prompts, _from_ranges(source, count, limit, random))
    rows = _representative_rows(source.completions, count, random)
    return Lengths(
        prompts if source.prompts is None else source.prompts[rows], source.completions[rows]
    )


def _from_ranges(
    name: str, count: int, limit: int, random: np.random.Generator
) -> NDArray[np.int64]:
    """Each range gets its exact share, so that seeds differ little in their work."""
    shares, *ends = np.array(DISTRIBUTIONS[name]).T
    low, high = (np.maximum(1, end.astype(np.int64) * limit // 1024) for end in ends)
    ranges = np.searchsorted(shares.cumsum(), (np.arange(count) + 0.5) / count)
    return random.permutation(random.integers(low[ranges], high[ranges], endpoint=True))


def _representative_rows(
    completions: NDArray[np.int64], count: int, random: np.random.Generator
) -> NDArray[np.intp]:
    """Evenly spaced in order of length, so that a step has the file's own mix."""
    if len(completions) == count:
        return np.arange(count)
    places = (np.arange(count) + random.random()) * len(completions) / count
    return random.permutation(np.argsort(completions, kind="stable")[places.astype(np.intp)])
