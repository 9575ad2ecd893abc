"""The GRPO objective and its derivative by each token's log-prob, in closed form."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


def is_per_token(importance_level: str, old_logps: Tensor | None, advantages: Tensor) -> bool:
    """Whether a token's derivative is known from its own log-prob and advantage alone."""
    return importance_level == "token" or (old_logps is None and advantages.ndim == 1)


@dataclass
class Objective:
    """Everything but the log-probs. `positions` index the flattened [B, S] grid."""

    raw_mask: Tensor  # [B, S], of any type
    advantages: Tensor  # [B] or [B, S]; these three are contiguous fp32
    old_logps: Tensor | None  # [B, S]
    ref_logps: Tensor | None  # [B, S]
    epsilon_low: float
    epsilon_high: float
    beta: float
    loss_type: str
    importance_level: str
    max_completion_length: int | None
    num_items_in_batch: float | Tensor | None
    use_bias_correction_kl: bool

    @property
    def is_per_token(self) -> bool:
        return is_per_token(self.importance_level, self.old_logps, self.advantages)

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
        slope = self._policy_slope(ratio, self._token_advantages.take(positions))
        if self.beta and ref is not None:
            slope = slope + self._kl_slope(ref - logps, ratio)
        return slope * self.row_weights[rows]

    def derivative(self, logps: Tensor) -> Tensor:
        """d loss / d logps for the whole batch."""
        token_ratio, ratio = self._ratios(logps)
        slope = self._policy_slope(ratio, self._token_advantages)
        if self.importance_level == "sequence":
            slope = self._row_means(slope)  # its ratio feeds n tokens, and takes 1/n from each
        if self.beta and self.ref_logps is not None:
            slope = slope + self._kl_slope(self.ref_logps - logps, token_ratio)
        return torch.where(self.mask, slope * self.row_weights[:, None], 0.0)

    def evaluate(self, logps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the means over unmasked tokens of being clipped and of the KL term."""
        advantages = self._token_advantages
        token_ratio, ratio = self._ratios(logps)
        clipped = self._clipped(ratio, advantages)
        bounded = ratio.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
        # Zero times an overflowed ratio would be NaN.
        terms = -advantages * torch.where(clipped | (advantages == 0), bounded, ratio)
        kl = logps.new_zeros(())
        if self.ref_logps is not None:
            gap = torch.where(self.mask, self.ref_logps - logps, 0.0)
            k3 = gap.expm1() - gap
            if self.use_bias_correction_kl:
                k3 = k3 * token_ratio
            kl = k3.sum() / self._tokens
            if self.beta:
                terms = terms + self.beta * k3
        loss = torch.where(self.mask, terms * self.row_weights[:, None], 0.0).sum()
        return loss, (clipped & self.mask).sum() / self._tokens, kl

    def _policy_slope(self, ratio: Tensor, advantages: Tensor) -> Tensor:
        is_flat = self._clipped(ratio, advantages) | (advantages == 0)
        return (-advantages * ratio).masked_fill(is_flat, 0.0)

    def _kl_slope(self, gap: Tensor, token_ratio: Tensor) -> Tensor:
        return -self.beta * (token_ratio * gap if self.use_bias_correction_kl else gap.expm1())

    def _ratios(self, logps: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's own ratio, and the one at the importance level."""
        # On-policy they are one, except that a NaN log-prob still reaches the loss.
        old_logps = logps if self.old_logps is None else self.old_logps
        log_ratio = torch.where(self.mask, logps - old_logps, 0.0)
        ratio = log_ratio.exp()
        return ratio, ratio if self.importance_level == "token" else self._row_means(
            log_ratio
        ).exp()

    def _row_means(self, values: Tensor) -> Tensor:
        return (torch.where(self.mask, values, 0.0).sum(1) / self._lengths)[:, None]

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
    def _token_advantages(self) -> Tensor:
        advantages = self.advantages if self.advantages.ndim == 2 else self.advantages[:, None]
        return advantages.expand(self.mask.shape)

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
        return (self.advantages.new_zeros(batch_size) + normaliser).clamp(min=1).reciprocal()
