"""What a decoder is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Request:
    batch_size: int
    prompt_tokens: int  # with the padding
    ragged: bool  # whether any prompt is padded
    new_tokens: int  # exactly so many, EOS or not
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0  # PyTorch's own generators are seeded with it before each call
    wants_logits: bool = False
    prefill_done: Callable[[], None] = lambda: None  # to call once the prompts have been read

    @property
    def sampling(self) -> dict[str, Any]:
        """As keyword arguments, under transformers' names."""
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    @property
    def logit_scale(self) -> float:
        """Log-probs are at the temperature, or at 1 where greedy, and before top-k and top-p."""
        return 1 / (self.temperature or 1)


class Completions(NamedTuple):
    tokens: Tensor  # [batch_size, new_tokens]
    logprobs: Tensor  # likewise
    logits: Tensor | None = None  # [batch_size, new_tokens, vocabulary], unscaled; best on the CPU
