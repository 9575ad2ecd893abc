"""What an implementation is given, and the loss that it must compute, in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    hidden: Tensor  # [B, S, H]; hidden[b, s] predicts token_ids[b, s]
    weight: Tensor  # [V, H]
    token_ids: Tensor  # [B, S] int64
    mask: Tensor  # [B, S] fp32: 1 on completion tokens, else 0
    advantages: Tensor  # [B] fp32
    old_logps: Tensor  # [B, S] fp32
    ref_logps: Tensor  # [B, S] fp32
    drop_masked: bool = True
    # The model's logits are cap(logit_scale * (hidden @ weight.T + bias)).
    bias: Tensor | None = None  # [V]
    logit_scale: float = 1.0
    softcap: float | None = None  # cap(x) = softcap * tanh(x / softcap)

    def transforms(self) -> dict[str, Any]:
        """Those of the three that this head has, as keywords."""
        scale = None if self.logit_scale == 1 else self.logit_scale
        found = {"bias": self.bias, "logit_scale": scale, "softcap": self.softcap}
        return {name: value for name, value in found.items() if value is not None}

    def leaves(self) -> dict[str, Tensor]:
        """The tensors that get a gradient."""
        bias = {} if self.bias is None else {"bias": self.bias}
        return {"hidden": self.hidden, "weight": self.weight, **bias}

    def positions(self) -> Tensor:
        """The places in the flattened [B, S] grid that need logits."""
        if self.drop_masked:
            return self.mask.flatten().nonzero()[:, 0]
        return torch.arange(self.mask.numel(), device=self.mask.device)

    def select(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states [N, H] and targets [N] there."""
        return self.hidden.flatten(0, 1).index_select(0, positions), self.token_ids.take(positions)

    def scatter(self, values: Tensor, positions: Tensor) -> Tensor:
        """[N] values back onto the [B, S] grid, with zero elsewhere."""
        grid = values.new_zeros(self.mask.numel()).index_copy(0, positions, values)
        return grid.view_as(self.mask)


@dataclass(frozen=True)
class Objective:
    temperature: float
    epsilon_low: float
    epsilon_high: float
    beta: float
    loss_type: str
    importance_level: str
    max_completion_length: int
    num_items_in_batch: int


Loss = Callable[[Batch, Objective], Tensor]
# (hidden [N, H], weight [V, H], targets [N], temperature, **transforms) -> fp32 log-probs [N]
TokenLogps = Callable[..., Tensor]


def transformed(
    products: Tensor, temperature: float, logit_scale: float, softcap: float | None
) -> Tensor:
    """The logits over the temperature, in as few passes as plain PyTorch allows."""
    if softcap is not None:
        return (products * (logit_scale / softcap)).tanh() * (softcap / temperature)
    return products if temperature == logit_scale else products / (temperature / logit_scale)


def full_logps(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    temperature: float,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    products = torch.nn.functional.linear(hidden, weight, bias).float()
    logits = transformed(products, temperature, logit_scale, softcap)
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def loss_terms(logps: Tensor, batch: Batch, objective: Objective) -> Tensor:
    """Each token's part of the loss, [B, S], from log-probs [B, S]."""
    counted = batch.mask.bool()
    lengths = batch.mask.sum(1, keepdim=True).clamp(min=1)
    log_ratio = torch.where(counted, logps - batch.old_logps, 0.0)
    if objective.importance_level == "sequence":
        log_ratio = log_ratio.sum(1, keepdim=True) / lengths
    ratio = log_ratio.exp()
    bounded = ratio.clamp(1 - objective.epsilon_low, 1 + objective.epsilon_high)
    advantages = batch.advantages[:, None]
    terms = -torch.minimum(ratio * advantages, bounded * advantages)
    if objective.beta:
        gap = torch.where(counted, batch.ref_logps - logps, 0.0)
        terms = terms + objective.beta * (gap.exp() - gap - 1)

    terms = terms * batch.mask
    if objective.loss_type == "grpo":
        return terms / (lengths * len(lengths))
    if objective.loss_type == "bnpo":
        return terms / batch.mask.sum().clamp(min=1)
    if objective.loss_type == "dr_grpo":
        return terms / (len(lengths) * objective.max_completion_length)
    return terms / objective.num_items_in_batch


def loss_through(token_logps: TokenLogps, batch: Batch, objective: Objective) -> Tensor:
    """The whole loss around a function that gives tokens' log-probs."""
    return loss_at(token_logps, batch.positions(), batch, objective)


def loss_at(
    token_logps: TokenLogps, positions: Tensor, batch: Batch, objective: Objective
) -> Tensor:
    hidden, targets = batch.select(positions)
    logps = token_logps(hidden, batch.weight, targets, objective.temperature, **batch.transforms())
    return loss_terms(batch.scatter(logps, positions), batch, objective).sum()
