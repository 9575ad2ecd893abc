"""The head's steps in plain PyTorch. `triton_ops` has the same functions."""

import torch
from torch import Tensor

from bench.kernels.grpo.objective import Objective

VOCAB_BLOCK = 4096


def split_positions(mask: Tensor, movers: Tensor | None) -> tuple[Tensor, Tensor]:
    """The non-zero places of a [B, S] mask: in rows where `movers` is not zero, and in others."""
    mask = mask.bool()
    live = mask if movers is None else mask & movers.bool()[:, None]
    return live.flatten().nonzero()[:, 0], (mask ^ live).flatten().nonzero()[:, 0]


def gather(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, positions: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A copy of the hidden rows there, their targets, the targets' logits, and zeros to raise."""
    rows = _rows_at(hidden, positions)
    targets = token_ids.take(positions).long()
    logits = torch.linalg.vecdot(rows.float(), weight.index_select(0, targets).float())
    return rows, targets, logits * scale, torch.zeros_like(logits)


def exponentiate(
    rows: Tensor,
    weight: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    raised: Tensor,
    scale: float,
    headroom: float,
    exps: Tensor | None,
) -> Tensor:
    """Writes exp(logit - target logit - raised), zero at the target; returns [parts, N] sums.

    Sets `raised` to the row's largest exponent where that is above `headroom`.
    """
    rows = rows.float()

    def sweep(shift: Tensor) -> tuple[Tensor, Tensor]:
        sums, peaks = torch.zeros_like(shift), torch.zeros_like(shift)
        for start in range(0, len(weight), VOCAB_BLOCK):
            block = weight[start : start + VOCAB_BLOCK].float()
            columns = torch.arange(start, start + len(block), device=rows.device)
            exponents = torch.addmm(shift[:, None], rows, block.T, beta=-1, alpha=scale)
            exponents.masked_fill_(columns == targets[:, None], -torch.inf)
            peaks = torch.maximum(peaks, exponents.amax(1))
            sums += exponents.exp_().sum(1)
            if exps is not None:
                exps[:, start : start + VOCAB_BLOCK] = exponents
        return sums, peaks

    sums, peaks = sweep(target_logits)
    raised.copy_(torch.where(peaks > headroom, peaks, 0.0))
    if raised.any():
        sums, _ = sweep(target_logits + raised)
    return sums[None]


def write_logps(logps: Tensor, positions: Tensor, sums: Tensor, raised: Tensor) -> None:
    # Summing without the target keeps 1 - p exact for confident tokens.
    logps.put_(positions, -torch.nn.functional.softplus(sums.sum(0).log() + raised))


def weigh_rows(
    rows: Tensor,
    logps: Tensor,
    slopes: Tensor,
    positions: Tensor,
    sums: Tensor,
    raised: Tensor,
    source: Objective | Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Writes the log-probs and slopes, multiplies `rows` by spread, and returns spread and pull."""
    write_logps(logps, positions, sums, raised)
    logp = logps.take(positions)
    if isinstance(source, Tensor):
        slope = source.take(positions)
    else:
        slope = source.derivative_at(logp, positions)
    slopes.put_(positions, slope)
    spread = -scale * slope / (sums.sum(0) + (-raised).exp())
    rows.mul_(spread[:, None])
    return spread, -scale * slope * logp.expm1()


def write_hidden_rows(
    grad_hidden: Tensor,
    positions: Tensor,
    exps: Tensor,
    spread: Tensor,
    weight: Tensor,
    targets: Tensor,
    pull: Tensor,
) -> None:
    """grad_hidden[positions] = spread * (exps @ weight) + pull * weight[targets]."""
    rows = spread[:, None] * (exps @ weight) + pull[:, None] * weight[targets]
    grad_hidden.flatten(0, 1).index_copy_(0, positions, rows.to(grad_hidden.dtype))


def add_target_rows(
    grad_weight: Tensor, targets: Tensor, hidden: Tensor, positions: Tensor, pull: Tensor
) -> None:
    """grad_weight[targets] += pull * hidden[positions], summed in fp32."""
    sorted_targets, order = targets.long().sort(stable=True)
    for block_targets, block in zip(
        sorted_targets.split(VOCAB_BLOCK), order.split(VOCAB_BLOCK), strict=True
    ):
        distinct, slots = block_targets.unique_consecutive(return_inverse=True)
        pulled = pull[block, None] * _rows_at(hidden, positions[block])
        totals = grad_weight[distinct].float().index_add_(0, slots, pulled)
        grad_weight[distinct] = totals.to(grad_weight.dtype)


def scale_in_place(tensor: Tensor, factor: Tensor) -> None:
    if factor.item() != 1:
        tensor.mul_(factor.item())


def _rows_at(hidden: Tensor, positions: Tensor) -> Tensor:
    # Flattening first would copy all of a sliced `hidden`.
    return hidden[positions // hidden.shape[1], positions % hidden.shape[1]]
