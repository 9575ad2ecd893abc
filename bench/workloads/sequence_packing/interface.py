"""What an implementation's `setup` is given, after the model, the optimizer and the mesh."""

from dataclasses import dataclass
from typing import Any

from bench.core.shape import Shape
from bench.workloads.sequence_packing.config import SequencePacking
from bench.workloads.sequence_packing.footprint import token_bytes

USABLE_SHARE = 0.8  # a micro-batch needs its memory in one piece


@dataclass(frozen=True)
class Training:
    reference: Any  # the frozen model; None where beta is 0
    settings: SequencePacking
    prompts: int  # in a step
    longest_prompt: int
    shape: Shape
    value_bytes: int
    free_bytes: float  # over the mesh, beside the weights, the optimizer and their sum of gradients

    def rows_that_fit(self, row_tokens: int, copies: int = 0) -> int:
        """Through Tunix's model and loss at once, by estimate, beside more fp32 `copies` of it."""
        settings = self.settings
        each = token_bytes(
            self.shape, row_tokens, self.value_bytes, settings.remat, settings.flash_attention
        )
        room = USABLE_SHARE * (self.free_bytes - 4 * copies * self.shape.parameters)
        return max(1, int(room / (each * row_tokens)))

    @property
    def micro_batch_rows(self) -> int:
        return min(self.prompts, self.settings.micro_batch) * self.settings.generations
