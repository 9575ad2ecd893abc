"""How a token is chosen."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature={self.temperature}: must be 0 (greedy) or above")
        if not isinstance(self.top_k, Integral) or self.top_k < 0:
            raise ValueError(f"top_k={self.top_k}: must be a whole number, 0 (all tokens) or above")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p}: must be above 0 and at most 1")
        if not 0 <= self.min_p <= 1:
            raise ValueError(f"min_p={self.min_p}: must be from 0 to 1")
        if not 0 < self.repetition_penalty < math.inf:
            raise ValueError(f"repetition_penalty={self.repetition_penalty}: must be above 0")

    @classmethod
    def of(cls, **options: Any) -> "Sampling":
        """An option that is None keeps its default. Others may be NumPy's or PyTorch's scalars."""
        given = {name: value for name, value in options.items() if value is not None}
        return cls(**{k: v.item() if hasattr(v, "item") else v for k, v in given.items()})

    @property
    def scale(self) -> float:
        """Of the logits. Greedy tokens get their log-probs at temperature 1."""
        return 1 / (self.temperature or 1)

    def scores(self, logits: Tensor, history: Tensor, rows: Tensor) -> Tensor:
        """The logits that tokens are drawn from: those in a row's history are penalised."""
        if (penalty := self.repetition_penalty) == 1:
            return logits
        scores, seen = logits.to(torch.float32, copy=True), history[rows]
        old = scores.gather(1, seen)
        return scores.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))

    def cutoffs(
        self, scores: Tensor, nucleus: Callable[[Tensor, float, float], Tensor]
    ) -> Tensor | None:
        """Each row's lowest score that may be drawn, by top-k, top-p and min-p. Ties are kept."""
        if not self.temperature:
            return None
        cutoffs = None
        if 0 < self.top_k < scores.shape[1]:
            ranked = scores.topk(self.top_k).values.float()
            cutoffs = ranked[:, -1].contiguous()
            if self.top_p < 1:
                cutoffs = last_within(ranked, (ranked * self.scale).softmax(1), self.top_p)
        elif self.top_p < 1:
            cutoffs = nucleus(scores, self.scale, self.top_p)
        if self.min_p:
            lowest = scores.amax(1).float() + math.log(self.min_p) * self.temperature
            cutoffs = lowest if cutoffs is None else cutoffs.maximum(lowest)
        return cutoffs


def last_within(ranked: Tensor, chances: Tensor, top_p: float) -> Tensor:
    """Of scores in falling order, the first at which the sum of the chances reaches `top_p`."""
    last = (chances.cumsum(1)[:, :-1] < top_p).sum(1, keepdim=True)
    return ranked.gather(1, last)[:, 0]
