"""Moves rows between the micro-batches of one optimizer step, where no gradient changes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.trl.trl_private import Batch

# Each of these losses is a sum of one term for each row, over a divisor that no row affects.
MEANS_OVER_ROWS = ("grpo", "sapo", "dr_grpo", "luspo")  # the number of rows in the micro-batch
SUMS_OVER_ROWS = ("dapo", "cispo", "vespo")  # the number of tokens in the whole generation


def why_rows_must_stay(args: Any) -> str | None:
    """Names any setting under which a row's gradient depends on its neighbours."""
    if args.loss_type not in MEANS_OVER_ROWS + SUMS_OVER_ROWS:
        return f"loss_type={args.loss_type} normalises within each micro-batch"
    if args.top_entropy_quantile < 1:
        return "top_entropy_quantile ranks tokens within each micro-batch"
    if args.entropy_coef or args.use_adaptive_entropy:
        return "the entropy bonus is a mean within each micro-batch"
    if args.optim in ("lomo", "adalomo"):
        return "LOMO updates the weights after each micro-batch"
    return None


def loss_weight(loss_type: str, rows: int, micro_batch_rows: int) -> float:
    """Turns TRL's loss of `rows` rows into what they would add to their own micro-batches."""
    return rows / micro_batch_rows if loss_type in MEANS_OVER_ROWS else 1.0


def by_generation(batches: Sequence[Batch]) -> list[list[Batch]]:
    """The micro-batches of one generation share the very tensor that counts its tokens."""
    generations: dict[int, list[Batch]] = {}
    for batch in batches:
        generations.setdefault(id(batch["num_items_in_batch"]), []).append(batch)
    return list(generations.values())


def join(batches: Sequence[Batch]) -> Batch:
    """One batch of all rows. TRL has trimmed each one's completions to a width of its own."""

    def joined(parts: list[Tensor]) -> Tensor:
        if parts[0].ndim == 2:
            width = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, width - part.shape[1])) for part in parts]
        return torch.cat(parts) if parts[0].ndim else parts[0]

    keys = [key for key, value in batches[0].items() if isinstance(value, Tensor)]
    return {key: joined([batch[key] for batch in batches]) for key in keys}


def select(batch: Batch, rows: Tensor) -> Batch:
    return {key: value[rows] if value.ndim else value for key, value in batch.items()}
