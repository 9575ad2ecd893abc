"""What a decoder is given, and what it returns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Request:
    batch_size: int  # all rows, of all groups
    prompt_tokens: int  # with the padding
    ragged: bool  # whether any prompt is padded
    new_tokens: int  # the limit, which every row reaches unless `lengths` is given
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    seed: int = 0  # PyTorch's own generators are seeded with it before each call
    wants_logits: bool = False
    prefill_done: Callable[[], None] = lambda: None  # to call once the prompts have been read
    # Where each row ends, in place of EOS. `setup` is not told, and no call may plan with them.
    lengths: tuple[int, ...] | None = None
    logit_sample: tuple[int, ...] = ()  # rows whose logits are welcome where all would be too many

    @property
    def row_lengths(self) -> tuple[int, ...]:
        return self.lengths or (self.new_tokens,) * self.batch_size

    @property
    def logit_rows(self) -> tuple[int, ...]:
        """The rows whose logits this call returns, in this order. A timed call has none."""
        return tuple(range(self.batch_size)) if self.wants_logits else self.logit_sample

    @property
    def is_filtered(self) -> bool:
        return bool(self.top_k) or self.top_p < 1

    @property
    def sampling(self) -> dict[str, Any]:
        """As keyword arguments, under transformers' names."""
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}

    @property
    def logit_scale(self) -> float:
        """Log-probs are at the temperature, or at 1 where greedy, and before top-k and top-p."""
        return 1 / (self.temperature or 1)


class Completions(NamedTuple):
    """`steps` is from the longest row's length to `new_tokens`. Past its end, a row is ignored."""

    tokens: Tensor  # [batch_size, steps]
    logprobs: Tensor  # likewise
    logits: Tensor | None = None  # [logit rows, steps, vocabulary], unscaled; best on the CPU
