"""Where each row of a rollout ends. These lengths stand in for EOS."""

from statistics import NormalDist

import numpy as np

from bench.workloads.lengths.draw import draw_lengths
from bench.workloads.lengths.file import LengthsFile, read_lengths

FIXED, LONG_TAIL = "fixed", "long_tail"


def long_tail(rows: int, median: float, sigma: float, limit: int, seed: int) -> list[int]:
    """Evenly spaced quantiles of a log-normal, so that the seed changes only their order."""
    normal = NormalDist()
    scores = np.array([normal.inv_cdf((row + 0.5) / rows) for row in range(rows)])
    lengths = (median * np.exp(sigma * scores)).round().clip(1, limit).astype(np.int64)
    return list(np.random.default_rng(seed).permutation(lengths).tolist())


def read_file(
    name: str, column: str | None, limit: int, tokenizer: str | None = None
) -> LengthsFile:
    """Its prompts' lengths are ignored, since a group shares one prompt."""
    named = f"{FIXED} or {LONG_TAIL}"
    return read_lengths(name, column, "none", limit, limit, "new_tokens", named, tokenizer)


def from_file(file: LengthsFile, rows: int, limit: int, seed: int) -> list[int]:
    return list(draw_lengths(file, rows, 0, limit, seed).completions.tolist())
