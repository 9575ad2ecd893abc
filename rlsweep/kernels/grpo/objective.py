"""The GRPO objective and its derivative by each token's log-prob, in closed form."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def is_per_token(importance_level: str, old_logps: Tensor | None) -> bool:
    """Whether a token's derivative is known from its own log-prob alone."""
    return importance_level == "token" or old_logps is None


@dataclass
class Objective:
    """Everything but the log-probs. `positions` index the flattened [B, S] grid."""

    raw_mask: Tensor  # [B, S], of any type
    advantages: Tensor  # [B]; these three are contiguous fp32
    old_logps: Tensor | None  # [B, S]
    ref_logps: Tensor | None  # [B, S]
    epsilon_low: float
    epsilon_high: float
    beta: float
    loss_type: str
    importance_level: str
    max_completion_length: int | None
    num_items_in_batch: float | Tensor | None

    @property
    def is_per_token(self) -> bool:
        return is_per_token(self.importance_level, self.old_logps)

    @property
    def can_flatten_tokens(self) -> bool:
        """Whether clipping can leave a token with no gradient at all."""
        return self.old_logps is not None and not self.beta

    def derivative_at(self, logps: Tensor, positions: Tensor) -> Tensor:
        """d loss / d logps for some tokens; needs `is_per_token`."""
        rows = positions // self.mask.shape[1]
        old, ref = (
            None if grid is None else grid.take(positions)
            for grid in (self.old_logps, self.ref_logps)
        )
        ratio = torch.ones_like(logps) if old is None else (logps - old).exp()
        return self._slope(logps, ratio, self.advantages[rows], ref) * self.row_weights[rows]

    def derivative(self, logps: Tensor) -> Tensor:
        """d loss / d logps for the whole batch."""
        # A sequence's ratio feeds n tokens and takes 1/n from each, so one formula serves both.
        slope = self._slope(logps, self._ratio(logps), self.advantages[:, None], self.ref_logps)
        return torch.where(self.mask, slope * self.row_weights[:, None], 0.0)

    def evaluate(self, logps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the means over unmasked tokens of being clipped and of the KL term."""
        advantages = self.advantages[:, None]
        ratio = self._ratio(logps)
        clipped = self._clipped(ratio, advantages)
        bounded = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        terms = -advantages * torch.where(clipped, bounded, ratio)
        kl = logps.new_zeros(())
        if self.ref_logps is not None:
            gap = torch.where(self.mask, self.ref_logps - logps, 0.0)
            k3 = gap.expm1() - gap
            kl = k3.sum() / self._tokens
            if self.beta:
                terms = terms + self.beta * k3
        loss = torch.where(self.mask, terms * self.row_weights[:, None], 0.0).sum()
        return loss, (clipped & self.mask).sum() / self._tokens, kl

    def _slope(
        self, logps: Tensor, ratio: Tensor, advantages: Tensor, ref_logps: Tensor | None
    ) -> Tensor:
        slope = (-advantages * ratio).masked_fill(self._clipped(ratio, advantages), 0.0)
        if self.beta and ref_logps is not None:
            slope = slope - self.beta * (ref_logps - logps).expm1()
        return slope

    def _ratio(self, logps: Tensor) -> Tensor:
        if self.old_logps is None:
            # One, except that a NaN log-prob still reaches the loss.
            return (logps - logps).exp()
        log_ratio = torch.where(self.mask, logps - self.old_logps, 0.0)
        if self.importance_level == "sequence":
            log_ratio = (log_ratio.sum(1) / self._lengths)[:, None]
        return log_ratio.exp()

    def _clipped(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        # Zero advantages have no side to clip on.
        return ((ratio > 1 + self.epsilon_high) & (advantages > 0)) | (
            (ratio < 1 - self.epsilon_low) & (advantages < 0)
        )

    # Cached, and first asked for once a GEMM is under way, so the GPU does not wait for them.
    @cached_property
    def mask(self) -> Tensor:
        return self.raw_mask.bool()

    @cached_property
    def _lengths(self) -> Tensor:
        return self.mask.sum(1, dtype=torch.float32).clamp_(min=1)

    @cached_property
    def _tokens(self) -> Tensor:
        return self.mask.sum().clamp(min=1).float()

    @cached_property
    def row_weights(self) -> Tensor:
        """[B]: the weight in the loss of each of a row's tokens."""
        batch_size, seq_len = self.mask.shape
        if self.loss_type == "grpo":
            return (self._lengths * batch_size).reciprocal_()
        normaliser: Tensor | float = self._tokens
        if self.loss_type == "dr_grpo":
            normaliser = batch_size * (self.max_completion_length or seq_len)
        elif self.loss_type == "dapo" and self.num_items_in_batch is not None:
            normaliser = self.num_items_in_batch
        return (torch.zeros_like(self.advantages) + normaliser).clamp(min=1).reciprocal()
