"""Seeded inputs whose loss and gradients are large enough, and smooth enough, to check."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from bench.backends.torch.common import DTYPES
from bench.core.point import Point
from bench.workloads.grpo_loss.config import GrpoLoss
from bench.workloads.grpo_loss.head import head_kind
from bench.workloads.grpo_loss.objective import Batch, Objective
from bench.workloads.grpo_loss.reference import chunked_logps

OUTSIDE_SHARE = 0.2  # of ratios lie beyond the clip range; half of those are on the clipped side
# The gradient jumps at the clip edges, so ratios stay this far from them, in log-ratio for each
# unit of the logits' spread: about twice what bf16's rounding of a logit can move them.
EDGE_MARGIN = 0.03
REFERENCE_NOISE = 0.5


def make_objective(point: Point) -> Objective:
    settings: GrpoLoss = point.workload
    lengths = settings.completion_lengths(point)
    return Objective(
        temperature=settings.temperature,
        epsilon_low=settings.epsilon_low,
        epsilon_high=settings.epsilon_high,
        beta=settings.beta,
        loss_type=settings.loss_type,
        importance_level=settings.importance_level,
        max_completion_length=settings.max_completion_length or max(lengths),
        # As with two micro-batches; this batch's own count would make dapo the same as bnpo.
        num_items_in_batch=settings.num_items_in_batch or 2 * sum(lengths),
    )


def make_batch(
    point: Point, device: str, draw: int = 0, exact: bool = True
) -> tuple[Batch, Tensor]:
    """A batch and its log-probs, from fp32 if `exact`. Another `draw` keeps only the lengths."""
    assert point.batch_size and point.seq_len and point.dtype and point.seed is not None
    settings: GrpoLoss = point.workload
    hidden_size, vocab_size = point.model.hidden_size, point.model.vocab_size
    grid, dtype = (point.batch_size, point.seq_len), DTYPES[point.dtype]
    generator = torch.Generator(device).manual_seed(2 * point.seed + draw)

    def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(0, std, generator=generator)

    offsets = torch.arange(point.seq_len, device=device) - _starts(point, draw, device)[:, None]
    lengths = torch.tensor(settings.completion_lengths(point), device=device)
    mask = (offsets >= 0) & (offsets < lengths[:, None])
    head = head_kind(point.model.id)
    # As in a trained model, the weights make up for the head's own scale.
    weight_std = settings.logit_scale / head.logit_scale / math.sqrt(hidden_size)
    # Masked places hold plausible values, so that code which counts them is caught.
    filler = normal(*grid) - math.log(vocab_size)
    batch = Batch(
        hidden=normal(*grid, hidden_size, dtype=dtype),
        weight=normal(vocab_size, hidden_size, std=weight_std, dtype=dtype),
        token_ids=torch.randint(vocab_size, grid, generator=generator, device=device),
        mask=mask.float(),
        # The second draw flips the signs, so that even one row meets both clip edges.
        advantages=_advantages(point, generator) * (-1) ** draw,
        old_logps=filler,
        ref_logps=filler,
        drop_masked=settings.drop_masked,
        bias=normal(vocab_size, std=1 / head.logit_scale, dtype=dtype) if head.has_bias else None,
        logit_scale=head.logit_scale,
        softcap=head.softcap,
    )
    logps = chunked_logps(batch, settings.temperature, torch.float32 if exact else dtype)
    old_logps = logps - _log_ratios(settings, batch, generator)
    ref_logps = logps + normal(*grid, std=REFERENCE_NOISE)
    old_logps, ref_logps = (torch.where(mask, values, filler) for values in (old_logps, ref_logps))
    return replace(batch, old_logps=old_logps, ref_logps=ref_logps), logps


def _starts(point: Point, draw: int, device: str) -> Tensor:
    """[B]: where the completions begin.

    The second draw moves them, so that a remembered mask shows, and moves odd rows one place less,
    so that rows differ. More than one place would cost memory in losses that take a rectangle.
    """
    assert point.batch_size
    prompt = point.workload.prompt_length(point)
    starts = [min(prompt, prompt // 2 + row % 2) for row in range(point.batch_size)]
    return torch.tensor(starts if draw else [prompt] * point.batch_size, device=device)


def _advantages(point: Point, generator: torch.Generator) -> Tensor:
    """Signs alternate, with unequal sizes so that the loss does not cancel to nothing."""
    assert point.batch_size
    sizes = torch.rand(point.batch_size, generator=generator, device=generator.device) / 2
    advantages = 1 + sizes
    advantages[1::2] = -0.25 - sizes[1::2]
    advantages[point.batch_size - point.workload.zero_advantage_rows(point) :] = 0
    return advantages


def _log_ratios(settings: GrpoLoss, batch: Batch, generator: torch.Generator) -> Tensor:
    """[B, S]: most inside the clip range, some beyond each edge, none near one."""
    low, high = math.log1p(-settings.epsilon_low), math.log1p(settings.epsilon_high)
    margin = min(EDGE_MARGIN * max(2, settings.logit_scale / settings.temperature), 2)
    inner_margin = min(margin, (high - low) / 2)
    mask = batch.mask
    place, side = torch.rand(2, *mask.shape, generator=generator, device=mask.device)
    inside = low + inner_margin + place * (high - low - 2 * inner_margin)
    above, below = high + margin + place / 4, low - margin - place / 4
    outside = torch.where(side < OUTSIDE_SHARE / 2, above, below)
    # A row's first token is never clipped, so even the shortest has a gradient.
    tokens = torch.where((side < OUTSIDE_SHARE) & (mask.cumsum(1) > 1), outside, inside)
    if settings.importance_level == "token":
        return tokens

    # Of every four rows, the second is clipped and the third is beyond the other edge.
    kind = torch.arange(len(mask), device=mask.device) % 4
    beyond = torch.where((batch.advantages > 0) == (kind == 1), above[:, 0], below[:, 0])
    wanted_means = torch.where((kind == 1) | (kind == 2), beyond, inside[:, 0])
    return tokens + (wanted_means - (tokens * mask).sum(1) / mask.sum(1))[:, None]
