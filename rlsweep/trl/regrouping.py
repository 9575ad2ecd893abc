"""Trains on the micro-batches of an optimizer step as packs of whole groups."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlsweep.kernels.decode.batch import upload
from rlsweep.trl.scoring import PackedRows, Scores
from rlsweep.trl.trl_private import Batch, HookedTrainer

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


def train_on(trainer: HookedTrainer, model: Any, batches: Sequence[Batch]) -> Tensor:
    """Accumulates the micro-batches' gradients, logs their metrics, and sums their losses."""
    generations: dict[int, list[Batch]] = {}
    for batch in batches:  # those of one generation share the very tensor that counts its tokens
        generations.setdefault(id(batch["num_items_in_batch"]), []).append(batch)
    *_, last = parts = generations.values()
    losses = [_train_on_generation(trainer, model, own, own is last) for own in parts]
    return torch.stack(losses).sum().to(trainer.accelerator.device)


def _train_on_generation(
    trainer: HookedTrainer, model: Any, batches: Sequence[Batch], ends_step: bool
) -> Tensor:
    accelerator, whole = trainer.accelerator, _join(batches)
    micro_batch_rows, width = len(batches[0]["advantages"]), whole["completion_ids"].shape[1]
    ids = torch.cat([whole["prompt_ids"], whole["completion_ids"]], 1)
    mask = torch.cat([whole["prompt_mask"], whole["completion_mask"]], 1)
    packed = PackedRows(accelerator, ids, mask, width, micro_batch_rows)
    # A single process needs no collectives, so its host can compute the metrics during backward.
    metrics_device = "cpu" if accelerator.num_processes == 1 else accelerator.device
    batches = [{key: batch[key].to(metrics_device) for key in whole} for batch in batches]
    # Users of FSDP set this to keep their gradients sharded.
    always_syncs = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)

    known = []
    for pack in packed.packs:
        is_last = pack is packed.packs[-1]
        rows = upload(pack, accelerator.device)
        batch = {key: value[rows] if value.ndim else value for key, value in whole.items()}
        syncs = always_syncs or (ends_step and is_last)
        with nullcontext() if syncs else accelerator.no_sync(model):
            scores = packed.score(model, pack, entropy=True)
            with trainer.without_metrics():
                loss = trainer.loss_of(scores, batch)
            known.append(Scores(*scores.stacked()))
            if is_last:
                all_scores = packed.in_order(known).stacked().to(metrics_device)
            is_mean = trainer.loss_type in MEANS_OVER_ROWS
            accelerator.backward(loss * len(pack) / micro_batch_rows if is_mean else loss)

    # TRL's metrics are means over its own micro-batches, so it evaluates each of those too.
    losses = []
    for batch, part in zip(batches, all_scores.split(micro_batch_rows, 1), strict=True):
        scores = Scores(*part[:, :, : batch["completion_ids"].shape[1]])
        losses.append(trainer.loss_of(scores, batch))
    return torch.stack(losses).sum()


def _join(batches: Sequence[Batch]) -> Batch:
    """One batch of all rows. TRL has trimmed each one's completions to a width of its own."""

    def joined(parts: list[Tensor]) -> Tensor:
        if parts[0].ndim == 2:
            width = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, width - part.shape[1])) for part in parts]
        return torch.cat(parts) if parts[0].ndim else parts[0]

    keys = [key for key, value in batches[0].items() if isinstance(value, Tensor)]
    return {key: joined([batch[key] for batch in batches]) for key in keys}
