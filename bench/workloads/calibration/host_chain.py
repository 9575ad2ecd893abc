"""The chain of additions on one core of a CPU."""

import numpy as np
from torch import Tensor

LINKS = np.ones(4096, np.float32)  # few enough to stay in the core's own cache


def add_one_by_one(values: Tensor, additions: Tensor) -> Tensor:
    count = int(additions)
    pieces = (LINKS[: count - start] for start in range(0, count, len(LINKS)))
    return values + sum(float(piece.cumsum()[-1]) for piece in pieces)
