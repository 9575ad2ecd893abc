"""How a token is chosen."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature={self.temperature}: must be 0 (greedy) or above")
        if self.top_k < 0:
            raise ValueError(f"top_k={self.top_k}: must be 0 (all tokens) or above")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p={self.top_p}: must be above 0 and at most 1")

    @property
    def scale(self) -> float:
        """Of the logits. Greedy tokens get their log-probs at temperature 1."""
        return 1 / (self.temperature or 1)

    def cutoffs(self, logits: Tensor) -> Tensor | None:
        """Each row's lowest logit that may be drawn, by top-k and then top-p. Ties are kept."""
        limits_count = 0 < self.top_k < logits.shape[1]
        if not self.temperature or not (limits_count or self.top_p < 1):
            return None
        ranked = (logits.topk(self.top_k) if limits_count else logits.sort(descending=True)).values
        if self.top_p == 1:
            return ranked[:, -1].float().contiguous()
        mass = (ranked.float() * self.scale).softmax(1).cumsum(1)
        last = (mass[:, :-1] < self.top_p).sum(1, keepdim=True)
        return ranked.gather(1, last)[:, 0].float()
