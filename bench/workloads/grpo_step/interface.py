"""What a trainer is given, and what it returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

# The usual 1e-6 would be rounded away in most bf16 weights, and leave no update to check.
LEARNING_RATE = 0.01
# How many values each optimizer keeps for a weight. Adafactor's are negligible.
OPTIMIZER_STATES = {"adamw": 2, "adafactor": 0, "sgd": 0}


@dataclass(frozen=True)
class Step:
    num_prompts: int
    group_size: int
    prompt_len: int
    new_tokens: int  # the limit
    lengths: tuple[int, ...]  # where each row ends, in place of EOS; no trainer may plan with them
    micro_batch: int
    checkpointing: bool
    lora_rank: int  # 0 trains all weights
    beta: float
    optimizer: str
    seed: int
    memory_limit_bytes: int | None  # for a trainer that sizes a pool

    @property
    def rows(self) -> int:
        return self.num_prompts * self.group_size


class Stepped(NamedTuple):
    completions: list[list[int]]  # one for each row, group after group
    gradients: dict[str, Tensor]  # as the optimizer got them, by the names of the model's weights
