"""Ties between a mixture's experts, and how many steps they may excuse.

Where two experts score almost alike, rounding decides between them. Either choice is right, but
the step's logits then differ from the reference's by far more than rounding.
"""

from collections.abc import Callable
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor
from torch.overrides import TorchFunctionMode

TIE_ROUNDINGS = 64  # of the largest score; the errors of all earlier layers add up in a score
# The bounds come from plain code's other steps, so about this share of any right decoder's may
# miss them. The rest is a margin, since one choice also moves the steps after it.
REROUTED_SHARE = 0.25
EXCUSED_SHARE = 0.35
FALSE_ALARM_RATE = 1e-5


class TieDetector(TorchFunctionMode):
    """transformers' routers have no common class, but they choose by `topk` over the last axis."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._tolerance = TIE_ROUNDINGS * torch.finfo(dtype).eps
        self.has_ties = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and not self.has_ties:
            scores, chosen = args[0], found.indices.shape[-1]
            if chosen < scores.shape[-1]:
                best = scores.topk(chosen + 1).values
                margins = best[..., -2] - best[..., -1]
                self.has_ties = bool((margins <= self._tolerance * best[..., 0].abs()).any())
        return found


def excused_steps(steps: int) -> int:
    """How many of them chance can make miss their bounds."""
    return int(binom.isf(FALSE_ALARM_RATE, steps, EXCUSED_SHARE))
